"""The queue's share of `inferq run --embed` on a table of short rows."""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.parquet as pq

from benchmarks.contenders.command import INFERQ
from benchmarks.machine import describe_machine
from benchmarks.queue import embedder
from inferq.terminal import print_table
from tests.processes import Processes

_WORDS = ("late", "parcel", "refund", "broken", "thanks", "invoice", "again", "please", "order")


class Cost(NamedTuple):
    seconds: float
    own_cpu: float
    """In seconds, of the command's own process."""
    children_cpu: float


def write_table(path: Path, rows: int) -> Path:
    """Each text has 8 to 24 words, and ends in its row's id."""
    rng = random.Random(0)
    with path.open("w") as file:
        file.write("id,text\n")
        for id in range(rows):
            file.write(f"{id},{' '.join(rng.choices(_WORDS, k=rng.randint(7, 23)))} {id}\n")
    return path


def embed(folder: Path, rows: int, *flags: object) -> tuple[Cost, list[float]]:
    """With a new data folder, so that nothing is reused. Also gives each vector's first number."""
    table, output = write_table(folder / "in.csv", rows), folder / "out.parquet"
    with tempfile.TemporaryDirectory(dir=folder) as data:
        arguments = ("run", table, "--embed", "--column", "text", "-o", output, "--data-dir", data)
        start = time.perf_counter()
        with psutil.Popen([*INFERQ, *map(str, (*arguments, *flags))]) as command:
            os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)  # Its counters stay readable.
            seconds, used = time.perf_counter() - start, command.cpu_times()
    if command.returncode:
        raise RuntimeError("`inferq run` failed.")
    cost = Cost(seconds, used.user + used.system, used.children_user + used.children_system)
    vectors = pq.read_table(output, columns=["embedding"])["embedding"].combine_chunks()
    if len(vectors) != rows or vectors.null_count:
        raise RuntimeError(f"{len(vectors) - vectors.null_count} of {rows} rows have a vector.")
    return cost, vectors.values.to_numpy()[:: vectors.type.list_size].tolist()


@contextmanager
def instant_worker(url: str) -> Iterator[psutil.Popen]:
    with psutil.Popen([sys.executable, "-m", embedder.__name__, url]) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


def without_inference(folder: Path, rows: int) -> tuple[float, dict[str, float]]:
    """The seconds, and each process's CPU seconds, less those of a run of one row."""
    with Processes(folder) as processes:
        server = processes.serve()
        with instant_worker(server.url) as worker:
            others = {"coordinator": psutil.Process(server.popen.pid), "worker's daemon": worker}

            def run(count: int) -> tuple[float, dict[str, float]]:
                before = {name: sum(each.cpu_times()[:2]) for name, each in others.items()}
                cost, firsts = embed(folder, count, "--model", embedder.MODEL, "--url", server.url)
                if firsts != list(range(count)):
                    raise RuntimeError("A row has another's vector.")
                used = {name: sum(p.cpu_times()[:2]) - before[name] for name, p in others.items()}
                return cost.seconds, {"client": cost.own_cpu} | used

            run(2)  # Waits for the worker.
            (start, fixed), (seconds, used) = run(1), run(rows)
    return seconds - start, {name: used[name] - fixed[name] for name in used}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.queue.share", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--no-model", action="store_true", help="time the queue alone")
    arguments = parser.parse_args()
    rows = arguments.rows
    print(f"CPU: {describe_machine()}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds, used = without_inference(folder, rows)
        used["all three"] = sum(used.values())
        figures = [(f"{who}, CPU µs a row", f"{1e6 * s / rows:.0f}") for who, s in used.items()]
        figures.append(("with no inference, s", f"{seconds:.1f}"))
        if not arguments.no_model:
            start, whole = (embed(folder, n, "--model", arguments.model)[0] for n in (1, rows))
            seconds, own, worker = (each - fixed for each, fixed in zip(whole, start, strict=True))
            # A run's coordinator lives in the command's process.
            queue = own + used["worker's daemon"]
            figures += [
                ("with the model, s", f"{seconds:.1f}"),
                ("starting and loading, s", f"{start.seconds:.1f}"),
                ("the queue then, CPU µs a row", f"{1e6 * queue / rows:.0f}"),
                ("its share of all CPU time", f"{queue / (own + worker):.1%}"),
                ("its share of the seconds, at most", f"{queue / seconds:.1%}"),
            ]
    print_table([("rows", f"{rows:,}"), *figures])


if __name__ == "__main__":
    main()
