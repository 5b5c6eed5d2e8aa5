"""A sequence of tokens on its way through the engine."""

from dataclasses import dataclass, field
from typing import Literal

from worker.engine.block_pool import Block

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then what has been generated."""
    sampling: Sampling
    choice: int = 0
    """Tells apart the random draws of sequences that have the same seed."""
    urgent: bool = False

    prompt_length: int = field(init=False)
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    """How much of the prompt was found in the cache at first admission."""

    blocks: list[Block] = field(default_factory=list)
    computed: int = 0
    """How many leading tokens have their keys and values in `blocks`."""
    followers: list["Sequence"] = field(default_factory=list)
    """Other choices of the same prompt. They take over this one's blocks after its prefill."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.sampling.stop_tokens:
            self.finish_reason = "stop"
        elif self.generated >= self.sampling.max_tokens:
            self.finish_reason = "length"
