"""Counting what a transaction does, inside that transaction: so once, and only if it commits.

A tally is one new row. Adding to shared counters here would make all reports wait for one another
on PostgreSQL, so `statistics.py` does that later, for many tallies at once.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import orjson
from sqlalchemy import bindparam, insert, select

from coordinator.store.database import Transaction
from coordinator.store.history_tables import tallies
from coordinator.store.results import Ending
from coordinator.store.tables import Record, queues

Measure = Literal["ended", "tokens", "taken_back", "waiting_seconds", "running_seconds"]

OTHER_MODELS = "(other)"
# A time is counted under the first of these that it does not exceed, and added under `SUM`.
BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 4 * 3600, 24 * 3600)
BUCKETS = (*(str(float(bound)) for bound in BOUNDS), "+Inf")
SUM = "sum"

_MODELS = select(queues.c.id, queues.c.model).where(
    queues.c.id.in_(bindparam("ids", expanding=True))
)
_ADD = insert(tallies).inline()

_Amounts = defaultdict[tuple[Measure, int | None, str], float]


def count_endings(tx: Transaction, endings: Sequence[tuple[Record, Ending]]) -> None:
    amounts: _Amounts = defaultdict(float)
    for job, ending in endings:
        queue_id = job.queue_id
        amounts["ended", queue_id, ending.status] += 1
        if ending.status == "finished":
            amounts["tokens", queue_id, "prompt"] += ending.input_tokens
            amounts["tokens", queue_id, "cached"] += ending.cached_tokens
            amounts["tokens", queue_id, "generated"] += ending.output_tokens
    _time_attempts(amounts, [job for job, _ in endings], tx.now)
    _save(tx, amounts)


def count_taken_back(
    tx: Transaction, held: Sequence[Record], requeued: Sequence[Record], outcome: str
) -> None:
    """Those that were `held` and are not `requeued` are timed as they end."""
    amounts: _Amounts = defaultdict(float)
    for job in held:
        amounts["taken_back", job.queue_id, outcome] += 1
    _time_attempts(amounts, requeued, tx.now)
    _save(tx, amounts)


def _time_attempts(amounts: _Amounts, ending: Sequence[Record], now: float) -> None:
    # Jobs that came in together and were claimed together have the same times.
    alike = Counter((job.queue_id, job.queued_at, job.started_at) for job in ending)
    for (queue_id, queued_at, started_at), count in alike.items():
        if started_at is None:
            continue
        spans: dict[Measure, float] = {
            "waiting_seconds": started_at - queued_at,
            "running_seconds": now - started_at,
        }
        for measure, seconds in spans.items():
            amounts[measure, queue_id, BUCKETS[bisect_left(BOUNDS, seconds)]] += count
            amounts[measure, queue_id, SUM] += count * max(0.0, seconds)


def _save(tx: Transaction, amounts: _Amounts) -> None:
    queue_ids = list({queue_id for _, queue_id, _ in amounts if queue_id is not None})
    models = {row.id: row.model for row in tx.connection.execute(_MODELS, {"ids": queue_ids})}
    entries = [
        (measure, models.get(queue_id, OTHER_MODELS), label, amount)
        for (measure, queue_id, label), amount in amounts.items()
    ]
    tx.connection.execute(_ADD, {"at": tx.now, "data": orjson.dumps(entries)})
