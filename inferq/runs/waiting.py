"""Waiting for a batch or a job, also through a coordinator's restart."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from inferq.client import Client
from inferq.data.files.sources import Source
from inferq.protocol.errors import InferqError, Unavailable, Unreachable
from inferq.protocol.records import Batch, Job
from inferq.runs.batches import raise_if_refused
from inferq.runs.progress import ProgressDisplay
from inferq.terminal import say

OUTAGE_SECONDS = 60
"""How long a command that waits outlasts a silent coordinator, which is enough for a restart."""
POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 0.5
_LONGEST_HOLD_SECONDS = 1.0

_Answer = TypeVar("_Answer")


def outlast_outage(ask: Callable[[], _Answer], advice: str) -> _Answer:
    """Repeat `ask`, which must change nothing, until it is answered. `advice` ends a failure."""
    deadline = None
    while True:
        try:
            return ask()
        except (Unreachable, Unavailable) as error:
            if deadline is None:
                deadline = time.monotonic() + OUTAGE_SECONDS
                say("Waiting for the coordinator")
            if time.monotonic() >= deadline:
                raise InferqError(f"{str(error).rstrip('.')}. {advice}") from None
        time.sleep(_LONGEST_POLL_SECONDS)


def pause_after(seconds_waited: float) -> None:
    """Ask less often as a wait goes on: each question takes CPU time from a worker nearby."""
    time.sleep(min(max(POLL_SECONDS, seconds_waited / 10), _LONGEST_POLL_SECONDS))


def look_again(client: Client, batch: Batch, seconds_waited: float) -> Batch:
    """The batch as soon as it ends, or else when its progress is due to be shown again."""
    seconds = min(max(POLL_SECONDS, 2 * seconds_waited), _LONGEST_HOLD_SECONDS)
    due = time.monotonic() + seconds
    batch = client.batch(batch.id, wait=seconds)
    if not batch.ended:  # A coordinator of the first release answers at once.
        time.sleep(max(0, due - time.monotonic()))
    return batch


def refresh(client: Client, record: Batch | Job) -> Batch | Job:
    return client.job(record.id) if isinstance(record, Job) else client.batch(record.id)


def wait_until_accepted(client: Client, source: Source, batch: Batch) -> Batch:
    while batch.status == "validating":
        time.sleep(POLL_SECONDS)
        advice = f"The batch is queued as {batch.id}."
        batch = outlast_outage(partial(client.batch, batch.id), advice)
    raise_if_refused(source, batch)
    return batch


def wait_for_end(client: Client, record: Batch | Job) -> Batch | Job:
    start = time.monotonic()

    def look() -> Batch | Job:
        if isinstance(record, Batch):
            return look_again(client, record, time.monotonic() - start)
        pause_after(time.monotonic() - start)
        return client.job(record.id)

    with ProgressDisplay() as display:
        while not record.ended:
            display.show(record)
            record = outlast_outage(look, "Run again to go on waiting.")
    return record
