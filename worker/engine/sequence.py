"""A sequence of tokens on its way through the engine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from worker.engine.block_pool import Block
from worker.engine.labels import LabelScoring
from worker.engine.score import Score
from worker.model.step import ImageRun, PromptImage, runs_within

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """Score each generated token, beside this many of the likeliest. `None` scores nothing."""
    score_prompt: bool = False
    num_beams: int = 1
    length_penalty: float = 1.0


class ConstraintError(Exception):
    """A constraint cannot go on. This fails its own sequence and no other."""


class Lookahead(Protocol):
    """Follows a draft through a grammar. It only guides guesses, so it may be inexact."""

    def allows(self, token: int) -> bool: ...

    def fixed_tokens(self) -> list[int]:
        """One way to spell the text that must come next, if any must."""

    def accept(self, token: int) -> None: ...


class Constraint(Protocol):
    """Restricts one sequence's tokens. It has been told of every token generated so far."""

    def allowed(self) -> NDArray[np.bool_]:
        """[vocabulary], with at least one true. EOS is among them where the text may end."""

    def accept(self, token: int) -> None: ...

    @property
    def complete(self) -> bool:
        """Whether the text is whole and nothing more can follow."""

    def lookahead(self) -> Lookahead | None:
        """Starts from here and changes nothing. None where no grammar holds."""


class PromptImages(NamedTuple):
    text: str
    """The prompt as the chat template wrote it, with a marker for each image."""
    images: list[PromptImage]
    runs: list[ImageRun]
    """Where their features go among the prompt's tokens."""

    @property
    def features(self) -> int:
        return sum(image.length for image in self.images)

    @property
    def pixels(self) -> int:
        return sum(image.pixels for image in self.images)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then what has been generated."""
    sampling: Sampling
    choice: int = 0
    """Tells apart the random numbers of sequences that have the same seed."""
    urgent: bool = False
    adapter: int = 0
    constraint: Constraint | None = None
    """Dropped once the sequence has ended and its text has been read."""
    labels: LabelScoring | None = None
    """If set, nothing is sampled. It ends with the tokens of its likeliest label."""
    images: PromptImages | None = None
    batch: str | None = None
    """The answers of one batch serve as drafts for each other."""

    prompt_length: int = field(init=False)
    finish_reason: FinishReason | None = None
    """One that is added with this set is only computed, for the sake of its scores."""
    error: str | None = None
    """Why the sequence failed. Its `finish_reason` is then set too."""
    cached_tokens: int | None = None
    """How much of the prompt was found in the cache at first admission."""
    scores: list[Score] = field(default_factory=list)
    """Of consecutive tokens, from `first_scored` on."""

    queued: bool = False
    """Whether it is in the scheduler's waiting queue."""
    blocks: list[Block] = field(default_factory=list)
    computed: int = 0
    """How many leading tokens have their keys and values in `blocks`."""
    forks: list["Sequence"] = field(default_factory=list)
    """Other choices of the same prompt. They take over this one's state after its prefill."""
    fan_out: int = 1
    """How many running sequences it will become, its forks aside: a beam search's width."""
    parked: bool = False
    """A beam that has had its logits, and waits for its search's other beams to have theirs."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        if self.sampling.max_tokens == 0:
            self.finish_reason = "length"
        if self.labels:
            self.follow_labels()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def in_flight(self) -> bool:
        """Whether its last token is in a step that has been scheduled and not yet sampled."""
        return self.computed == len(self.tokens) and not self.parked

    @property
    def group_size(self) -> int:
        """How many running sequences it counts as, with its beams and its forks."""
        return self.fan_out + len(self.forks)

    @property
    def first_scored(self) -> int:
        return 1 if self.sampling.score_prompt else self.prompt_length

    @property
    def unscored(self) -> range:
        """The positions of the tokens that it has, and whose scores it wants and lacks."""
        if self.sampling.top_logprobs is None:
            return range(len(self.tokens), len(self.tokens))
        return range(self.first_scored + len(self.scores), len(self.tokens))

    @property
    def first_logits(self) -> int:
        """The first position whose logits it needs. It needs those of every later one too."""
        if self.labels and (node := self.labels.next_node):
            return self.prompt_length + node.depth - 1
        return self.unscored.start - 1

    def cache_keys(self, start: int, stop: int) -> list[int]:
        """Its tokens as the prefix cache knows them, where an image's stand for its content."""
        keys = self.tokens[start:stop]
        for image, _, rows in self.image_runs(range(start, stop)):
            keys[rows.start : rows.stop] = [image.key] * len(rows)
        return keys

    def image_runs(self, span: range, first_row: int = 0) -> list[ImageRun]:
        if not self.images or span.start >= self.prompt_length:
            return []
        return list(runs_within(self.images.runs, span, first_row))

    def follow_labels(self) -> None:
        """After the prompt, take the tokens of the path on which the next node lies."""
        assert self.labels and self.labels.next_node
        self.tokens[self.prompt_length :] = self.labels.next_node.path

    def receive_label_logprobs(self, logprobs: list[float]) -> None:
        """Those of the first node that lacks them. The last node's end the sequence."""
        labels = self.labels
        assert labels
        labels.logprobs.append(logprobs)
        if len(labels.logprobs) < len(labels.trie.nodes):
            return
        labels.probabilities = labels.trie.probabilities(labels.logprobs)
        if math.isnan(labels.probabilities[0]):
            self.fail("The model gave the labels no finite logits.")
            return
        self.tokens[self.prompt_length :] = labels.trie.labels[labels.likeliest]
        self.finish_reason = "stop"

    def score_at(self, position: int) -> Score | None:
        index = position - self.first_scored
        return self.scores[index] if 0 <= index < len(self.scores) else None

    def new_score(self, token: int) -> Score:
        return Score(token, self.sampling.top_logprobs or 0)

    def forced_token(self) -> int | None:
        """Its next token, if that needs no logits: no other is allowed, and no score is wanted."""
        if self.constraint is None or self.sampling.top_logprobs is not None:
            return None
        try:
            allowed = self.constraint.allowed()
        except ConstraintError:  # Sampling will meet it too, and fail the sequence.
            return None
        return int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.sampling.stop_tokens or self._completes_constraint(token):
            self.finish_reason = "stop"
        elif self.generated >= self.sampling.max_tokens:
            self.finish_reason = "length"

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "length"

    def _completes_constraint(self, token: int) -> bool:
        if self.constraint is None:
            return False
        try:
            self.constraint.accept(token)
        except ConstraintError as error:
            self.fail(str(error))
            return False
        return self.constraint.complete
