"""Time `inferq run` as a user starts it, and watch its memory."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.contenders.product import peak_rss_bytes
from benchmarks.contenders.timing import checked_timing
from benchmarks.workloads import Body, write_batch

INFERQ = (sys.executable, "-m", "inferq")
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class CommandRun:
    wall_seconds: float
    """From the start of the process to its exit."""
    working_seconds: float
    """By its own account, which leaves out loading and is good to half a second."""
    coordinator_bytes: int
    """The peak of the command's own process, in which the coordinator lives."""
    worker_bytes: int


def time_run(bodies: list[Body], flags: list[str]) -> CommandRun:
    """With a new data folder, so that nothing resumes."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        # The lines name no model, so `--model` fills it in.
        lines = [{key: body[key] for key in body.keys() - {"model"}} for body in bodies]
        file, output = write_batch(folder, "load", lines), folder / "results.jsonl"
        command = [*INFERQ, "run", file, "-o", output, "--data-dir", folder, "--json", *flags]
        start = time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            peaks = watch_peaks(process)
            seconds, summary = time.perf_counter() - start, process.stdout.read()
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"`inferq run` failed: {log.read()[-2000:]}")
        results = map(json.loads, output.read_text().splitlines())
        checked_timing(seconds, bodies, [(r["response"] or {}).get("body", r) for r in results])
    own = peaks.pop(process.pid)
    return CommandRun(seconds, json.loads(summary)["seconds"], own, max(peaks.values()))


def watch_peaks(process: psutil.Popen) -> dict[int, int]:
    """Until it exits: the peak memory of it and of each child, by process id."""
    peaks = {}
    while process.poll() is None:
        # A process that is ending has no figures left.
        with suppress(psutil.Error, OSError, ValueError):
            for each in (process, *process.children()):
                peaks[each.pid] = peak_rss_bytes(each.pid)
        with suppress(psutil.TimeoutExpired):
            process.wait(_SAMPLE_SECONDS)
    return peaks
