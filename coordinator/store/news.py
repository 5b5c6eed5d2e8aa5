"""What a transaction changed that somebody may be waiting for."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class News:
    """Only ever a hint: whoever is woken reads the truth from the store."""

    ended_jobs: set[str] = field(default_factory=set)
    """Jobs outside batches that ended."""
    new_jobs: Counter[str] = field(default_factory=Counter)
    """How many jobs became free to claim, by model."""
    workers: set[str] = field(default_factory=set)
    """Workers that were told to break, or some of whose leases ended."""
    chores: bool = False
    """There is background work to do."""

    def __bool__(self) -> bool:
        return bool(self.ended_jobs or self.new_jobs or self.workers or self.chores)
