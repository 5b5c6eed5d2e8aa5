"""A batch's progress: a bar on a terminal, and a line now and then in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
)

from coordinator.protocol.records import Batch
from inferq.terminal import say

LOG_SECONDS = 10


class ProgressDisplay:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            auto_refresh=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("Starting", total=None, note="")
        self._logged_at = time.monotonic()

    def show(self, batch: Batch, obstacle: str | None = None) -> None:
        activity = obstacle or ("Checking the file" if batch.status == "validating" else "Running")
        counts = batch.request_counts
        done = counts.completed + counts.failed
        note = f"{batch.usage.output_tokens:,} tokens"
        note += f", {counts.failed:,} failed" if counts.failed else ""
        if not self._bar.disable:
            self._bar.update(
                self._task,
                description=activity,
                completed=done,
                total=counts.total or None,
                note=note,
                refresh=True,
            )
        elif time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            say(f"{activity}: {done:,}/{counts.total:,} lines, {note}")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
