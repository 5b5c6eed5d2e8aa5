"""Storing a batch's lines, a chunk at a time, behind a cursor that any process can go on from."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import orjson
from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError

from coordinator.store.batches.files import stream_chunks
from coordinator.store.db.database import Database, Transaction
from coordinator.store.db.ids import line_job_id
from coordinator.store.queue.completion import JOBS_TO_END, end_jobs, finish_batch_if_done
from coordinator.store.queue.intake import NewJob, accept, add_jobs, prefix_position
from coordinator.store.queue.queues import OPEN_QUEUES, QueueKey, join_capabilities
from coordinator.store.queue.responses import Responses
from coordinator.store.queue.results import JobResult
from coordinator.store.schema import DbRow, batches, files, jobs, queues
from inferq.protocol.errors import InvalidRequest
from inferq.protocol.records import LineError

MAX_LINE_ERRORS = 100
MAX_MODELS = 256

_LINES_PER_GIL_RELEASE = 32
_MAX_QUEUED_BYTES = 32 * 2**20
"""Of a chunk's bodies. A short line that continues a stored response is queued with all of it."""

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Cursor:
    """How far a batch's input file has been read."""

    batch_id: str
    endpoint: str
    priority: int
    owner: str
    file_id: str
    file_bytes: int
    bytes_read: int
    lines_read: int


class InputLine(NamedTuple):
    """A line whose envelope is valid. `offset` is in bytes, and `custom_id` is in JSON."""

    number: int
    offset: int
    custom_id: bytes
    url: str
    body: dict[str, Any]
    fault: str | None = None
    """Why a table's row could not be made into a request, which its body is too empty to show."""


@dataclass
class InputChunk:
    """What was found in a stretch of the file, and where that stretch ends."""

    bytes_read: int
    lines_read: int
    lines: list[InputLine] = field(default_factory=list)
    errors: list[LineError] = field(default_factory=list)

    def before(self, line: InputLine) -> "InputChunk":
        lines = [each for each in self.lines if each.number < line.number]
        errors = [each for each in self.errors if (each.line or 0) < line.number]
        return InputChunk(line.offset, line.number - 1, lines, errors)


class _Checked(NamedTuple):
    number: int
    job: NewJob
    refusal: JobResult | None = None


class Ingest:
    def __init__(self, database: Database) -> None:
        self._database = database

    def pending(self) -> list[Cursor]:
        query = (
            select(
                batches.c.id,
                batches.c.endpoint,
                batches.c.priority,
                batches.c.owner,
                files.c.id,
                files.c.bytes,
                batches.c.ingested_bytes,
                batches.c.ingested_lines,
            )
            .join(files, files.c.id == batches.c.input_file_id)
            .where(batches.c.chore == "ingest")
        )
        with self._database.read() as connection:
            return [Cursor(*row) for row in connection.execute(query)]

    def unread(self, cursor: Cursor) -> Iterator[bytes]:
        return stream_chunks(self._database, cursor.file_id, cursor.bytes_read, cursor.file_bytes)

    def add(self, cursor: Cursor, chunk: InputChunk) -> None:
        """Store the chunk that starts at `cursor`, unless another process already has.

        No line can be claimed until the last chunk is in and no envelope was broken.
        """
        # Slow, so outside the lock.
        earlier = Responses(self._database, cursor.owner)
        checked: list[_Checked] = []
        size = 0
        for line in releasing_gil(chunk.lines):
            if size > _MAX_QUEUED_BYTES:
                chunk = chunk.before(line)
                break
            checked.append(_check(cursor, line, earlier))
            size += len(checked[-1].job.body)
        try:
            self._store(cursor, chunk, checked, check_earlier_ids=False)
        except IntegrityError:  # the unique index has met a custom_id of an earlier chunk
            self._store(cursor, chunk, checked, check_earlier_ids=True)

    def _store(
        self,
        cursor: Cursor,
        chunk: InputChunk,
        checked: Sequence[_Checked],
        *,
        check_earlier_ids: bool,
    ) -> None:
        this_batch = batches.c.id == cursor.batch_id
        with self._database.write() as tx:
            batch = tx.connection.execute(select(batches).where(this_batch).with_for_update()).one()
            if batch.chore != "ingest" or batch.ingested_bytes != cursor.bytes_read:
                return
            taken = _taken_ids(tx, batch.id, checked) if check_earlier_ids else set()
            admitted, clashes = _admit(tx, batch.id, checked, taken)
            _add_lines(tx, admitted)

            total = batch.total + len(admitted)
            found = sorted(chunk.errors + clashes, key=lambda error: error.line or 0)
            errors = orjson.loads(batch.errors or b"[]") + [error.model_dump() for error in found]
            at_end = chunk.bytes_read >= cursor.file_bytes
            if at_end and not total and not errors:
                empty = LineError(code="empty_file", message="The input file has no requests.")
                errors = [empty.model_dump()]
            tx.connection.execute(
                update(batches)
                .where(this_batch)
                .values(
                    ingested_bytes=chunk.bytes_read,
                    ingested_lines=chunk.lines_read,
                    total=total,
                    errors=orjson.dumps(errors[:MAX_LINE_ERRORS]) if errors else None,
                )
            )
            if errors and (at_end or len(errors) >= MAX_LINE_ERRORS):
                _reject(tx, batch)
            elif at_end:
                _start(tx, batch)


