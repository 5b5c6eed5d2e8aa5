"""Time `inferq --help`, and `inferq run` of one short line from its start to its exit.

A machine's first run is one with no kernels in numba's cache. One run of each command goes first
and is not counted, since it may download the model and compile Python's modules.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

from benchmarks.contenders.command import INFERQ, time_run
from benchmarks.flags import describe_worker, parser_with_worker_flags, positive, worker_flags
from benchmarks.workloads import body
from inferq.terminal import print_table


def time_help() -> float:
    start = time.perf_counter()
    subprocess.run([*INFERQ, "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def with_empty_cache(timed: Callable[[], float]) -> float:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, NUMBA_CACHE_DIR=folder):
        return timed()


def main() -> None:
    parser = parser_with_worker_flags("benchmarks.startup", __doc__)
    parser.add_argument("--repeats", type=positive, default=3)
    arguments = parser.parse_args()
    print(describe_worker(arguments), flush=True)
    line, flags = body("The capital of France is", 16), worker_flags(arguments)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.

    def time_line() -> float:
        return time_run([line], flags).wall_seconds

    time_help(), time_line()
    commands = {
        "inferq --help": time_help,
        "inferq run, one line": time_line,
        "the same, a machine's first": lambda: with_empty_cache(time_line),
    }
    rows = [("command", "median s", "range s")]
    for name, timed in commands.items():
        times = [timed() for _ in range(arguments.repeats)]
        rows.append((name, f"{median(times):.2f}", f"{min(times):.2f}-{max(times):.2f}"))
    print_table(rows)


if __name__ == "__main__":
    main()
