"""Where a run takes place: on a coordinator and worker of its own, or on a shared coordinator."""

import shutil
import time
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from inferq.client import Client
from inferq.protocol.errors import InferqError
from inferq.protocol.records import Waiting, Worker
from inferq.protocol.worker_options import WorkerOptions
from inferq.runs.folders import locked, make_private_folder
from inferq.runs.local_worker import LocalCoordinator, WorkerSupervisor

WORKER_GRACE_SECONDS = 15
"""How long a shared coordinator may lack a worker at the start, as a script may start both at once,
and after a crash, as something may restart it."""

_HAS_A_WORKER = ("validating", "queued", "runs_alone")

StartCoordinator = Callable[
    [Path, Path, WorkerOptions], AbstractContextManager[tuple[LocalCoordinator, str]]
]
"""From a data folder, a log and the options of that log, to a private coordinator and its key.

The caller supplies it, since in a user's program `coordinator` may be a module of the user's.
"""


class Target(Protocol):
    client: Client

    def served_models(self, wanted: Set[str]) -> Set[str]:
        """The models that can run here, after any wait for `wanted` that is worthwhile."""

    def obstacle(self, wanted: Set[str], waiting: Waiting | None = None) -> str | None:
        """Why the run has no worker, if it has none. Raises if the wait would never end.

        `waiting` is what the coordinator says of the run's batch.
        """

    def loading(self, wanted: Set[str]) -> str | None:
        """What to say, while a model's first worker is on its way."""


class SharedTarget:
    def __init__(self, client: Client, dtype: str) -> None:
        self.client = client
        self._dtype = dtype
        self._started_at = time.monotonic()
        self._crashed_at: float | None = None

    def served_models(self, wanted: Set[str]) -> Set[str]:
        deadline = self._started_at + WORKER_GRACE_SECONDS
        while True:
            served = {model.id for model in self.client.models()}
            if wanted <= served or time.monotonic() > deadline:
                break
            time.sleep(0.25)
        for worker in self.client.workers():
            if wanted.isdisjoint(worker.models):
                continue
            dtype = worker.details.get("dtype", self._dtype)
            if worker.status == "ready" and self._dtype not in ("auto", dtype):
                raise InferqError(f"--dtype is {self._dtype}, but {worker.id} runs in {dtype}.")
        return served

    def obstacle(self, wanted: Set[str], waiting: Waiting | None = None) -> str | None:
        if waiting is None or waiting.code != "worker_crashed":
            self._crashed_at = None
        elif self._crashed_at is None:
            self._crashed_at = time.monotonic()
        if waiting is None or waiting.code in _HAS_A_WORKER:
            return None

        # Spot machines come and go, so a lost worker is worth waiting for. A failed one is not,
        # unless a launcher replaces it, and then the coordinator gives the launcher's reason.
        if waiting.code == "load_failed":
            raise InferqError(waiting.message)
        if self._crashed_at and time.monotonic() - self._crashed_at >= WORKER_GRACE_SECONDS:
            failed = (w for w in self.client.workers() if w.status == "failed" and w.error)
            last = next((w for w in failed if not wanted.isdisjoint(w.models)), None)
            raise InferqError(waiting.message + (f" {last.id}: {last.error}" if last else ""))
        return waiting.message

    def loading(self, wanted: Set[str]) -> str | None:
        workers = self.client.workers()
        ready = {model for w in workers if w.status == "ready" for model in w.models}
        coming = (w for w in workers if w.status == "loading" and (wanted - ready) & {*w.models})
        return next(map(_loading_reason, coming), None)


@dataclass
class PrivateTarget:
    client: Client
    api_key: str = field(repr=False)
    supervisor: WorkerSupervisor
    names: Set[str]

    def served_models(self, wanted: Set[str]) -> Set[str]:
        return self.names

    def obstacle(self, wanted: Set[str], waiting: Waiting | None = None) -> str | None:
        if not self.supervisor.check():
            raise InferqError("The worker was told to stop. Run again to resume.")
        record = self.supervisor.record()
        is_ready = record and record.status == "ready" and not record.details.get("waiting_for")
        return None if is_ready else _loading_reason(record)

    def loading(self, wanted: Set[str]) -> str | None:
        return self.obstacle(wanted)


def _loading_reason(worker: Worker | None) -> str:
    missing = worker and worker.details.get("waiting_for")
    return f"Waiting for {missing}" if missing else "Loading the model"


@contextmanager
def private_target(
    folder: Path, options: WorkerOptions, start: StartCoordinator, fresh: bool = False
) -> Iterator[PrivateTarget]:
    """Run a coordinator and a worker whose state and log are in `folder`."""
    make_private_folder(folder)
    log_path = folder / "run.log"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except BlockingIOError:
            raise InferqError("Another process is running this file with this model.") from None
        if fresh and (folder / "queue").exists():
            shutil.rmtree(folder / "queue")
        worker_log = stack.enter_context(log_path.open("ab"))
        advice = f" See {log_path}. Run again to resume."
        supervisor = WorkerSupervisor(options, worker_log, options.is_builtin, advice)
        stack.enter_context(supervisor)
        coordinator, key = stack.enter_context(start(folder / "queue", log_path, options))
        stack.callback(supervisor.stop)  # Before the coordinator, which takes its work back.
        client = stack.enter_context(Client(coordinator.url, key))
        supervisor.connect(coordinator)
        yield PrivateTarget(client, key, supervisor, set(options.names))