def releasing_gil(lines: Iterable[_Item]) -> Iterator[_Item]:
    """Lets other threads run. An HTTP request takes the GIL many times, at 5 ms a wait."""
    for count, line in enumerate(lines, start=1):
        yield line
        if count % _LINES_PER_GIL_RELEASE == 0:
            time.sleep(1e-6)


def _check(cursor: Cursor, line: InputLine, earlier: Responses) -> _Checked:
    batch_id, url = cursor.batch_id, line.url
    job_id = line_job_id(batch_id, line.number)
    try:
        request, body, needs, seed = accept(url, line.body, earlier=earlier)
    except InvalidRequest as error:
        job = NewJob(job_id, batch_id=batch_id, custom_id=line.custom_id, input_offset=line.offset)
        reason = InvalidRequest(line.fault) if line.fault else error
        return _Checked(line.number, job, JobResult.refused(reason))
    joined = join_capabilities(needs)
    key = QueueKey(batch_id, url, request.model, joined, False, cursor.priority, cursor.owner)
    position = prefix_position(request.shared_prefix())
    job = NewJob(job_id, key, body, seed, position, batch_id, line.custom_id, line.offset)
    return _Checked(line.number, job)


def _models(tx: Transaction, batch_id: str) -> set[str]:
    return set(tx.connection.scalars(select(queues.c.model).where(queues.c.batch_id == batch_id)))


def _taken_ids(tx: Transaction, batch_id: str, lines: Sequence[_Checked]) -> set[bytes | None]:
    custom_ids = [line.job.custom_id for line in lines]
    earlier = select(jobs.c.custom_id).where(
        jobs.c.batch_id == batch_id, jobs.c.custom_id.in_(custom_ids)
    )
    return set(tx.connection.scalars(earlier))


def _admit(
    tx: Transaction, batch_id: str, lines: Sequence[_Checked], taken: set[bytes | None]
) -> tuple[list[_Checked], list[LineError]]:
    """Split off the lines that clash with earlier ones."""
    models = _models(tx, batch_id)
    admitted, errors = [], []
    for line in lines:
        job = line.job
        if job.custom_id is not None and job.custom_id in taken:
            code, param = "duplicate_custom_id", "custom_id"
            message = f"The custom_id {job.custom_id.decode()} is used by an earlier line."
        elif job.queue and job.queue.model not in models and len(models) >= MAX_MODELS:
            code, param = "too_many_models", "body.model"
            message = f"A batch may name {MAX_MODELS} models at most."
        else:
            taken.add(job.custom_id)
            if job.queue:
                models.add(job.queue.model)
            admitted.append(line)
            continue
        errors.append(LineError(code=code, message=message, param=param, line=line.number))
    return admitted, errors


def _add_lines(tx: Transaction, lines: Sequence[_Checked]) -> None:
    add_jobs(tx, [line.job for line in lines])
    refusals = {line.job.id: line.refusal for line in lines if line.refusal}
    if refusals:
        rows = tx.connection.execute(JOBS_TO_END.where(jobs.c.id.in_(refusals)).order_by(jobs.c.id))
        end_jobs(tx, [(row, refusals[row.id]) for row in rows])


def _reject(tx: Transaction, batch: DbRow) -> None:
    status = "cancelled" if batch.status == "cancelling" else "failed"
    values = {"status": status, f"{status}_at": int(tx.now), "chore": "discard"}
    tx.connection.execute(update(batches).where(batches.c.id == batch.id).values(values))
    tx.events.ended_batches.add(batch.id)
    tx.events.chores = True


def _start(tx: Transaction, batch: DbRow) -> None:
    status, chore = (
        ("cancelling", "close") if batch.status == "cancelling" else ("in_progress", None)
    )
    models = _models(tx, batch.id)
    model = models.pop() if len(models) == 1 else None
    started = (
        update(batches)
        .where(batches.c.id == batch.id)
        .values(status=status, chore=chore, in_progress_at=int(tx.now), model=model)
    )
    finish_batch_if_done(tx, tx.connection.execute(started.returning(batches)).one())
    for queue in tx.connection.execute(OPEN_QUEUES.where(queues.c.batch_id == batch.id)):
        tx.events.new_jobs[queue.model] += queue.waiting
    tx.events.chores = True
