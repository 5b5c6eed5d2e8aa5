"""Finds what other processes have changed, in a few statements for all the requests that wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Column, Connection, Select, func, select

from coordinator.store.db.database import Database
from coordinator.store.db.events import Events
from coordinator.store.db.ids import is_id
from coordinator.store.queue.queues import IS_OPEN, meets_needs
from coordinator.store.queue.streams import StreamState
from coordinator.store.schema import DbRow, batches, jobs, queues, workers
from inferq.protocol.records import ENDED_BATCH_STATUSES

_IDS_PER_STATEMENT = 10_000

_JOBS = select(jobs.c.id, jobs.c.status, jobs.c.attempts)
_ENDED_BATCHES = select(batches.c.id).where(batches.c.status.in_(ENDED_BATCH_STATUSES))
_LEASES = select(func.count()).where(jobs.c.worker_id == workers.c.id).scalar_subquery()
_WORKERS = select(workers.c.id, workers.c.must_break, _LEASES.label("leases"))
_WAITING = (
    select(queues.c.model, queues.c.needs, func.sum(queues.c.waiting))
    .where(IS_OPEN)
    .group_by(queues.c.model, queues.c.needs)
)


@dataclass
class Watchlist:
    """The state that waiting requests last saw. Each difference from the database is an event."""

    jobs: dict[str, int | None] = field(default_factory=dict)
    """Jobs that have not ended, each with the attempt that is being streamed, if one is."""
    workers: dict[str, int] = field(default_factory=dict)
    """Workers that need not break, each with the number of leases that it holds."""
    idle: list[tuple[str, frozenset[str]]] = field(default_factory=list)
    """The models and capabilities for which no job is waiting."""
    batches: list[str] = field(default_factory=list)
    """Batches that have not ended."""


def find_changes(database: Database, watched: Watchlist) -> Events:
    """Compares states and keeps no cursor, so nothing is missed across an outage."""
    events = Events()
    with database.read() as connection:
        for job in _rows(connection, _JOBS, jobs.c.id, watched.jobs):
            attempt = watched.jobs[job.id]
            if job.status not in ("submitted", "running"):
                events.ended_jobs.add(job.id)
            elif attempt and StreamState(job.status, job.attempts, 0).has_voided(attempt):
                events.returned_jobs.add(job.id)
        for batch in _rows(connection, _ENDED_BATCHES, batches.c.id, watched.batches):
            events.ended_batches.add(batch.id)
        for worker in _rows(connection, _WORKERS, workers.c.id, watched.workers):
            if worker.must_break or worker.leases != watched.workers[worker.id]:
                events.workers.add(worker.id)
        idle = defaultdict(list)
        for model, capabilities in watched.idle:
            idle[model].append(capabilities)
        for model, needs, waiting in connection.execute(_WAITING) if idle else ():
            if any(meets_needs(capabilities, needs) for capabilities in idle[model]):
                events.new_jobs[model] += int(waiting)
    return events


def _rows(
    connection: Connection, query: Select[Any], key: Column[str], wanted: Iterable[str]
) -> Iterator[DbRow]:
    ids = list(filter(is_id, wanted))
    for start in range(0, len(ids), _IDS_PER_STATEMENT):
        yield from connection.execute(query.where(key.in_(ids[start : start + _IDS_PER_STATEMENT])))
