"""A coordinator in the command's own process, as `inferq.runs` takes it.

Its modules are imported late, side by side with the imports of a worker that is already starting.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from inferq.protocol.records import Worker
from inferq.protocol.work import Poll
from inferq.protocol.worker_options import WorkerOptions

if TYPE_CHECKING:
    from coordinator.server import Coordinator

PRIVATE_LEASE_SECONDS = 10
"""Short, so that after `kill -9` the old leases run out while the next worker loads its model."""


class InProcessCoordinator:
    def __init__(self, coordinator: "Coordinator") -> None:
        from coordinator.api.http.access import LOCAL_WORKER_KEY

        self.url, self.worker_key = coordinator.url, LOCAL_WORKER_KEY
        self._store = coordinator.store
        self._events: Counter[str] = Counter()
        self._store.subscribe(lambda events: self._events.update(events.workers))

    def workers(self) -> list[Worker]:
        return self._store.workers.list().data

    def report_death(self, worker_id: str, last_poll: Poll) -> bool:
        self._store.workers.poll(worker_id, last_poll)
        # An event names a worker whenever a job of its ends, and once more when it leaves.
        return self._events.pop(worker_id, 0) > 1


@contextmanager
def private_coordinator(
    data_dir: Path, log_path: Path, options: WorkerOptions
) -> Iterator[tuple[InProcessCoordinator, str]]:
    """A coordinator on a free loopback port, and the one key that it lets in."""
    from loguru import logger

    from coordinator.server import Coordinator, Settings
    from coordinator.store.access.keys import new_secret
    from inferq.logs import start_logging

    key = new_secret()
    settings = Settings(
        host="127.0.0.1",
        port=0,
        private_key=key,
        data_dir=data_dir,
        lease_seconds=PRIVATE_LEASE_SECONDS,
    )
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("a"))
        start_logging(options.log_level, log, options.log_format)
        stack.callback(logger.remove)  # With no id, since a later start replaces the handler.
        yield InProcessCoordinator(stack.enter_context(Coordinator(settings))), key
