"""The interface between the daemon and whatever generates."""

from typing import Any, Protocol

from coordinator.protocol.capabilities import Capability
from coordinator.protocol.work import Assignment, Checkpoint, Lease, Outcome, Progress

Event = Progress | Outcome


class Backend(Protocol):
    """Called from one thread only."""

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    @property
    def room(self) -> int:
        """How many more jobs it would like to hold."""

    @property
    def idle(self) -> bool:
        """Whether `events` has nothing to do until a job is added."""

    def details(self) -> dict[str, Any]:
        """What people see of it in the list of workers."""

    def add(self, job: Assignment) -> None:
        """Raises `ApiError` to refuse the job."""

    def abort(self, lease: Lease) -> None:
        """Forget a job and free its memory. An unknown lease is fine."""

    def events(self) -> list[Event]:
        """Do a short piece of work, and give what came of it."""

    def checkpoints(self) -> list[Checkpoint]:
        """Of the jobs that have come further since the last call."""
