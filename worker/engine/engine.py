"""The paged engine: schedule a step, run it, sample."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worker.engine.beams import BeamSearches
from worker.engine.block_pool import BlockPool
from worker.engine.interface import IMAGE_FAILED, OUT_OF_MEMORY
from worker.engine.plan import Plan
from worker.engine.sampling.sampler import PendingTokens, extend, fill_scores, label_logprobs
from worker.engine.scheduler import Limits, Scheduler
from worker.engine.sequence import Sequence
from worker.model.errors import ImageFailed
from worker.model.load.devices import is_out_of_memory
from worker.model.runner import StepRunner
from worker.model.step import BLOCK_SIZE, Step
from worker.model.transfer import to_device

_STEPS_BEFORE_GROWING = 200
"""After memory ran out, a step's size is doubled again when this many have gone well."""


class PagedEngine:
    searches_beams = True

    def __init__(
        self,
        runner: StepRunner,
        limits: Limits,
        feed: Callable[[Step], None] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`feed` sends a step into a pipeline, ahead of the `run` that waits for its logits.

        With a `clock`, what drafts cost is measured. Without, the limits' guess stands.
        """
        self._runner = runner
        self._feed, self._clock = feed, clock
        self._in_flight: deque[tuple[Plan, Step]] = deque()
        self._drafts: dict[Sequence, deque[tuple[int, Tensor]]] = {}
        """The last step's draft tokens, each with the logits that follow it."""
        self._constrained: dict[Sequence, None] = {}
        """Those with a constraint that have just gained a token, after which one may be forced."""
        self._full_limits = limits
        self._good_steps = 0
        state_slots = getattr(runner, "state_slots", 0)  # Ranks and stages have none.
        windows = getattr(runner, "windows", None)  # Without this, sequences keep every token.
        pool = BlockPool(runner.blocks * (windows.groups if windows else 1))
        self.scheduler = Scheduler(pool, limits, state_slots, windows)
        self._searches = BeamSearches(self.scheduler)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self._in_flight)

    @property
    def longest_sequence(self) -> int:
        return self.scheduler.longest_sequence

    @property
    def free_capacity(self) -> int:
        backlog = sum(sequence.group_size for sequence in self.scheduler.waiting)
        return max(0, self.scheduler.limits.sequences - backlog)

    def details(self) -> dict[str, Any]:
        pool = self.scheduler.pool
        use = round(1 - pool.available / pool.size, 3)
        slots = {"state_slots": states.pool.size} if (states := self.scheduler.states) else {}
        return {
            "path": "paged",
            "kv_tokens": self._runner.blocks * BLOCK_SIZE,
            "kv_use": use,
            **slots,
        }

    def close(self) -> None:
        self._runner.close()

    def add(self, choices: list[Sequence]) -> None:
        """Take sequences that have one prompt, which is computed once for all of them."""
        first, *forks = choices
        if first.sampling.num_beams > 1 and not first.finish_reason:
            self._searches.start(choices)
            return
        first.forks = forks
        self.scheduler.add(first)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._searches:
            self._searches.end(sequence)
        self._release(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Give the sequences that gained a token or ended, after one forward pass at most.

        Tokens that need no pass come first, and one a call, so that a stop string ends a sequence
        at the very token that completes it.
        """
        advanced = (self._verify_drafts() + self._append_forced()) or self._run_next()
        self._constrained = dict.fromkeys(each for each in advanced if each.constraint)
        for sequence in advanced:
            if sequence.finish_reason:
                self._release(sequence)
        return advanced

    def _release(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)
        self._constrained.pop(sequence, None)
        self.scheduler.remove(sequence)

    def _verify_drafts(self) -> list[Sequence]:
        self._drafts = {
            sequence: drafts
            for sequence, drafts in self._drafts.items()
            if drafts and sequence.blocks and drafts[0][0] == sequence.tokens[-1]
        }
        right = list(self._drafts)
        for sequence in right:
            self.scheduler.accept_draft_token(sequence)
        if right:
            extend(right, torch.stack([drafts.popleft()[1] for drafts in self._drafts.values()]))
        return right

    def _append_forced(self) -> list[Sequence]:
        """A later step computes these tokens, as one chunk with the token before them."""
        forced = []
        for sequence in self._constrained:
            waits = sequence.blocks and not (sequence.in_flight or sequence in self._drafts)
            if waits and (token := sequence.forced_token()) is not None:
                sequence.append(token)
                forced.append(sequence)
        return forced

    def _run_next(self) -> list[Sequence]:
        # One step in flight for each stage. More would only split the decoding sequences into
        # smaller batches, each of which reads all the weights.
        stages = self._full_limits.stages
        while len(self._in_flight) < stages and (plan := self.scheduler.schedule()):
            self._in_flight.append((plan, step := plan.close()))
            if self._feed:
                self._feed(step)
        if not self._in_flight:
            return []
        plan, step = self._in_flight.popleft()
        return self._within_memory(plan, lambda plan: self._run(plan, step))

    def _within_memory(self, plan: Plan, run: Callable[[Plan], list[Sequence]]) -> list[Sequence]:
        try:
            advanced = run(plan)
        except ImageFailed as failure:
            return self._fail_image(plan, failure)
        except (RuntimeError, MemoryError) as error:
            if not (self._runner.recovers and is_out_of_memory(error)):
                raise
            return self._shrink(plan)
        self._good_steps += 1
        if self._good_steps % _STEPS_BEFORE_GROWING == 0:
            self._resize(2 * self.scheduler.limits.step_tokens)
        return advanced

    def _run(self, plan: Plan, step: Step) -> list[Sequence]:
        logits = self._forward(step)
        candidates = self._searches.rank(plan.sampled, logits)
        scored = read_labels(plan, logits)
        advanced, pending = self._sample(plan, logits)
        if pending:
            pending.deliver()
        draft_logits = iter(logits[plan.logit_rows :] if plan.drafts else ())
        for sequence, tokens in plan.drafts.items():
            self._drafts[sequence] = deque(zip(tokens, draft_logits, strict=False))
        return advanced + self._searches.advance(candidates) + advance_labels(scored)

    def _forward(self, step: Step) -> Tensor:
        clock, drafter = self._clock, self.scheduler.drafter
        if not (clock and drafter):
            return self._runner.run(step)
        start = clock()
        logits = self._runner.run(step)
        # A prompt's tokens skip the output head, and so cost less than a draft's.
        if 4 * len(step.logit_rows) >= 3 * len(step.tokens):
            drafter.cost.record(len(step.tokens), clock() - start)
        else:
            drafter.cost.skip()
        return logits

    def _sample(self, plan: Plan, logits: Tensor) -> tuple[list[Sequence], PendingTokens | None]:
        """The sequences that the step advances, and the tokens of those that have not ended."""
        if plan.scores:
            fill_scores(logits[len(plan.sampled) :][: len(plan.scores)], plan.scores)
        advanced, rows = [], {}
        for row, parent in enumerate(plan.sampled):
            # One that is not in flight was removed while the step was on its way.
            if not parent.in_flight or parent in self._searches:
                continue
            for sequence in [parent, *self.scheduler.fork(parent)]:
                advanced.append(sequence)
                if not sequence.finish_reason:
                    rows[sequence] = row
        pending = PendingTokens(list(rows), _select(logits, list(rows.values()))) if rows else None
        return advanced, pending

    def _shrink(self, plan: Plan) -> list[Sequence]:
        """Try again with half the step. Fails only a sequence of which not one token fits."""
        self.scheduler.reset()
        self._good_steps = 0
        if len(plan) > 1:
            self._resize(len(plan) // 2)
            return []
        [sequence] = plan.sequences
        if not sequence.queued:  # It ended while the step was on its way.
            return []
        self._resize(self._full_limits.step_tokens)
        return [self._fail(sequence, OUT_OF_MEMORY)]

    def _fail_image(self, plan: Plan, failure: ImageFailed) -> list[Sequence]:
        """The step has not run, so its other sequences are planned again."""
        self.scheduler.reset()
        return [
            self._fail(sequence, IMAGE_FAILED.format(failure))
            for sequence in dict.fromkeys(plan.sequences)
            if sequence.queued and sequence.images
            if any(image.key == failure.key for image in sequence.images.images)
        ]

    def _fail(self, sequence: Sequence, reason: str) -> Sequence:
        """Gives the choice that has failed, which for a beam is not the beam itself."""
        if sequence in self._searches:
            sequence = self._searches.end(sequence)[0]
        sequence.fail(reason)
        return sequence

    def _resize(self, step_tokens: int) -> None:
        step_tokens = min(step_tokens, self._full_limits.step_tokens)
        self.scheduler.limits = replace(self._full_limits, step_tokens=step_tokens)


def read_labels(plan: Plan, logits: Tensor) -> list[tuple[Sequence, list[float]]]:
    """The logprobs at each of the plan's label nodes. Running out of memory changes nothing."""
    if not plan.label_nodes:
        return []
    sequences, nodes = zip(*plan.label_nodes, strict=True)
    rows = logits[plan.logit_rows - len(nodes) : plan.logit_rows]
    return list(zip(sequences, label_logprobs(rows, list(nodes)), strict=True))


def advance_labels(scored: list[tuple[Sequence, list[float]]]) -> list[Sequence]:
    """Gives the sequences that have ended."""
    ended = []
    for sequence, logprobs in scored:
        if sequence.blocks or sequence.queued:  # Or it was removed while the step was on its way.
            sequence.receive_label_logprobs(logprobs)
            if sequence.finish_reason:
                ended.append(sequence)
    return ended


def _select(logits: Tensor, rows: list[int]) -> Tensor:
    """With no copy in the usual case."""
    if rows == list(range(len(rows))):
        return logits[: len(rows)]
    return logits[to_device(rows, logits.device)]
