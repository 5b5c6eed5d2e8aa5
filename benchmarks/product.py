"""Time a load through the whole product: HTTP, the database, a worker process and back."""

import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Body, output_tokens, write_batch
from coordinator.client import Client
from inferq.batches import POLL_SECONDS, pause_after
from inferq.venues import private_venue
from worker.options import WorkerOptions


@dataclass(frozen=True)
class Measurement:
    seconds: float
    dtype: str
    peak_rss_bytes: int


def time_product(bodies: list[Body], options: WorkerOptions) -> Measurement:
    """Each call has a new database and a new worker, so no cache carries over."""
    with tempfile.TemporaryDirectory() as folder, private_venue(Path(folder), options) as venue:
        client = venue.client
        file = write_batch(Path(folder), "load", bodies)
        while venue.obstacle({options.model}):
            time.sleep(POLL_SECONDS)

        # `obstacle` raises if the worker has died.
        seconds = time_batch(client, file, bodies, lambda: venue.obstacle({options.model}))
        dtype = client.workers()[0].details["dtype"]
        return Measurement(seconds, dtype, peak_rss_bytes(venue.worker.pid))


def time_batch(
    client: Client, file: Path, bodies: list[Body], check: Callable[[], object]
) -> float:
    """From the start of the upload to the last result."""
    start = time.perf_counter()
    batch = client.create_batch(client.upload(file).id)
    while not batch.ended:
        pause_after(time.perf_counter() - start)
        check()
        batch = client.batch(batch.id)
    results = list(client.results(batch.id))
    seconds = time.perf_counter() - start
    if (len(results), batch.usage.output_tokens) != (len(bodies), output_tokens(bodies)):
        raise RuntimeError(f"The load was not generated in full: {batch}")
    return seconds


def peak_rss_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which covers loading and which no sampling can miss."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
