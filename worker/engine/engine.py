"""The loop's body: schedule a step, run it, sample."""

import torch

from worker.engine.block_pool import BlockPool
from worker.engine.sampler import sample
from worker.engine.scheduler import Limits, Scheduler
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
        """Run one forward pass, and give the sequences that gained a token."""
        plan = self.scheduler.schedule()
        logits = self._runner.run(plan.close())
        rows, sequences = [], []
        for row, leader in enumerate(plan.sampled):
            choices = [leader, *self.scheduler.fork(leader)]
            rows += [row] * len(choices)
            sequences += choices
        if not sequences:
            return []
        if len(rows) > len(logits):
            logits = logits[rows]
        for sequence, token in zip(sequences, sample(logits, sequences), strict=True):
            sequence.append(token)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        return sequences
