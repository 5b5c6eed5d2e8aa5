"""What a transaction changed, or a worker said, that somebody may be waiting for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from inferq.protocol.work import Lease


class Chunks(NamedTuple):
    """Consecutive chunks of a streamed job, each in JSON, from the holder of its lease."""

    lease: Lease
    first: int
    encoded: list[bytes]


class LogEntry(NamedTuple):
    """A line for the log. It holds nothing that a user wrote, nor a reason that may quote one."""

    level: str
    message: str
    worker: str
    job: str | None = None


@dataclass
class Events:
    """Wake-ups that may be lost: waiters read the store, which in the end has every chunk too."""

    ended_jobs: set[str] = field(default_factory=set)
    """Jobs outside batches that ended."""
    returned_jobs: set[str] = field(default_factory=set)
    """Jobs of waiting callers that went back to their queue."""
    progress: list[Chunks] = field(default_factory=list)
    """In order. Any of it may be repeated or lost."""
    new_jobs: Counter[str] = field(default_factory=Counter)
    """How many jobs became free to claim, by model."""
    workers: set[str] = field(default_factory=set)
    """Workers that were told to break, or some of whose leases ended."""
    chores: bool = False
    """There is background work to do."""
    links: set[str] = field(default_factory=set)
    """Forwarded links that have something to read."""
    ended_batches: set[str] = field(default_factory=set)
    notes: list[LogEntry] = field(default_factory=list, compare=False)
    """Logged by the process that committed them, and by no other."""

    def __bool__(self) -> bool:
        return any(vars(self).values())
