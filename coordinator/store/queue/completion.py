"""The one way in which jobs end, and batches with them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import orjson
from sqlalchemy import and_, delete, insert, or_, select, update

from coordinator.store.db.bulk import among, insert_rows
from coordinator.store.db.database import Transaction
from coordinator.store.db.ids import new_id
from coordinator.store.queue.queues import adjust_waiting
from coordinator.store.queue.results import JobResult
from coordinator.store.queue.streams import page_rows
from coordinator.store.queue.vectors import jobs_wanting_numbers
from coordinator.store.schema import (
    DbRow,
    batches,
    checkpoints,
    files,
    jobs,
    queues,
    results,
    stream_pages,
)
from coordinator.store.stats.counters import count_results
from coordinator.store.stats.failure_groups import group_failures
from coordinator.store.stats.label_counts import count_labels
from inferq.protocol.endpoints import EMBEDDINGS

_URL = select(queues.c.url).where(queues.c.id == jobs.c.queue_id).correlate_except(queues)

# What `end_jobs` must know of a job.
JOBS_TO_END = select(
    jobs.c.id,
    jobs.c.status,
    jobs.c.attempts,
    jobs.c.queue_id,
    jobs.c.worker_id,
    jobs.c.batch_id,
    jobs.c.custom_id,
    jobs.c.crashes,
    jobs.c.checkpoint_tokens,
    jobs.c.queued_at,
    jobs.c.started_at,
    _URL.scalar_subquery().label("url"),
)

# Whether an ended line's own content is at fault: ingest or a worker refused it with 400. One that
# got its 400 while it waited, because no worker could honour it, may run once there is such a one.
WAS_REFUSED = and_(
    results.c.status_code.is_not_distinct_from(400),
    or_(jobs.c.queue_id.is_(None), jobs.c.last_worker_id.is_not(None)),
)

_RESULT_COLUMNS = (
    *("job_id", "batch_id", "status_code", "size", "body"),
    *("number", "cause", "confidence"),
)

# A batch stays `finalizing` only while its unfinished lines are being expired.
_FINAL_STATUS = {"in_progress": "completed", "cancelling": "cancelled", "finalizing": "expired"}


def end_jobs(tx: Transaction, ended: Sequence[tuple[DbRow, JobResult]]) -> None:
    """End jobs that have not ended yet, and whose rows (of `JOBS_TO_END`) the caller has locked."""
    if not ended:
        return
    embedded = [job.id for job, result in ended if result.reply and job.url == EMBEDDINGS.url]
    as_numbers = jobs_wanting_numbers(tx.connection, embedded)
    ended = [(job, result.for_endpoint(job.url, job.id in as_numbers)) for job, result in ended]
    by_status = defaultdict(list)
    by_batch = defaultdict(list)
    dequeued: Counter[int] = Counter()
    for job, result in ended:
        by_status[result.status].append(job.id)
        by_batch[job.batch_id].append((job, result))
        if job.worker_id is not None:
            tx.events.workers.add(job.worker_id)
        elif job.queue_id is not None:
            dequeued[job.queue_id] -= 1

    for status, job_ids in by_status.items():
        tx.connection.execute(
            update(jobs)
            .where(among(tx.connection, jobs.c.id, job_ids))
            .values(
                status=status,
                worker_id=None,
                last_worker_id=jobs.c.worker_id,
                lease_ends_at=None,
                ended_at=int(tx.now),
            )
        )
    if checkpointed := [job.id for job, _ in ended if job.checkpoint_tokens is not None]:
        tx.connection.execute(delete(checkpoints).where(checkpoints.c.job_id.in_(checkpointed)))
    count_results(tx, ended)
    adjust_waiting(tx, dequeued)

    rows = []
    pages: list[dict[str, Any]] = []
    for job, result in by_batch.pop(None, []):
        tx.events.ended_jobs.add(job.id)
        rows.append(_result_row(job, result))
        pages += page_rows(job.id, result.chunks)
    if pages:
        tx.connection.execute(insert(stream_pages), pages)
    for batch_id, lines in sorted(by_batch.items()):
        batch = _count_lines(tx, batch_id, lines)
        # Numbers are given under the batch row's lock, so they commit in order and without gaps.
        first = batch.completed + batch.failed - len(lines) + 1
        causes = group_failures(tx, batch_id, lines)
        confidences = count_labels(tx, batch_id, lines)
        for number, (job, result) in enumerate(lines, start=first):
            found = causes.get(job.id), confidences.get(job.id)
            rows.append(_result_row(job, result, number, *found))
        finish_batch_if_done(tx, batch)
    insert_rows(tx.connection, results, _RESULT_COLUMNS, rows)


def finish_batch_if_done(tx: Transaction, batch: DbRow) -> None:
    """Give a batch its final status and its files once every line has ended."""
    if batch.in_progress_at is None or batch.completed + batch.failed < batch.total:
        return
    status = _FINAL_STATUS[batch.status]
    values: dict[str, Any] = {"status": status, f"{status}_at": int(tx.now), "chore": None}
    if status == "completed":
        values["finalizing_at"] = int(tx.now)
    if batch.completed:
        values["output_file_id"] = _result_file(tx, batch, failures=False)
    if batch.failed:
        values["error_file_id"] = _result_file(tx, batch, failures=True)
    tx.connection.execute(update(batches).where(batches.c.id == batch.id).values(values))
    tx.events.ended_batches.add(batch.id)


def _result_file(tx: Transaction, batch: DbRow, *, failures: bool) -> str:
    """Make an ended batch's output or error file, and return its id."""
    file_id = new_id("file-")
    tx.connection.execute(
        insert(files).values(
            id=file_id,
            state="ready",
            owner=batch.owner,
            filename=orjson.dumps(f"{batch.id}_{'error' if failures else 'output'}.jsonl"),
            purpose="batch_output",
            bytes=batch.error_bytes if failures else batch.output_bytes,
            created_at=int(tx.now),
            expires_at=batch.output_expires_after and int(tx.now) + batch.output_expires_after,
            batch_id=batch.id,
            shows_failures=failures,
        )
    )
    return file_id


def _count_lines(tx: Transaction, batch_id: str, lines: Sequence[tuple[DbRow, JobResult]]) -> DbRow:
    sums: Counter[str] = Counter()
    for job, result in lines:
        finished = result.status == "finished"
        sums["completed" if finished else "failed"] += 1
        sums["output_bytes" if finished else "error_bytes"] += result.line_size(
            job.id, job.custom_id
        )
        if result.status_code == 400 and (job.queue_id is None or job.worker_id is not None):
            sums["refused"] += 1  # as `WAS_REFUSED` finds them later
        sums["input_tokens"] += result.usage.input_tokens
        sums["cached_tokens"] += result.usage.cached_tokens
        sums["output_tokens"] += result.usage.output_tokens
        sums["reasoning_tokens"] += result.usage.reasoning_tokens
    return tx.connection.execute(
        update(batches)
        .where(batches.c.id == batch_id)
        .values({name: batches.c[name] + amount for name, amount in sums.items()})
        .returning(batches)
    ).one()


def _result_row(
    job: DbRow,
    result: JobResult,
    number: int | None = None,
    cause: int | None = None,
    confidence: float | None = None,
) -> tuple[Any, ...]:
    body = result.body
    return job.id, job.batch_id, result.status_code, len(body), body, number, cause, confidence
