"""Label rows with `labels`, with `choice`, and on llama.cpp's server with a grammar."""

import argparse
import json
import random
from collections import Counter
from contextlib import ExitStack
from statistics import median

from benchmarks.contenders.peer import Peer
from benchmarks.contenders.product import Product
from benchmarks.contenders.timing import Reply
from benchmarks.flags import describe_worker, parser_with_worker_flags, positive, worker_options
from benchmarks.workloads import Body, reworded, text
from inferq.terminal import print_table, say

COLUMNS = ("contender", "runs", "median s", "range s", "rows a second", "time over labels'")
_ROW_TOKENS = (12, 36)


def rows(count: int, labels: list[str], model: str) -> list[Body]:
    rng = random.Random(0)
    instruction = f"Give the topic of each text. The topics are{','.join(labels)}.\n\n"
    prompts = (
        f"{instruction}Text: {text(rng, rng.randint(*_ROW_TOKENS))}\nTopic:" for _ in range(count)
    )
    # A grammar may spell a label byte by byte, and then needs room for EOS.
    most = max(len(label.encode()) for label in labels) + 1
    return [{"model": model, "prompt": p, "max_tokens": most, "temperature": 0} for p in prompts]


def answers(replies: list[Reply], labels: list[str], count: int) -> list[str]:
    """A run counts only if every row got a label."""
    if failed := next((reply for reply in replies if "choices" not in reply), None):
        raise RuntimeError(f"A request failed: {failed}")
    texts = [reply["choices"][0]["text"] for reply in replies]
    if len(texts) != count or not set(texts) <= set(labels):
        raise RuntimeError(f"{len(texts)} of {count} rows were answered, with {set(texts)}.")
    return texts


def run(arguments: argparse.Namespace, stack: ExitStack) -> None:
    labels = [f" {label}" for label in arguments.labels.split(",")]
    bodies = rows(arguments.rows, labels, arguments.model)
    product = Product(worker_options(arguments), stack)
    contenders: dict[str, tuple[Product | Peer, Body]] = {
        "labels": (product, {"labels": labels}),
        "choice": (product, {"structured_outputs": {"choice": labels}}),
    }
    if arguments.peer_url:
        peer = Peer(arguments.peer_url, "unstated", arguments.peer_concurrency, split_n=False)
        grammar = "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in labels)
        contenders["llama-server"] = (peer, {"grammar": grammar})
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for round in range(arguments.repeats):
        for turn, name in enumerate(names[:: -1 if round % 2 else 1]):
            contender, fields = contenders[name]
            # Two contenders share a prefix cache, so every run has other words.
            load = [body | fields for body in reworded(bodies, round * len(names) + turn)]
            seconds, replies = contender.answer(load)
            texts = answers(replies, labels, len(load))
            say(f"{name}: {seconds:.2f} s, {dict(Counter(texts))}")
            times[name].append(seconds)
    table: list[tuple[object, ...]] = [COLUMNS]
    for name, each in times.items():
        middle, spread = median(each), f"{min(each):.2f}-{max(each):.2f}"
        rate, ratio = len(bodies) / middle, middle / median(times["labels"])
        table.append((name, len(each), f"{middle:.2f}", spread, f"{rate:.1f}", f"{ratio:.2f}x"))
    print_table(table)


def main() -> None:
    parser = parser_with_worker_flags("benchmarks.labels", __doc__)
    add = parser.add_argument
    add("--rows", type=positive, default=2000)
    add("--labels", default="World,Sports,Business,Science", help="with commas between them")
    add("--repeats", type=positive, default=3)
    add("--peer-url", help="a llama-server with the same model")
    add("--peer-concurrency", type=positive, default=64, help="no less than its slots")
    arguments = parser.parse_args()
    print(describe_worker(arguments), flush=True)
    with ExitStack() as stack:
        run(arguments, stack)


if __name__ == "__main__":
    main()
