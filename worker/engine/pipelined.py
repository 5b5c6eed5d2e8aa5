"""The engine of a pipeline's last stage, which keeps the stages busy however slow their links."""

import math
from dataclasses import replace
from typing import Any, Protocol

from worker.engine.engine import PagedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sequence
from worker.model.runner import StepRunner
from worker.model.step import Step

_MOST_STEPS_A_STAGE = 4
_NEGLIGIBLE_STEPS = 0.25


class Circuit(Protocol):
    """The way that a step takes through the stages."""

    stages: int

    @property
    def delay(self) -> float:
        """The seconds that it spends on links."""

    @property
    def step_seconds(self) -> float | None:
        """What it has lately spent in one stage."""

    def feed(self, step: Step) -> None: ...


def steps_in_flight(stages: int, delay: float, step_seconds: float | None) -> int:
    """One for each stage, and as many as pass while one is on the links.

    No more, since the decoding sequences spread over them, and each costs a reading of the weights.
    """
    on_links = math.ceil(delay / step_seconds - _NEGLIGIBLE_STEPS) if step_seconds else 0
    return min(stages + on_links, stages * _MOST_STEPS_A_STAGE)


class PipelinedEngine(PagedEngine):
    def __init__(self, runner: StepRunner, limits: Limits, circuit: Circuit) -> None:
        """`limits` are those of one step."""
        super().__init__(runner, limits, circuit.feed)
        self._circuit = circuit
        self._sequences_a_step = limits.sequences
        self._set_depth()

    def details(self) -> dict[str, Any]:
        return super().details() | {"steps_in_flight": self._full_limits.stages}

    def _run_next(self) -> list[Sequence]:
        self._set_depth()
        return super()._run_next()

    def _set_depth(self) -> None:
        circuit = self._circuit
        steps = steps_in_flight(circuit.stages, circuit.delay, circuit.step_seconds)
        sequences = steps * self._sequences_a_step
        self._full_limits = replace(self._full_limits, stages=steps, sequences=sequences)
        self._resize(self.scheduler.limits.step_tokens)
