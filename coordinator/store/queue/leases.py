"""Leasing jobs to workers, many at once, with the checkpoints that earlier attempts left."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import orjson
from sqlalchemy import bindparam, func, select, update

from coordinator.store.db.bulk import among, within_budget
from coordinator.store.db.database import Transaction
from coordinator.store.queue.crashes import CRASHES_TO_ISOLATE, clear_suspect
from coordinator.store.queue.fair_share import FairShare
from coordinator.store.queue.queues import AnyQueue, head_of, meets_needs
from coordinator.store.schema import DbRow, checkpoints, jobs, queues, requests, workers
from inferq.protocol.endpoints import COMPLETIONS, endpoint_at
from inferq.protocol.work import Assignment, Checkpoint, Lease

# A claim stops at the job that takes its bodies past this size.
MAX_CLAIM_BYTES = 16 * 2**20

# The holder of every `/eth` worker's lease. No registered worker can have this id.
ETH_WORKER = "(simple)"

_JOB = select(jobs.c.id, jobs.c.size, jobs.c.attempts, jobs.c.created_at, jobs.c.checkpoint_tokens)
_ADVANCE = (
    update(jobs)
    .where(jobs.c.id == bindparam("job"))
    .values(checkpoint_tokens=bindparam("tokens"), crashes=bindparam("counted"))
)


@dataclass(frozen=True)
class Claimant:
    worker_id: str
    models: Collection[str]
    capabilities: Collection[str] = ()
    only_url: str | None = None
    reserved: int = 0
    """How many of the sequences that it wants must be urgent."""
    is_empty: bool = True
    empties_for: int | None = None

    @classmethod
    def eth(cls, model: str) -> Self:
        return cls(ETH_WORKER, [model], only_url=COMPLETIONS.url)

    def fits(self, queue: AnyQueue) -> bool:
        return (
            queue.model in self.models
            and self.only_url in (None, queue.url)
            and meets_needs(self.capabilities, queue.needs)
        )


def claim(
    tx: Transaction, claimant: Claimant, want: int, *, lease_ends_at: float | None = None
) -> list[Assignment]:
    """Lease jobs until they have `want` sequences. Each body is read and parsed once.

    A queue that is served may fill the whole claim, which keeps lines with a common prefix
    together. When a job that must run alone is next, a busy worker gets no more until it is empty.
    """
    fair_share = FairShare(tx, claimant.fits, want, claimant.empties_for)
    claimed: list[Assignment] = []
    budget = MAX_CLAIM_BYTES
    empties_for = None
    for queue in fair_share:
        capacity = want if queue.urgent else want - claimant.reserved
        if capacity <= 0:  # Urgent queues come first, so no later one has any either.
            empties_for = None if claimed else claimant.empties_for
            break
        if queue.alone and (claimed or not claimant.is_empty):
            if queue.id == claimant.empties_for or _needs_a_worker(tx, queue):
                empties_for = queue.id
                break
            continue
        head = head_of(queue.id, _JOB, 1 if queue.alone else capacity)
        rows = within_budget(tx.connection.execute(head).all(), budget)
        if not rows:
            continue  # other claims are taking the last of them
        taken = 0
        for row, job in zip(rows, _assignments(tx, rows, queue), strict=True):
            claimed.append(job)
            sequences = endpoint_at(queue.url).count_sequences(job.body)
            taken, budget = taken + 1, budget - row.size
            want, capacity = want - sequences, capacity - sequences
            if capacity <= 0:
                break
        fair_share.take(queue, taken)
        if queue.alone or want <= 0 or budget <= 0:
            break
    if empties_for != claimant.empties_for:
        this_worker = workers.c.id == claimant.worker_id
        tx.connection.execute(update(workers).where(this_worker).values(empties_for=empties_for))
    if claimed:
        tx.connection.execute(
            update(jobs)
            .where(among(tx.connection, jobs.c.id, [job.lease.job for job in claimed]))
            .values(
                status="running",
                attempts=jobs.c.attempts + 1,
                worker_id=claimant.worker_id,
                lease_ends_at=lease_ends_at,
                started_at=tx.now,
            )
        )
        fair_share.save()
    return claimed


def _needs_a_worker(tx: Transaction, queue: DbRow) -> bool:
    """No more workers drain than there are jobs to run alone. The others keep going."""
    emptying = select(func.count()).where(
        workers.c.status == "ready", workers.c.empties_for == queue.id
    )
    return bool(tx.connection.execute(emptying).scalar_one() < queue.waiting)


def assignments(tx: Transaction, job_ids: Sequence[str]) -> list[Assignment]:
    """What a worker needs to run these jobs, which are already leased."""
    if not job_ids:
        return []
    leased = (
        _JOB.add_columns(queues.c.url, queues.c.urgent, queues.c.batch_id)
        .join_from(jobs, queues, queues.c.id == jobs.c.queue_id)
        .where(among(tx.connection, jobs.c.id, job_ids))
    )
    return list(_assignments(tx, sorted(tx.connection.execute(leased))))


def _assignments(
    tx: Transaction, rows: Sequence[DbRow], claimed_from: "DbRow | None" = None
) -> Iterator[Assignment]:
    """Parses a body only when its assignment is asked for.

    Rows that are being claimed get their next attempt. Others carry their own queue's columns.
    """
    of_rows = among(tx.connection, requests.c.job_id, [row.id for row in rows])
    stored = {row.job_id: row for row in tx.connection.execute(select(requests).where(of_rows))}
    saved = _load_checkpoints(tx, [row.id for row in rows if row.checkpoint_tokens is not None])
    for row in rows:
        queue, request = claimed_from or row, stored[row.id]
        yield Assignment(
            lease=Lease(row.id, row.attempts + 1 if claimed_from else row.attempts),
            url=queue.url,
            body=orjson.loads(request.body),
            seed=request.seed,
            created_at=row.created_at,
            urgent=queue.urgent,
            checkpoint=saved.get(row.id),
            batch=queue.batch_id,
        )


def save_checkpoints(tx: Transaction, new: Sequence[tuple[DbRow, Checkpoint]]) -> None:
    """The caller has locked the jobs' rows (of `JOBS_TO_END`) and checked the leases.

    `end_jobs` deletes a job's checkpoint.
    """
    if not new:
        return
    rows, advanced, cleared = [], [], []
    for job, checkpoint in new:
        data = orjson.dumps([checkpoint.fingerprint, checkpoint.tokens])
        rows.append({"job_id": job.id, "attempt": job.attempts, "data": data})
        tokens = sum(map(len, checkpoint.tokens))
        if job.checkpoint_tokens is None or tokens > job.checkpoint_tokens:
            # Getting further than ever before clears a job of its crashes.
            counted = 0 if tokens else job.crashes
            advanced.append({"job": job.id, "tokens": tokens, "counted": counted})
            if counted < CRASHES_TO_ISOLATE <= job.crashes:
                cleared.append(job)
    tx.upsert(checkpoints, rows)
    if advanced:
        tx.connection.execute(_ADVANCE, advanced)
    for job in cleared:
        clear_suspect(tx, job)


def _load_checkpoints(tx: Transaction, job_ids: Collection[str]) -> dict[str, Checkpoint]:
    if not job_ids:
        return {}
    found = {}
    for row in tx.connection.execute(select(checkpoints).where(checkpoints.c.job_id.in_(job_ids))):
        fingerprint, tokens = json.loads(row.data)
        lease = Lease(row.job_id, row.attempt)
        found[row.job_id] = Checkpoint(lease=lease, fingerprint=fingerprint, tokens=tokens)
    return found
