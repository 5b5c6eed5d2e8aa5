"""Queues: the small table that decides what runs next, so that no claim filters or counts jobs."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Select, bindparam, or_, select, update

from coordinator.store.database import Transaction
from coordinator.store.tables import JOB_IS_WAITING, QUEUE_HAS_JOBS, batches, jobs, queues

# Queues with jobs that may run: a batch's are shut while it is being validated or closed.
OPEN_QUEUES = (
    select(queues)
    .outerjoin(batches, batches.c.id == queues.c.batch_id)
    .where(QUEUE_HAS_JOBS, or_(queues.c.batch_id.is_(None), batches.c.status == "in_progress"))
)

_ADJUST = (
    update(queues)
    .where(queues.c.id == bindparam("queue"))
    .values(waiting=queues.c.waiting + bindparam("change"))
)


class QueueKey(NamedTuple):
    batch_id: str | None
    url: str
    model: str
    needs: str
    urgent: bool
    priority: int
    owner: str = ""


def join_capabilities(capabilities: Iterable[str]) -> str:
    return ",".join(sorted(capabilities))


def split_capabilities(joined: str) -> set[str]:
    return set(joined.split(",")) - {""}


def add_to_queue(tx: Transaction, key: QueueKey, count: int) -> int:
    """Count new jobs into their queue and return its id."""
    # The id is a hash of the key, so coordinators agree on it without a lookup.
    digest = hashlib.blake2b(orjson.dumps(tuple(key)), digest_size=8).digest()
    queue_id = int.from_bytes(digest, signed=True)
    tx.insert_if_absent(queues, {"id": queue_id, **key._asdict()})
    adjust_waiting(tx, {queue_id: count})
    return queue_id


def adjust_waiting(tx: Transaction, changes: Mapping[int, int]) -> None:
    if changes:
        rows = [{"queue": queue, "change": change} for queue, change in sorted(changes.items())]
        tx.connection.execute(_ADJUST, rows)


def head_of(queue_id: int, columns: Select[Any], limit: int) -> Select[Any]:
    """Lock a queue's next jobs: one equality, in the order of the index."""
    return (
        columns.where(jobs.c.queue_id == queue_id, JOB_IS_WAITING)
        .order_by(jobs.c.position, jobs.c.id)
        .limit(limit)
        .with_for_update(skip_locked=True, of=jobs)
    )
