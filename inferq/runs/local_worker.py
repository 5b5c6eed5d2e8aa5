"""A worker in a child process, restarted after a crash so that the job at fault fails alone."""

import pickle
import socket
from contextlib import suppress
from typing import IO, Protocol

from inferq.processes import (
    MAX_CONSECUTIVE_CRASHES,
    STOP_SECONDS,
    Child,
    Supervisor,
    python_command,
)
from inferq.protocol.errors import InferqError
from inferq.protocol.records import Worker
from inferq.protocol.work import Poll, WorkerState
from inferq.protocol.worker_options import WorkerOptions
from inferq.terminal import say

_LAST_EPOCH = 2**31 - 1


class LocalCoordinator(Protocol):
    """What supervising a worker needs of the coordinator that it serves."""

    url: str
    worker_key: str

    def workers(self) -> list[Worker]: ...

    def report_death(self, worker_id: str, last_poll: Poll) -> bool:
        """Make a dead worker's last poll in its place, and say whether it ever answered a job."""


class LocalWorker(Child):
    """It starts before it has a coordinator, so that its slow imports overlap that one's start."""

    def __init__(
        self, options: WorkerOptions, log: IO[bytes] | None = None, preload: bool = False
    ) -> None:
        """With `preload` it imports torch while it waits, at the price of being listed later."""
        flags = ["--preload"] if preload else []
        super().__init__(python_command("worker.daemon.child", *flags), log)
        self._options = options
        self._connected = False

    def connect(self, url: str, api_key: str | None = None) -> None:
        """Have the worker load its model and serve that coordinator."""
        self._connected = True
        with suppress(BrokenPipeError):  # It has died already, as `exit_code` will tell.
            self.stdin.write(pickle.dumps((url, self._options, api_key)))

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        super().stop(seconds if self._connected else 0)  # Until then it has no work to hand back.


class WorkerSupervisor(Supervisor[LocalWorker]):
    def __init__(
        self,
        options: WorkerOptions,
        log: IO[bytes] | None = None,
        preload: bool = False,
        advice: str = "",
    ) -> None:
        """`advice` follows the reason for giving up, unless the model would not load."""
        super().__init__(lambda: LocalWorker(options, log, preload))
        self._advice = advice
        self._crashes = 0

    def connect(self, coordinator: LocalCoordinator) -> None:
        self._coordinator = coordinator
        self._earlier = {record.id for record in coordinator.workers()}  # Process ids recur.
        self.child.connect(coordinator.url, coordinator.worker_key)

    def record(self) -> Worker | None:
        """What the coordinator knows of the present worker."""
        ours = (socket.gethostname(), self.child.pid)
        for record in self._coordinator.workers():
            process = (record.details.get("host"), record.details.get("pid"))
            if process == ours and record.id not in self._earlier:
                return record
        return None

    def restart(self, how: str) -> None:
        record = self.record()
        reason = (record and record.error) or f"The worker {how}"
        answered = record and self._report_death(record, reason)
        if not (record and record.capabilities):  # A worker names them once it has loaded.
            raise InferqError(reason if record and record.error else f"{reason}.{self._advice}")

        reason = reason.rstrip(".")
        self._crashes = 1 if answered else self._crashes + 1
        if self._crashes >= MAX_CONSECUTIVE_CRASHES:
            raise InferqError(
                f"The worker crashed {self._crashes} times with no job answered "
                f"between: {reason}.{self._advice}"
            )
        say(f"Restarting the worker after a crash: {reason}.")
        self._earlier.add(record.id)
        super().restart(how)
        self.child.connect(self._coordinator.url, self._coordinator.worker_key)

    def _report_death(self, record: Worker, reason: str) -> bool:
        """This frees its jobs at once, and changes nothing if it has reported a failure itself."""
        known = record.model_dump(include={"models", "capabilities", "details"})
        state = WorkerState(status="failed", error=reason, epoch=_LAST_EPOCH, **known)
        return self._coordinator.report_death(record.id, Poll(state=state))
