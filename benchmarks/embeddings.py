"""Embed texts of mixed length with the product, its back end, sentence-transformers, fastembed."""

import argparse
import math
import random
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.contenders.embedders import (
    BareBackend,
    Embedder,
    Fastembed,
    InOwnProcess,
    SentenceTransformers,
    WholeProduct,
)
from benchmarks.flags import positive
from benchmarks.machine import describe_machine
from benchmarks.workloads import text
from inferq.protocol.worker_options import WorkerOptions
from inferq.terminal import print_table, say

LIBRARIES = ("sentence-transformers", "fastembed")
CONTENDERS = ("inferq", "backend", *LIBRARIES)
COLUMNS = ("contender", "texts a batch", "runs", "median s", "range s", "texts a second")
COLUMNS += ("time over the first's", "largest difference")
_TOKENS = (8, 250)
_WORDS = (6, 180)
_SWEPT_RUNS = 5
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.02}


def mixed_texts(count: int) -> list[str]:
    """Each doubling of length has as many texts."""
    rng, (low, high) = random.Random(0), map(math.log, _TOKENS)
    return [text(rng, round(math.exp(rng.uniform(low, high)))) for _ in range(count)]


def passages(files: list[Path], count: int) -> list[str]:
    """Runs of words. Their tokens differ in length, so sorting by characters leaves padding."""
    words = [word for file in files for word in file.read_text().split()]
    rng, (low, high) = random.Random(0), map(math.log, _WORDS)
    starts = (rng.randrange(len(words)) for _ in range(count))
    return [" ".join(words[at : at + round(math.exp(rng.uniform(low, high)))]) for at in starts]


def sweep_sample(texts: list[str], width: int) -> list[str]:
    """Runs of neighbours by length, so that batches have as little padding as in the whole load."""
    ordered = sorted(texts, key=len)
    runs = [ordered[start : start + width] for start in range(0, len(ordered), width)]
    places = {(2 * number + 1) * len(runs) // (2 * _SWEPT_RUNS) for number in range(_SWEPT_RUNS)}
    return [each for place in sorted(places) for each in runs[place]]


def best_batch_size(name: str, library: Embedder, texts: list[str], sizes: list[int]) -> int:
    if len(sizes) == 1:
        return sizes[0]
    sample = sweep_sample(texts, max(sizes))
    seconds = {size: library.embed(sample, size)[0] for size in sizes}
    say(
        f"{name} on {len(sample)} texts: "
        + ", ".join(f"{n}: {s:.2f} s" for n, s in seconds.items())
    )
    return min(sizes, key=seconds.__getitem__)


def start(name: str, arguments: argparse.Namespace, stack: ExitStack) -> Embedder:
    options = WorkerOptions(
        model=arguments.model, dtype=arguments.dtype, threads=arguments.threads, device="cpu"
    )
    if name == "inferq":
        return WholeProduct(options, stack)
    if name == "fastembed":
        export = (arguments.onnx, arguments.dimensions, arguments.length)
        return InOwnProcess(stack, Fastembed, *export, options.threads)
    return InOwnProcess(stack, BareBackend if name == "backend" else SentenceTransformers, options)


def run(arguments: argparse.Namespace, stack: ExitStack) -> None:
    count, names = arguments.texts, arguments.contenders
    texts = passages(arguments.prose, count) if arguments.prose else mixed_texts(count)
    contenders = {name: start(name, arguments, stack) for name in names}
    sizes = dict.fromkeys(names, arguments.request_size)
    for name, contender in contenders.items():
        contender.embed(texts[:64], 16)  # To warm up.
        if name in LIBRARIES:
            sizes[name] = best_batch_size(name, contender, texts, arguments.batch_sizes)
    times: dict[str, list[float]] = {name: [] for name in names}
    differences, first = dict.fromkeys(names, 0.0), None
    for round in range(arguments.repeats):
        for name in names[:: -1 if round % 2 else 1]:
            seconds, vectors = contenders[name].embed(texts, sizes[name])
            first = vectors if first is None else first
            difference = float(np.abs(vectors - first).max())
            if len(vectors) != len(texts) or not difference <= _TOLERANCE[arguments.dtype]:
                raise RuntimeError(f"The vectors of {name} are {difference:.1e} from {names[0]}'s.")
            say(f"{name}: {seconds:.2f} s")
            times[name].append(seconds)
            differences[name] = max(differences[name], difference)
    table: list[tuple[object, ...]] = [COLUMNS]
    for name, each in times.items():
        middle, spread = median(each), f"{min(each):.2f}-{max(each):.2f}"
        rate, ratio = len(texts) / middle, middle / median(times[names[0]])
        figures = (f"{middle:.2f}", spread, f"{rate:.0f}", f"{ratio:.2f}x")
        table.append((name, sizes[name], len(each), *figures, f"{differences[name]:.0e}"))
    print_table(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same model, for fastembed")
    add("--dimensions", type=positive, default=384, help="of its vectors, for fastembed")
    add("--length", type=positive, default=256, help="at which it cuts a text, for fastembed")
    add("--dtype", choices=_TOLERANCE, default="float32", help="fastembed is always in float32")
    add("--threads", type=positive)
    add("--texts", type=positive, default=5000)
    add("--prose", nargs="+", type=Path, help="text files to cut the texts from")
    add("--repeats", type=positive, default=2)
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--batch-sizes", nargs="+", type=positive, default=[8, 16, 32, 64, 128], help="to sweep")
    add("--request-size", type=positive, default=64, help="texts in each of inferq's requests")
    arguments = parser.parse_args()
    print(f"CPU: {describe_machine()}; {arguments.model} in {arguments.dtype}", flush=True)
    with ExitStack() as stack:
        run(arguments, stack)


if __name__ == "__main__":
    main()
