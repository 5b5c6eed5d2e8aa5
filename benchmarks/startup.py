"""Time `inferq --help`, and `inferq run` of one short line from its start to its exit.

One run of each goes first and is shown apart: it may fetch the model and compile the kernels.
"""

import subprocess
import time
from statistics import median

from benchmarks.command import INFERQ, time_run
from benchmarks.flags import describe_worker, parser_with_worker_flags, positive, worker_flags
from benchmarks.workloads import body
from inferq.terminal import print_table


def time_help() -> float:
    start = time.perf_counter()
    subprocess.run([*INFERQ, "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = parser_with_worker_flags("benchmarks.startup", __doc__)
    parser.add_argument("--repeats", type=positive, default=3)
    arguments = parser.parse_args()
    print(describe_worker(arguments), flush=True)
    line, flags = body("The capital of France is", 16), worker_flags(arguments)
    commands = {
        "inferq --help": time_help,
        "inferq run, one line": lambda: time_run([line], flags).wall_seconds,
    }
    rows = [("command", "median s", "range s", "first s")]
    for name, timed in commands.items():
        first, *rest = (timed() for _ in range(1 + arguments.repeats))
        spread = f"{min(rest):.2f}-{max(rest):.2f}"
        rows.append((name, f"{median(rest):.2f}", spread, f"{first:.2f}"))
    print_table(rows)


if __name__ == "__main__":
    main()
