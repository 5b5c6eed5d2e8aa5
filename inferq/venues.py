"""Where a run takes place: on a coordinator and worker of its own, or on a shared coordinator."""

import fcntl
import shutil
import time
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from coordinator.client import Client
from coordinator.protocol.errors import InferqError
from coordinator.protocol.records import Worker
from inferq.local_worker import LocalWorker
from worker.options import WorkerOptions

PRIVATE_LEASE_SECONDS = 10
"""Short, so that after `kill -9` the old leases run out while the next worker loads its model."""
WORKER_GRACE_SECONDS = 15
"""How long a shared coordinator may lack a worker at the start: a script may start both at once."""


class Venue(Protocol):
    client: Client

    def served_models(self, wanted: Set[str]) -> Set[str]:
        """The models that can run here. Raises if none of `wanted` is among them."""

    def obstacle(self, wanted: Set[str]) -> str | None:
        """What the run is waiting for, if anything. Raises if the wait would never end."""


def require_overlap(wanted: Set[str], served: Set[str], advice: str) -> None:
    if wanted and not wanted & served:
        names = ", ".join(f"{name!r:.300}" for name in sorted(wanted)[:3])
        raise InferqError(f"The file asks for the model {names}, but {advice}")


class SharedVenue:
    def __init__(self, client: Client, dtype: str) -> None:
        self.client = client
        self._dtype = dtype

    def served_models(self, wanted: Set[str]) -> Set[str]:
        deadline = time.monotonic() + WORKER_GRACE_SECONDS
        while True:
            served = {model.id for model in self.client.models()}
            if wanted <= served or time.monotonic() > deadline:
                break
            time.sleep(0.25)
        require_overlap(
            wanted,
            served,
            f"the workers at {self.client.url} serve {', '.join(sorted(served)) or 'nothing'}. "
            "Start a worker, or queue the file with `inferq submit`.",
        )
        for worker in self._workers(wanted):
            dtype = worker.details.get("dtype", self._dtype)
            if worker.status == "ready" and self._dtype not in ("auto", dtype):
                raise InferqError(f"--dtype is {self._dtype}, but {worker.id} runs in {dtype}.")
        return served

    def obstacle(self, wanted: Set[str]) -> str | None:
        # Spot machines come and go, so a lost worker is worth waiting for. A failed one is not.
        workers = self._workers(wanted)
        if any(worker.status == "ready" for worker in workers):
            return None
        if any(worker.status == "loading" for worker in workers):
            return "Loading the model"
        if workers and all(worker.status == "failed" for worker in workers):
            raise InferqError(f"The workers at {self.client.url} failed: {workers[0].error}")
        return "Waiting for a worker"

    def _workers(self, wanted: Set[str]) -> list[Worker]:
        return [worker for worker in self.client.workers() if not wanted.isdisjoint(worker.models)]


class PrivateVenue:
    def __init__(self, client: Client, worker: LocalWorker, names: Set[str], log: Path) -> None:
        self.client = client
        self.worker = worker
        self._names = names
        self._log = log
        self._earlier_workers = {worker.id for worker in client.workers()}

    def served_models(self, wanted: Set[str]) -> Set[str]:
        return self._names

    def obstacle(self, wanted: Set[str]) -> str | None:
        code = self.worker.exit_code  # Read first: a worker gives its reason before it exits.
        ours = [w for w in self.client.workers() if w.id not in self._earlier_workers]
        if ours and ours[0].status == "failed" and ours[0].error:
            raise InferqError(ours[0].error)
        if code is not None:
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise InferqError(f"The worker {ending}; see {self._log}. Run again to resume.")
        if ours and (missing := ours[0].details.get("waiting_for")):
            return f"Waiting for {missing}"
        return None if ours and ours[0].status != "loading" else "Loading the model"


@contextmanager
def private_venue(
    folder: Path, options: WorkerOptions, fresh: bool = False
) -> Iterator[PrivateVenue]:
    """Run a coordinator and a worker whose state and log are in `folder`."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    log_path = folder / "run.log"
    with ExitStack() as stack:
        lock = stack.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InferqError("Another process is running this file with this model.") from None
        if fresh and (folder / "queue").exists():
            shutil.rmtree(folder / "queue")
        log = stack.enter_context(log_path.open("ab"))
        preload = [] if options.upstream else ["torch"]
        worker = stack.enter_context(LocalWorker(options, log, preload))

        # Imported only now, side by side with the worker's imports.
        from loguru import logger

        from coordinator.server import Coordinator, Settings
        from worker.logs import start_logging

        sink = start_logging(options.log_level, stack.enter_context(log_path.open("a")))
        stack.callback(logger.remove, sink)
        settings = Settings(
            host="127.0.0.1",
            port=0,
            data_dir=folder / "queue",
            lease_seconds=PRIVATE_LEASE_SECONDS,
        )
        coordinator = stack.enter_context(Coordinator(settings))
        stack.callback(worker.stop)  # Before the coordinator, which takes its work back.
        client = stack.enter_context(Client(coordinator.url))
        venue = PrivateVenue(client, worker, set(options.names), log_path)
        worker.connect(coordinator.url)
        yield venue
