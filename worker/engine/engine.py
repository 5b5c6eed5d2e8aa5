"""The loop's body: schedule a step, run it, sample."""

import torch
from torch import Tensor

from worker.engine.block_pool import BlockPool
from worker.engine.sampler import sample
from worker.engine.scheduler import Limits, Scheduler
from worker.engine.scoring import fill_scores
from worker.engine.sequence import Sequence
from worker.model.runner import Runner


class Engine:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner = runner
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
        logits = self._runner.run(plan.close())
        if plan.scores:
            fill_scores(logits[len(plan.sampled) :], plan.scores)
        advanced, rows = [], {}
        for row, leader in enumerate(plan.sampled):
            for sequence in [leader, *self.scheduler.fork(leader)]:
                advanced.append(sequence)
                if sequence.sampling.max_tokens:
                    rows[sequence] = row
                else:
                    sequence.finish_reason = "length"
        if rows:
            _extend(list(rows), _select(logits, list(rows.values())))
        for sequence in advanced:
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        return advanced


def _extend(sequences: list[Sequence], logits: Tensor) -> None:
    scored = [row for row, each in enumerate(sequences) if each.sampling.top_logprobs is not None]
    unchanged = logits[scored]  # A copy, since sampling overwrites the logits.
    for sequence, token in zip(sequences, sample(logits, sequences), strict=True):
        sequence.append(token)
    if scored:
        fill_scores(unchanged, [sequences[row].add_score() for row in scored])


def _select(logits: Tensor, rows: list[int]) -> Tensor:
    """With no copy in the usual case."""
    return logits[: len(rows)] if rows == list(range(len(rows))) else logits[rows]
