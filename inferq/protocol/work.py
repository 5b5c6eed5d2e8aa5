"""What workers and the coordinator say to each other.

`POST /v1/workers/{id}/poll` takes a `Poll` and gives an `Instruction`.
`POST /v1/workers/{id}/report` takes a `Report` and gives a `Receipt`.

A worker has one poll and one report in flight at most, side by side. Both are safe to repeat, and
a poll renews its leases. It lists a job as held from the `run` that brought it until the `Receipt`
for its outcome, so a job that is leased to it and not listed was lost on the way.
"""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from inferq.protocol.errors import ApiError, ErrorDetail, ErrorText

MAX_HELD_JOBS = 4096
MAX_POLL_SECONDS = 30.0

WorkerStatus = Literal["loading", "ready", "draining", "stopped", "lost", "failed"]


class Lease(NamedTuple):
    """One attempt at one job. Whatever is said about any other attempt changes nothing."""

    job: str
    attempt: int


class WorkerState(BaseModel):
    """Sent with every poll, so that there is no registration to lose.

    Only a `ready` worker gets jobs. `stopped` and `failed` are final and return every lease.
    """

    status: Literal["loading", "ready", "draining", "stopped", "failed"]
    models: list[str] = Field(min_length=1)
    capabilities: list[str] = []
    """Values of `Capability`; plain strings, so that a newer worker can name newer ones."""
    epoch: int = Field(default=0, ge=0, lt=2**31)
    """Raised by a worker that is `loading` again, which returns every lease: as a crash if there
    is an `error`. Otherwise a status only moves forward."""
    reserved: int = Field(default=0, ge=0, le=MAX_HELD_JOBS)
    """How much of this poll's `want` only urgent jobs may take."""
    error: ErrorText | None = None
    details: dict[str, Any] = {}
    """For people to read: host, device, dtype, KV use."""


class Poll(BaseModel):
    state: WorkerState
    held: list[Lease] = Field(default=[], max_length=MAX_HELD_JOBS)
    want: int = Field(default=0, ge=0, le=MAX_HELD_JOBS)
    """How many more sequences the worker has capacity for. The last job given may go past that."""
    wait: float = Field(default=0, ge=0, le=MAX_POLL_SECONDS)
    """How long the coordinator may hold the poll open. It cuts this to a third of a lease."""


class Checkpoint(BaseModel):
    """How far a job has come. A later one replaces an earlier one."""

    lease: Lease
    fingerprint: str
    """Of the model and the prompt that gave the tokens. A worker with another starts over."""
    tokens: list[list[int]]
    """What each of the job's sequences has generated."""


class Assignment(BaseModel):
    lease: Lease
    url: str
    body: dict[str, Any]
    seed: int
    """The body's seed, or the one that the job was given at submission."""
    created_at: int
    urgent: bool = False
    """A caller is waiting, so the job goes ahead of those that the worker already holds."""
    checkpoint: Checkpoint | None = None
    """The last one of an earlier attempt."""
    batch: str | None = None
    """The id of the batch that the job is a line of."""


class Instruction(BaseModel):
    message: Literal["run", "continue", "break"]
    jobs: list[Assignment] = []
    dropped: list[Lease] = []
    """Held leases that are void: cancelled, ended or given to another worker."""
    lease_seconds: float


class Outcome(BaseModel):
    """How an attempt ended: with OpenAI's reply and status 200, or with an error."""

    lease: Lease
    status_code: int = 200
    result: dict[str, Any] | None = None
    error: ErrorDetail | None = None
    chunks: list[dict[str, Any]] | None = None
    """For a streamed request: the whole stream, so that a caller can always be given its end."""

    @classmethod
    def failure(cls, lease: Lease, error: ApiError) -> "Outcome":
        return cls(lease=lease, status_code=error.status, error=error.detail)


class Progress(BaseModel):
    """The next of a streamed request's chunks, in OpenAI's shape. They are numbered from 0."""

    lease: Lease
    first: int = Field(ge=0)
    chunks: list[dict[str, Any]]


class Report(BaseModel):
    outcomes: list[Outcome] = []
    progress: list[Progress] = []
    """In order. One lease may have several, and a repeated report repeats them."""
    checkpoints: list[Checkpoint] = []


class Receipt(BaseModel):
    """Everything in the report is stored, or was stale."""

    dropped: list[Lease] = []
    """Leases named in the report that are void, besides those that it ended."""
