"""Time a load on a worker's back end alone: no HTTP, no database and no other process."""

import time
import uuid

from benchmarks.contenders.timing import Reply, Timing, checked_timing
from benchmarks.workloads import Body, by_prompt, warm_up
from inferq.protocol.endpoints import COMPLETIONS
from inferq.protocol.work import Assignment, Lease, Outcome
from inferq.protocol.worker_options import WorkerOptions
from worker.backends.interface import Backend
from worker.daemon.lifecycle import load_backend


class BareEngine:
    """It takes text and gives text, so that all the product adds to it is the queue."""

    def __init__(self, options: WorkerOptions, backend: Backend | None = None) -> None:
        self._backend = backend or load_backend(options)
        self.details = self._backend.details()
        self.dtype = self.details["dtype"]

    def time(self, bodies: list[Body]) -> Timing:
        self.complete(warm_up(bodies[0]))
        bodies = by_prompt(bodies)
        start = time.perf_counter()
        replies = self.complete(bodies)
        return checked_timing(time.perf_counter() - start, bodies, replies)

    def complete(self, bodies: list[Body], url: str = COMPLETIONS.url) -> list[Reply]:
        """In the order of `bodies`, which are one batch."""
        shared = {"url": url, "created_at": 0, "batch": uuid.uuid4().hex}
        for number, body in enumerate(bodies):
            lease, seed = Lease(str(number), 1), body.get("seed", number)
            self._backend.add(Assignment(lease=lease, body=body, seed=seed, **shared))
        outcomes: list[Outcome] = []
        while len(outcomes) < len(bodies):
            outcomes += [event for event in self._backend.events() if isinstance(event, Outcome)]
        if failed := next((outcome for outcome in outcomes if outcome.error), None):
            raise RuntimeError(f"A request failed: {failed.error}")
        outcomes.sort(key=lambda outcome: int(outcome.lease.job))
        return [outcome.result for outcome in outcomes]
