"""Time a load through the whole product: HTTP, the database, a worker process and back."""

import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders.timing import Reply, Timing, checked_timing
from benchmarks.workloads import Body, warm_up, write_batch
from inferq.cli.local_coordinator import private_coordinator
from inferq.client import Client
from inferq.protocol.worker_options import WorkerOptions
from inferq.runs.local_worker import LocalWorker
from inferq.runs.targets import private_target
from inferq.runs.waiting import POLL_SECONDS, look_again


class Product:
    """The coordinator and worker that `inferq run` starts. They last as long as `stack`."""

    def __init__(self, options: WorkerOptions, stack: ExitStack) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._target = stack.enter_context(
            private_target(self._folder, options, private_coordinator)
        )
        while self._target.obstacle({options.model}):
            time.sleep(POLL_SECONDS)
        self.details = self._target.client.workers()[0].details
        self.dtype = self.details.get("dtype", "the engine's")
        self.worker_pid = self._target.supervisor.child.pid

    def time(self, bodies: list[Body]) -> Timing:
        seconds, replies = self.answer(bodies)
        timing = checked_timing(seconds, bodies, replies)
        return replace(timing, peak_rss_bytes=peak_rss_bytes(self._target.supervisor.child.pid))

    def answer(self, bodies: list[Body]) -> tuple[float, list[Reply]]:
        """Warm up, then give the load's seconds and its replies."""
        client, worker = self._target.client, self._target.supervisor.child
        run_batch(client, write_batch(self._folder, "warm", warm_up(bodies[0])), [worker])
        return _answer_batch(client, write_batch(self._folder, "load", bodies), [worker])

    def run(self, file: Path) -> list[dict]:
        """The results of a batch file."""
        return run_batch(self._target.client, file, [self._target.supervisor.child])


def time_batch(
    client: Client, file: Path, bodies: list[Body], workers: Sequence[LocalWorker]
) -> Timing:
    seconds, replies = _answer_batch(client, file, workers)
    return checked_timing(seconds, bodies, replies)


def _answer_batch(
    client: Client, file: Path, workers: Sequence[LocalWorker]
) -> tuple[float, list[Reply]]:
    """From the start of the upload to the last result. Replies are in the file's order."""
    start = time.perf_counter()
    results = run_batch(client, file, workers)
    seconds = time.perf_counter() - start
    results.sort(key=lambda result: int(result["custom_id"].rpartition("-")[2]))
    return seconds, [(result["response"] or {}).get("body", result) for result in results]


def run_batch(client: Client, file: Path, workers: Sequence[LocalWorker]) -> list[dict]:
    start = time.perf_counter()
    batch = client.create_batch(client.upload(file).id)
    while not batch.ended:
        require_alive(workers)
        batch = look_again(client, batch, time.perf_counter() - start)  # As `inferq run` does.
    return list(client.results(batch.id))


def require_alive(workers: Sequence[LocalWorker]) -> None:
    if any(worker.exit_code is not None for worker in workers):
        raise RuntimeError("A worker has exited.")


def peak_rss_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which covers loading and which no sampling can miss."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
