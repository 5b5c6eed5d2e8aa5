"""Time the loads through inferq and through the baseline. docs/performance.md has the method."""

import argparse
import functools
import sys
from importlib.metadata import version
from statistics import median

from benchmarks.machine import describe_machine
from benchmarks.product import time_product
from benchmarks.workloads import LOADS, MODEL, output_tokens
from inferq import InferqError
from inferq.commands.worker_flags import parse_size
from inferq.terminal import print_table, say
from worker.options import WorkerOptions

COLUMNS = ("load", "lines", "dtype", "inferq s", "tokens/s", "peak RSS GB", "baseline s", "ratio")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    add("--no-baseline", action="store_true", help="time inferq alone")
    add("--repeats", type=int, default=1, help="alternate the sides this often; print medians")
    add("--lines", type=int, help="keep only the first lines of each load, for a quick check")
    add("--model", default=MODEL)
    add("--dtype", default="auto", help="auto: bfloat16 where the CPU has it, else float32")
    add("--threads", type=int, help="for both sides")
    add("--kv-cache-size", type=parse_size)
    return parser.parse_args()


@functools.cache
def load_baseline(model: str, dtype: str, threads: int | None):
    from benchmarks.baseline import Baseline

    return Baseline(model, dtype, threads)


def measure(name: str, arguments: argparse.Namespace) -> list[object]:
    bodies = [{**body, "model": arguments.model} for body in LOADS[name][: arguments.lines]]
    options = WorkerOptions(
        model=arguments.model,
        dtype=arguments.dtype,
        threads=arguments.threads,
        kv_cache_bytes=arguments.kv_cache_size,
    )
    ours, theirs = [], []
    for _ in range(arguments.repeats):
        ours.append(time_product(bodies, options))
        say(f"{name}: inferq {ours[-1].seconds:.2f} s")
        if not arguments.no_baseline:
            # The worker chose the dtype, so the two sides cannot differ.
            theirs.append(load_baseline(options.model, ours[0].dtype, options.threads).time(bodies))
            say(f"{name}: baseline {theirs[-1]:.2f} s, scaled")

    seconds = median(run.seconds for run in ours)
    row = [name, len(bodies), ours[0].dtype, f"{seconds:.2f}"]
    row.append(f"{output_tokens(bodies) / seconds:.0f}")
    row.append(f"{max(run.peak_rss_bytes for run in ours) / 1e9:.2f}")
    if not theirs:
        return [*row, "-", "-"]
    return [*row, f"{median(theirs):.2f}", f"{median(theirs) / seconds:.1f}x"]


def main() -> None:
    arguments = parse_arguments()
    print(f"CPU: {describe_machine()}")
    print(f"Model: {arguments.model}")
    print(f"torch {version('torch')}, transformers {version('transformers')}", flush=True)
    try:
        print_table([COLUMNS, *(measure(name, arguments) for name in arguments.loads)])
    except InferqError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
