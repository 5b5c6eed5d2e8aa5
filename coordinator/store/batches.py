"""Batches. Creating or cancelling one only writes its row; chores do the rest in chunks."""

import re
from collections.abc import Iterator

import orjson
from sqlalchemy import insert, select, update

from coordinator.protocol.errors import Conflict, InvalidRequest, NotFound
from coordinator.protocol.records import (
    Batch,
    BatchUsage,
    InputTokensDetails,
    LineErrors,
    Page,
    RequestCounts,
)
from coordinator.protocol.requests import check_url
from coordinator.store.database import Database
from coordinator.store.encoding import encode
from coordinator.store.files import READY_FILES
from coordinator.store.ids import fetch, fetch_page, new_id
from coordinator.store.intake import check_priority
from coordinator.store.results import stream_results
from coordinator.store.tables import Record, batches, files

_WINDOW = re.compile(r"([1-9][0-9]{0,5})([smhd])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Batches:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        input_file_id: str,
        endpoint: str,
        completion_window: str = "24h",
        *,
        metadata: dict[str, str] | None = None,
        priority: int = 0,
    ) -> Batch:
        check_url(endpoint, "endpoint")
        seconds = _window_seconds(completion_window)
        check_priority(priority)
        with self._database.write() as tx:
            try:
                locked = READY_FILES.with_for_update(read=True)
                file = fetch(tx.connection, locked, files.c.id, input_file_id)
            except NotFound as error:
                raise NotFound(error.message, param="input_file_id", code=error.code) from None
            if file.purpose != "batch":
                raise InvalidRequest(
                    f"The input file's purpose must be 'batch', not '{file.purpose}'.",
                    param="input_file_id",
                )
            created = insert(batches).values(
                id=new_id("batch_"),
                status="validating",
                chore="ingest",
                endpoint=endpoint,
                input_file_id=input_file_id,
                completion_window=completion_window,
                priority=priority,
                metadata=None if metadata is None else encode(metadata, "metadata"),
                created_at=int(tx.now),
                expires_at=int(tx.now) + seconds,
            )
            tx.news.chores = True
            return _record(tx.connection.execute(created.returning(batches)).one())

    def get(self, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return _record(fetch(connection, select(batches), batches.c.id, batch_id))

    def list(self, *, after: str | None = None, limit: int = 20) -> Page[Batch]:
        with self._database.read() as connection:
            query = select(batches)
            return fetch_page(connection, query, batches.c.id, _record, after=after, limit=limit)

    def cancel(self, batch_id: str) -> Batch:
        """Stop handing out the batch's lines.

        One that is still validating is read to its end first, so that every line is accounted for.
        """
        with self._database.write() as tx:
            batch = fetch(tx.connection, select(batches).with_for_update(), batches.c.id, batch_id)
            if batch.status in ("cancelling", "cancelled"):
                return _record(batch)
            if batch.status not in ("validating", "in_progress"):
                raise Conflict(f"A batch that is {batch.status} cannot be cancelled.")
            cancelling = (
                update(batches)
                .where(batches.c.id == batch_id)
                .values(
                    status="cancelling", cancelling_at=int(tx.now), chore=batch.chore or "close"
                )
            )
            tx.news.chores = True
            return _record(tx.connection.execute(cancelling.returning(batches)).one())

    def results(
        self, batch_id: str, *, after: int = 0, limit: int | None = None
    ) -> Iterator[bytes]:
        """The result lines so far, failures too, in the order in which they ended.

        That order never changes, so `after` is the number of lines that the caller already has.
        """
        counts = self.get(batch_id).request_counts
        last = counts.completed + counts.failed
        if limit is not None:
            last = min(last, after + limit)
        return stream_results(self._database, batch_id, after, last)


def _window_seconds(window: str) -> int:
    match = _WINDOW.fullmatch(window)
    if match is None:
        raise InvalidRequest(
            "'completion_window' must be a whole number and a unit, such as 30m, 24h or 7d.",
            param="completion_window",
        )
    return int(match[1]) * _UNIT_SECONDS[match[2]]


def _record(row: Record) -> Batch:
    fields = row._asdict()
    fields["metadata"] = row.metadata and orjson.loads(row.metadata)
    fields["errors"] = None
    if row.in_progress_at is not None:
        fields["request_counts"] = RequestCounts(
            total=row.total, completed=row.completed, failed=row.failed
        )
        fields["usage"] = BatchUsage(
            input_tokens=row.input_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=row.cached_tokens),
            output_tokens=row.output_tokens,
            total_tokens=row.input_tokens + row.output_tokens,
        )
    elif row.chore != "ingest":
        fields["errors"] = LineErrors(data=orjson.loads(row.errors))
    return Batch.model_validate(fields)
