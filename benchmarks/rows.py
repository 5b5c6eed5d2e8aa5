"""Time `inferq submit` and `inferq results` on a large table, and watch their memory."""

import argparse
import csv
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contenders.command import INFERQ, watch_peaks
from benchmarks.contenders.product import peak_rss_bytes
from benchmarks.machine import describe_machine
from benchmarks.queue.worker import InstantWorker
from inferq.terminal import print_table
from tests.processes import Processes

_WORDS = ("late", "parcel", "refund", "broken", "thanks", "invoice", "again", "please", "order")
_TEMPLATE = "Label this support ticket with one word. {text} {id}"
"""The worker answers with a prompt's last word, so each row's answer is its id."""


def write_table(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        file.write("id,text\n")
        file.writelines(f"{i},{' '.join(rng.choices(_WORDS, k=20))}\n" for i in range(rows))


def check_table(path: Path, rows: int) -> None:
    count = 0
    with path.open(encoding="utf-8-sig", newline="") as file:
        for count, row in enumerate(csv.DictReader(file), 1):
            if not row["id"] == row["completion"] == str(count - 1):
                raise RuntimeError(f"Row {count} is out of place, or has another's answer: {row}")
    if count != rows:
        raise RuntimeError(f"{count} of {rows} rows came back.")


def time_command(*arguments: object) -> tuple[str, float, int]:
    """What it printed, its seconds, and its peak memory."""
    start = time.perf_counter()
    with psutil.Popen([*INFERQ, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        peaks = watch_peaks(process)
        seconds, printed = time.perf_counter() - start, process.stdout.read().decode()
    if process.returncode:
        raise RuntimeError(f"`inferq {arguments[0]}` failed.")
    return printed.strip(), seconds, peaks[process.pid]


def measure(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name)) as processes:
        table, output = folder / "in.csv", folder / "out.csv"
        write_table(table, rows)
        server = processes.serve()
        flags = ("--model", "m", "--template", _TEMPLATE, "--url", server.url)
        id, submit_seconds, submit_bytes = time_command("submit", table, *flags)
        worker, answered = InstantWorker(server.url, "m"), 0
        while answered < rows:
            if not (jobs := worker.poll(256, wait=10)["jobs"]):
                raise RuntimeError("The worker got nothing, although rows are waiting.")
            answered += len(worker.finish(jobs))
        worker.leave()
        _, seconds, peak = time_command("results", id, "-o", output, "--url", server.url)
        check_table(output, rows)
        return {
            "submit, s": submit_seconds,
            "submit, peak MB": submit_bytes / 1e6,
            "results, s": seconds,
            "results, peak MB": peak / 1e6,
            "coordinator, peak MB": peak_rss_bytes(server.popen.pid) / 1e6,
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    print(f"CPU: {describe_machine()}", flush=True)
    columns = [measure(rows) for rows in sizes]
    figures = [(name, *(f"{column[name]:,.1f}" for column in columns)) for name in columns[0]]
    print_table([("rows", *(f"{rows:,}" for rows in sizes)), *figures])


if __name__ == "__main__":
    main()
