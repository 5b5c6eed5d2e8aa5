"""Time loads through an engine that the worker starts, and straight to that same process."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count, repeat
from statistics import median

import psutil

from benchmarks.contenders.peer import Peer
from benchmarks.contenders.product import Product
from benchmarks.contenders.timing import Contender
from benchmarks.flags import positive
from benchmarks.workloads import LOADS, Body, reworded
from inferq.protocol.worker_options import WorkerOptions
from inferq.terminal import print_table, say
from worker.backends.engines.catalog import ENGINES
from worker.backends.engines.launch import HOST

COLUMNS = ("load", "runs", "inferq s", "range s", "straight s", "range s", "concurrency", "ratio")


@dataclass(frozen=True)
class Comparison:
    load: str
    concurrency: int
    through_inferq: list[float]
    straight: list[float]

    def row(self) -> tuple[object, ...]:
        ratio = median(self.through_inferq) / median(self.straight)
        times = (*_spread(self.through_inferq), *_spread(self.straight))
        return (self.load, len(self.straight), *times, self.concurrency, f"{ratio:.2f}x")


def _spread(seconds: list[float]) -> tuple[str, str]:
    return f"{median(seconds):.2f}", f"{min(seconds):.2f}-{max(seconds):.2f}"


def concurrencies(text: str) -> dict[str | None, list[int]]:
    """By load. None stands for every other load."""
    load, _, numbers = text.rpartition("=")
    if load and load not in LOADS:
        raise argparse.ArgumentTypeError(f"there is no load {load!r}")
    return {load or None: [positive(number) for number in numbers.split(",")]}


def powers_of_two(lines: int) -> list[int]:
    """Up to the first that sends all the lines at once."""
    return [2**power for power in range((lines - 1).bit_length() + 1)]


def straight_client(product: Product, engine: str) -> Peer:
    """The worker chose the port and the key, so they are read from the process that it started."""
    for process in psutil.Process(product.worker_pid).children(recursive=True):
        words, key = process.cmdline(), process.environ().get(ENGINES[engine].key_variable)
        if key and words[-2:-1] == ["--port"]:
            return Peer(f"http://{HOST}:{words[-1]}", product.dtype, 1, split_n=False, key=key)
    raise RuntimeError(f"The worker has no {engine} process.")


def compare(
    load: str,
    wordings: Iterator[list[Body]],
    product: Contender,
    peer: Peer,
    sweep: Sequence[int],
    repeats: int,
) -> Comparison:
    """Both sides use one cache, so every run takes the next of `wordings`."""

    def seconds(name: str, contender: Contender) -> float:
        timing = contender.time(next(wordings))
        assert timing
        say(
            f"{load}, {name}: {timing.seconds:.2f} s, "
            f"{timing.cached_tokens} of {timing.prompt_tokens} prompt tokens cached"
        )
        return timing.seconds

    best = sweep[0]
    if len(sweep) > 1:
        best = min(sweep, key=lambda n: seconds(f"sweep at {n}", replace(peer, concurrency=n)))
    # The sweep's own run is left out: the least of several is partly luck.
    peer = replace(peer, concurrency=best)
    runs = [(seconds("inferq", product), seconds("straight", peer)) for _ in range(repeats)]
    return Comparison(load, best, [ours for ours, _ in runs], [theirs for _, theirs in runs])


def run(arguments: argparse.Namespace, options: WorkerOptions, stack: ExitStack) -> None:
    product = Product(options, stack)
    peer = straight_client(product, options.engine)
    facts = ("engine_version", "slots", "context", "concurrency")
    shown = (f"{name} {product.details[name]}" for name in facts if name in product.details)
    print(f"Engine: {options.engine};", ", ".join(shown), flush=True)
    sweeps = {load: numbers for given in arguments.concurrency for load, numbers in given.items()}
    rounds, rows = count(), [COLUMNS]
    for load in arguments.loads:
        bodies = [{**body, "model": options.model} for body in LOADS[load][: arguments.lines]]
        sweep = sweeps.get(load) or sweeps.get(None) or powers_of_two(len(bodies))
        wordings = map(reworded, repeat(bodies), rounds)
        rows.append(compare(load, wordings, product, peer, sweep, arguments.repeats).row())
    print_table(rows)
