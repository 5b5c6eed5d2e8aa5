"""Schedules and starts each step while the device is still running the one before.

The tokens that the running step will sample are not known yet. So for as long as scheduling takes,
each sequence ends in a negative placeholder, which the device replaces with the sampled token.
Nothing outside `step` sees a placeholder. Sampling starts only once the host has those tokens, so
penalties and grammars work as they do without overlap.

A sequence that ends at a stop token has one token computed in vain.
"""

from dataclasses import replace

from worker.engine.engine import PagedEngine, advance_labels, read_labels
from worker.engine.plan import Plan
from worker.engine.sampling.sampler import PendingTokens
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sequence
from worker.model.runner import Runner, placeholder


class OverlappedEngine(PagedEngine):
    """Each `step` gives the sequences of the forward pass that the call before it started."""

    _runner: Runner

    def __init__(self, runner: Runner, limits: Limits) -> None:
        # No draft can be looked up after a token that is not known yet.
        super().__init__(runner, replace(limits, step_overhead=0))
        self._started: list[Sequence] = []
        self._pending: PendingTokens | None = None

    def _run_next(self) -> list[Sequence]:
        # Those that are no longer in flight have been removed meanwhile.
        advanced = dict.fromkeys(each for each in self._started if each.in_flight)
        pending, self._started, self._pending = self._pending, [], None
        ongoing = _append_placeholders(pending) if pending else []

        def receive() -> None:
            if pending:
                self._deliver(pending, ongoing, advanced)
            for sequence in advanced:
                if sequence.finish_reason:
                    self.scheduler.remove(sequence)

        def start(plan: Plan) -> list[Sequence]:
            try:
                logits = self._runner.logits(plan.close(), pending.tokens if pending else None)
            finally:
                receive()
            # These wait for the device, if the step has beams or labels.
            candidates = self._searches.rank(plan.sampled, logits)
            scored = read_labels(plan, logits)
            self._started, self._pending = self._sample(plan, logits)
            return self._searches.advance(candidates) + advance_labels(scored)

        if plan := self.scheduler.schedule():
            return list(advanced | dict.fromkeys(self._within_memory(plan, start)))
        receive()
        return list(advanced)

    def _deliver(
        self, pending: PendingTokens, ongoing: list[Sequence], wanted: dict[Sequence, None]
    ) -> None:
        planned = [sequence for sequence in ongoing if sequence.in_flight]
        for sequence in ongoing:
            sequence.tokens.pop()
            if sequence in pending.scores:
                sequence.scores.pop()
        pending.deliver(wanted)
        for sequence in planned:
            self.scheduler.pool.replace_placeholder(sequence.blocks[-1], sequence.tokens[-1])


def _append_placeholders(pending: PendingTokens) -> list[Sequence]:
    """Give the sequences that got one: those that may go on after their next token."""
    ongoing = []
    for row, sequence in enumerate(pending.sequences):
        last = sequence.finish_reason or sequence.generated + 1 >= sequence.sampling.max_tokens
        if sequence.in_flight and not last:
            ongoing.append(sequence)
            sequence.tokens.append(placeholder(row))
            if sequence in pending.scores:
                sequence.scores.append(pending.scores[sequence])
    return ongoing
