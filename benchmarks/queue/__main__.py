"""Time the queue without inference, by the method of docs/explanation/performance.md."""

import argparse
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders.product import peak_rss_bytes
from benchmarks.machine import describe_machine
from benchmarks.queue import batches
from benchmarks.queue.idle import time_wakeups
from benchmarks.queue.lines import URLS, check_results, write_lines
from benchmarks.queue.peer import time_rq
from benchmarks.queue.status import percentile_ms, status_polls
from inferq.client import Client
from inferq.terminal import print_table, say
from tests.processes import Processes
from tests.servers import Postgres, Redis

DATABASES = ("sqlite", "postgresql")
_LONG_REPLY_BYTES = 2**15

Figures = Iterator[tuple[str, float]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.queue", description=__doc__)
    add = parser.add_argument
    add("--databases", nargs="*", choices=DATABASES, default=DATABASES)
    add("--endpoint", choices=URLS, default="completions")
    add("--lines", type=int, default=1_000_000, help="in the long queue; the short has a tenth")
    add("--jobs", type=int, default=50_000, help="finished in each timed window")
    add("--workers", type=int, default=4)
    add("--claim", type=int, default=256, help="jobs in each poll and each report")
    add("--output-lines", type=int, default=16_000, help="of 32 KiB each, to download")
    add("--idle-workers", type=int, default=500)
    add("--wakeups", type=int, default=200, help="jobs sent, one by one, to the idle workers")
    add("--rq-jobs", type=int, default=5000, help="0 leaves RQ out")
    arguments = parser.parse_args()
    if arguments.jobs > arguments.lines // 10:
        parser.error("--jobs must fit in the short queue, which is a tenth of --lines")
    return arguments


@contextmanager
def coordinator(database: str) -> Iterator[tuple[Client, int]]:
    """A new `inferq serve` process on a new database: a client of it, and its process id."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = ()
        if database == "postgresql":
            options = ("--database-url", stack.enter_context(Postgres(folder / "postgres")).url)
        process = stack.enter_context(Processes(folder)).serve(*options)
        yield stack.enter_context(Client(process.url)), process.popen.pid


def measure(database: str, folder: Path, arguments: argparse.Namespace) -> Figures:
    url = URLS[arguments.endpoint]
    work = partial(batches.work, workers=arguments.workers, claim=arguments.claim)

    def rate(client: Client, batch_id: str, lines: int) -> float:
        answers, seconds = work(client.url, "queued", arguments.jobs)
        batches.check_counts(client, batch_id, lines, answers)
        check_results(client.results(batch_id), answers)
        return len(answers) / seconds

    few = arguments.lines // 10
    with coordinator(database) as (client, _):
        batch, _ = batches.ingest(client, client.upload(folder / "short").id, url)
        yield f"jobs/s, {few:,} lines waiting", rate(client, batch.id, few)

    with coordinator(database) as (client, pid):
        wordy, _ = batches.ingest(client, client.upload(folder / "wordy").id, url)
        with status_polls(client.url, wordy.id) as polls:
            start = time.perf_counter()
            file = client.upload(folder / "long")
            yield "upload, MB/s", file.bytes / 1e6 / (time.perf_counter() - start)
        yield "status during upload, p99 ms", percentile_ms(polls, 99)

        with status_polls(client.url, wordy.id) as polls:
            batch, seconds = batches.ingest(client, file.id, url)
        yield "ingest, lines/s", arguments.lines / seconds
        yield "status during ingest, p99 ms", percentile_ms(polls, 99)
        yield f"jobs/s, {arguments.lines:,} lines waiting", rate(client, batch.id, arguments.lines)

        count, output = arguments.output_lines, folder / "output"
        answers, _ = work(client.url, "wordy", count, claim=32, text_bytes=_LONG_REPLY_BYTES)
        batches.check_counts(client, wordy.id, count, answers)
        with status_polls(client.url, wordy.id) as polls:
            seconds = batches.download(client, wordy.id, output)
        batches.check_file(output, answers)
        megabytes = output.stat().st_size / 1e6
        yield f"download of {megabytes:.0f} MB, MB/s", megabytes / seconds
        yield "status during download, p99 ms", percentile_ms(polls, 99)

        wakeups = time_wakeups(client, arguments.idle_workers, arguments.wakeups)
        for percent in 50, 99:
            name = f"job to one of {arguments.idle_workers} idle workers, p{percent} ms"
            yield name, percentile_ms(wakeups, percent)
        yield "coordinator's peak RSS, MB", peak_rss_bytes(pid) / 1e6


def main() -> None:
    arguments = parse_arguments()
    print(f"CPU: {describe_machine()}")
    print(f"SQLite {sqlite3.sqlite_version}, psycopg {version('psycopg')}", flush=True)
    table: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder, url = Path(name), URLS[arguments.endpoint]
        write_lines(folder / "short", arguments.lines // 10, "queued", url)
        write_lines(folder / "long", arguments.lines, "queued", url)
        write_lines(folder / "wordy", arguments.output_lines, "wordy", url)
        for database in arguments.databases:
            for figure, value in measure(database, folder, arguments):
                say(f"{database}: {figure}: {value:,.0f}")
                table.setdefault(figure, []).append(f"{value:,.0f}")
        print_table([("", *arguments.databases), *((key, *row) for key, row in table.items())])
        if arguments.rq_jobs:
            with Redis(folder) as redis:
                rate = time_rq(redis.url, arguments.rq_jobs, arguments.workers)
            print(f"RQ {version('rq')}, {arguments.workers} of SimpleWorker: {rate:,.0f} jobs/s")


if __name__ == "__main__":
    main()
