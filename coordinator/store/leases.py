"""The moves between `submitted` and `running`, each for many jobs at once."""

from collections import Counter
from collections.abc import Collection, Sequence

import orjson
from sqlalchemy import ColumnElement, select, update

from coordinator.protocol.work import Assignment, Lease
from coordinator.store.database import Transaction
from coordinator.store.encoding import within_budget
from coordinator.store.queues import OPEN_QUEUES, adjust_waiting, head_of, split_capabilities
from coordinator.store.tables import jobs, queues, requests

# A claim stops at the job that takes its bodies past this size.
MAX_CLAIM_BYTES = 16 * 2**20

# The holder of every simple worker's lease. No real worker can have this id.
SIMPLE_WORKER = "(simple)"


def claim(
    tx: Transaction,
    worker_id: str,
    serves: ColumnElement[bool],
    capabilities: Collection[str],
    want: int,
    *,
    lease_ends_at: float | None = None,
) -> list[str]:
    """Lease up to `want` jobs from the queues that `serves` picks, and return their ids in order.

    Waiting callers go first, then priority, then the queue that was served longest ago. A queue's
    turn lasts for a whole claim, which keeps lines with a common prefix together.
    """
    candidates = tx.connection.execute(OPEN_QUEUES.where(serves)).all()
    turn = max((queue.turn for queue in candidates), default=0)
    claimed: list[str] = []
    served = []
    budget = MAX_CLAIM_BYTES
    for queue in sorted(
        candidates, key=lambda q: (not q.urgent, -q.priority, q.turn, q.batch_id or "")
    ):
        if len(claimed) >= want or budget <= 0:
            break
        if not split_capabilities(queue.needs).issubset(capabilities):
            continue
        head = head_of(queue.id, select(jobs.c.id, jobs.c.size), want - len(claimed))
        rows = within_budget(tx.connection.execute(head).all(), budget)
        budget -= sum(row.size for row in rows)
        claimed += [row.id for row in rows]
        turn += 1
        served.append((queue.id, len(rows), turn))
    if not claimed:
        return []

    tx.connection.execute(
        update(jobs)
        .where(jobs.c.id.in_(claimed))
        .values(
            status="running",
            attempts=jobs.c.attempts + 1,
            worker_id=worker_id,
            lease_ends_at=lease_ends_at,
        )
    )
    for queue_id, count, turn in sorted(served):
        tx.connection.execute(
            update(queues)
            .where(queues.c.id == queue_id)
            .values(waiting=queues.c.waiting - count, turn=turn)
        )
    return claimed


def assignments(tx: Transaction, job_ids: Sequence[str]) -> list[Assignment]:
    """What a worker needs to run these leased jobs, in the order given."""
    if not job_ids:
        return []
    rows = tx.connection.execute(
        select(
            jobs.c.id,
            jobs.c.attempts,
            jobs.c.created_at,
            queues.c.url,
            queues.c.urgent,
            requests.c.seed,
            requests.c.body,
        )
        .join(queues, queues.c.id == jobs.c.queue_id)
        .join(requests, requests.c.job_id == jobs.c.id)
        .where(jobs.c.id.in_(job_ids))
    )
    by_id = {
        job_id: Assignment(
            lease=Lease(job_id, attempt),
            url=url,
            body=orjson.loads(body),
            seed=seed,
            created_at=created_at,
            urgent=urgent,
        )
        for job_id, attempt, created_at, url, urgent, seed, body in rows
    }
    return [by_id[job_id] for job_id in job_ids]


def release(tx: Transaction, worker_id: str, *only: ColumnElement[bool], crashed: bool) -> None:
    """Put a worker's jobs back in their old places in their queues."""
    rows = tx.connection.execute(
        update(jobs)
        .where(jobs.c.worker_id == worker_id, *only)
        .values(
            status="submitted",
            worker_id=None,
            lease_ends_at=None,
            crashes=jobs.c.crashes + int(crashed),
        )
        .returning(jobs.c.id, jobs.c.queue_id)
    ).all()
    returned = Counter(row.queue_id for row in rows)
    if returned:
        adjust_waiting(tx, returned)
        for queue in tx.connection.execute(OPEN_QUEUES.where(queues.c.id.in_(returned))):
            tx.news.new_jobs[queue.model] += returned[queue.id]
            if queue.urgent:
                tx.news.returned_jobs.update(row.id for row in rows if row.queue_id == queue.id)
