"""The loop's body: schedule a step, run it, sample."""

from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.block_pool import BlockPool
from worker.engine.plan import Plan
from worker.engine.sampler import sample
from worker.engine.scheduler import Limits, Scheduler
from worker.engine.scoring import fill_scores
from worker.engine.sequence import Sequence
from worker.model.runner import Runner

_STEPS_BEFORE_GROWING = 200
"""After memory ran out, a step's size is doubled again when this many have gone well."""


class Engine:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner = runner
        self._full_limits = limits
        self._good_steps = 0
        self.scheduler = Scheduler(BlockPool(runner.blocks), limits)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def add(self, choices: list[Sequence]) -> None:
        """Take sequences that have one prompt, which is computed once for all of them."""
        leader, *followers = choices
        leader.followers = followers
        self.scheduler.add(leader)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Run one forward pass, and give the sequences that gained a token or ended."""
        plan = self.scheduler.schedule()
        try:
            advanced = self._run(plan)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            advanced = self._shrink(plan)
        else:
            self._good_steps += 1
            if self._good_steps % _STEPS_BEFORE_GROWING == 0:
                self._resize(2 * self.scheduler.limits.step_tokens)
        for sequence in advanced:
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        return advanced

    def _run(self, plan: Plan) -> list[Sequence]:
        logits = self._runner.run(plan.close())
        if plan.scores:
            fill_scores(logits[len(plan.sampled) :], plan.scores)
        advanced, rows = [], {}
        for row, leader in enumerate(plan.sampled):
            for sequence in [leader, *self.scheduler.fork(leader)]:
                advanced.append(sequence)
                if not sequence.finish_reason:
                    rows[sequence] = row
        if rows:
            _extend(list(rows), _select(logits, list(rows.values())))
        return advanced

    def _shrink(self, plan: Plan) -> list[Sequence]:
        """Try again with half the step. Gives up only a sequence of which not one token fits."""
        self.scheduler.start_over()
        self._good_steps = 0
        if len(plan) > 1:
            self._resize(len(plan) // 2)
            return []
        [sequence] = plan.sequences
        sequence.give_up("The device has too little memory for this request.")
        self._resize(self._full_limits.step_tokens)
        return [sequence]

    def _resize(self, step_tokens: int) -> None:
        step_tokens = min(step_tokens, self._full_limits.step_tokens)
        self.scheduler.limits = replace(self._full_limits, step_tokens=step_tokens)


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "can't allocate memory" in str(error)


def _extend(sequences: list[Sequence], logits: Tensor) -> None:
    """All that needs memory comes first, so that running out of it changes no sequence."""
    scored = [row for row, each in enumerate(sequences) if each.sampling.top_logprobs is not None]
    unchanged = logits[scored]  # A copy, since sampling overwrites the logits.
    tokens = sample(logits, sequences)
    scores = [sequences[row].new_score(tokens[row]) for row in scored]
    if scores:
        fill_scores(unchanged, scores)
    for row, score in zip(scored, scores, strict=True):
        sequences[row].scores.append(score)
    for sequence, token in zip(sequences, tokens, strict=True):
        sequence.append(token)


def _select(logits: Tensor, rows: list[int]) -> Tensor:
    """With no copy in the usual case."""
    return logits[: len(rows)] if rows == list(range(len(rows))) else logits[rows]
