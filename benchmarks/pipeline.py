"""Time the mixed load on two one-thread stages, and on one one-thread worker."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.contenders.product import require_alive, time_batch
from benchmarks.machine import describe_machine
from benchmarks.workloads import LOADS, MODEL, Body, write_batch
from coordinator.server import Coordinator, Settings
from inferq.client import Client
from inferq.protocol.worker_options import Stage, WorkerOptions
from inferq.runs.local_worker import LocalWorker
from inferq.runs.waiting import POLL_SECONDS


def time_workers(bodies: list[Body], group: list[WorkerOptions]) -> tuple[float, str]:
    """Seconds and dtype, with a new coordinator and new workers."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        coordinator = stack.enter_context(Coordinator(Settings(port=0, data_dir=folder)))
        client = stack.enter_context(Client(coordinator.url))
        workers = [stack.enter_context(LocalWorker(options)) for options in group]
        for worker in workers:
            worker.connect(coordinator.url)
        while [worker.status for worker in client.workers()] != ["ready"] * len(group):
            require_alive(workers)
            time.sleep(POLL_SECONDS)
        seconds = time_batch(client, write_batch(folder, "load", bodies), bodies, workers).seconds
        return seconds, client.workers()[0].details["dtype"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--split-layer", type=int, help="by default an even split")
    parser.add_argument("--repeats", type=int, default=1, help="alternate the sides; print medians")
    parser.add_argument("--lines", type=int, help="keep only the first lines, for a quick check")
    arguments = parser.parse_args()
    one = WorkerOptions(model=MODEL, dtype=arguments.dtype, threads=1, log_level="warning")
    cuts = (arguments.split_layer,) if arguments.split_layer else ()
    two = [replace(one, stage=Stage(number, 2), split_layers=cuts) for number in (1, 2)]
    runs = [
        [time_workers(LOADS["mixed"][: arguments.lines], group) for group in ([one], two)]
        for _ in range(arguments.repeats)
    ]
    alone, staged = (median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    print(f"CPU: {describe_machine()}; {MODEL} in {runs[0][0][1]}")
    print(f"one worker {alone:.1f} s, two stages {staged:.1f} s: {alone / staged:.2f}x")


if __name__ == "__main__":
    main()
