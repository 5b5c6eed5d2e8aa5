"""Compare the time and peak memory of `inferq run` on a file, and on ten times the lines.

The KV pool is small enough for the shorter file to fill, as memory grows until it is full.
"""

import random

from benchmarks.contenders.command import time_run
from benchmarks.flags import describe_worker, parser_with_worker_flags, positive, worker_flags
from benchmarks.workloads import body, text
from inferq.terminal import print_table


def main() -> None:
    parser = parser_with_worker_flags("benchmarks.scaling", __doc__)
    parser.add_argument("--lines", type=positive, default=300, help="of the shorter file")
    parser.set_defaults(kv_cache_size=128 * 2**20)
    arguments = parser.parse_args()
    print(describe_worker(arguments), flush=True)
    rng = random.Random(0)
    # Each begins with a number, so that the longer file gains little more from shared prefixes.
    bodies = [
        body(f"{rng.randrange(10**6)} {text(rng, 16)}", 4) for _ in range(10 * arguments.lines)
    ]
    counts = (arguments.lines, len(bodies))
    runs = [time_run(bodies[:count], worker_flags(arguments)) for count in counts]
    figures = [
        (run.working_seconds, run.wall_seconds, run.coordinator_bytes / 1e6, run.worker_bytes / 1e6)
        for run in runs
    ]
    print_table(
        [
            ("lines", "s without loading", "s in all", "command's peak MB", "worker's peak MB"),
            *((n, *(f"{x:.1f}" for x in row)) for n, row in zip(counts, figures, strict=True)),
            ("10x", *(f"{b / a:.2f}x" if a else "-" for a, b in zip(*figures, strict=True))),
        ]
    )


if __name__ == "__main__":
    main()
