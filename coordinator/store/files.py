"""Files: uploads kept in chunks, and batches' results shown as files."""

from collections.abc import Iterator
from typing import BinaryIO, Literal

import orjson
from sqlalchemy import false, insert, select, update

from coordinator.protocol.errors import Conflict, NotFound
from coordinator.protocol.records import File, Page
from coordinator.store.database import Database, Transaction
from coordinator.store.encoding import check_name, encode, is_name
from coordinator.store.ids import fetch, fetch_page, new_id
from coordinator.store.results import stream_results
from coordinator.store.tables import Record, batches, file_chunks, files

CHUNK_BYTES = 2**20

READY_FILES = select(files).where(files.c.state == "ready")


class Files:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, filename: str, purpose: str, content: BinaryIO) -> File:
        """Store `content`, a chunk a transaction. Nobody sees the file until it is whole."""
        check_name(purpose, "purpose")
        file_id = new_id("file-")
        this_file = update(files).where(files.c.id == file_id)
        with self._database.write() as tx:
            tx.connection.execute(
                insert(files).values(
                    id=file_id,
                    state="uploading",
                    filename=encode(filename, "filename"),
                    purpose=purpose,
                    bytes=0,
                    created_at=int(tx.now),
                )
            )
        size = 0
        try:
            while data := content.read(CHUNK_BYTES):
                with self._database.write() as tx:
                    chunk = {"file_id": file_id, "start": size, "data": data}
                    tx.connection.execute(insert(file_chunks), chunk)
                size += len(data)
        except Exception:
            with self._database.write() as tx:
                tx.connection.execute(this_file.values(state="deleted"))
            raise
        with self._database.write() as tx:
            uploading = this_file.where(files.c.state == "uploading")
            tx.connection.execute(uploading.values(state="ready", bytes=size))
        return self.get(file_id)

    def get(self, file_id: str) -> File:
        with self._database.read() as connection:
            return _record(fetch(connection, READY_FILES, files.c.id, file_id))

    def list(
        self,
        *,
        after: str | None = None,
        limit: int = 20,
        purpose: str | None = None,
        order: Literal["asc", "desc"] = "desc",
    ) -> Page[File]:
        query = READY_FILES
        if purpose is not None:
            query = query.where(files.c.purpose == purpose if is_name(purpose) else false())
        with self._database.read() as connection:
            return fetch_page(
                connection,
                query,
                files.c.id,
                _record,
                after=after,
                limit=limit,
                oldest_first=order == "asc",
            )

    def content(self, file_id: str) -> Iterator[bytes]:
        """The file in pieces. No connection is held between them."""
        with self._database.read() as connection:
            file = fetch(connection, READY_FILES, files.c.id, file_id)
            if file.batch_id is None:
                return stream_chunks(self._database, file_id, 0, file.bytes)
            lines = fetch(connection, select(batches.c.total), batches.c.id, file.batch_id).total
        return stream_results(self._database, file.batch_id, 0, lines, failures=file.shows_failures)

    def delete(self, file_id: str) -> None:
        """Hide the file at once, and leave its chunks to a chore."""
        with self._database.write() as tx:
            fetch(tx.connection, READY_FILES.with_for_update(), files.c.id, file_id)
            reader = tx.connection.scalar(
                select(batches.c.id).where(
                    batches.c.chore == "ingest", batches.c.input_file_id == file_id
                )
            )
            if reader is not None:
                raise Conflict(f"The batch {reader} is still reading this file.")
            tx.connection.execute(
                update(files).where(files.c.id == file_id).values(state="deleted")
            )
            tx.news.chores = True


def stream_chunks(database: Database, file_id: str, start: int, size: int) -> Iterator[bytes]:
    """An upload of `size` bytes, from byte `start` on."""
    while start < size:
        with database.read() as connection:
            chunk = connection.execute(
                select(file_chunks.c.start, file_chunks.c.data)
                .where(file_chunks.c.file_id == file_id, file_chunks.c.start <= start)
                .order_by(file_chunks.c.start.desc())
                .limit(1)
            ).first()
        data = chunk.data[start - chunk.start :] if chunk else b""
        if not data:
            raise NotFound(f"The file {file_id} was deleted while it was being read.")
        yield data
        start += len(data)


def publish_results(tx: Transaction, batch_id: str, size: int, *, failures: bool) -> str:
    """Make an ended batch's output or error file, and return its id."""
    file_id = new_id("file-")
    tx.connection.execute(
        insert(files).values(
            id=file_id,
            state="ready",
            filename=orjson.dumps(f"{batch_id}_{'error' if failures else 'output'}.jsonl"),
            purpose="batch_output",
            bytes=size,
            created_at=int(tx.now),
            batch_id=batch_id,
            shows_failures=failures,
        )
    )
    return file_id


def _record(row: Record) -> File:
    return File(
        id=row.id,
        bytes=row.bytes,
        created_at=row.created_at,
        filename=orjson.loads(row.filename),
        purpose=row.purpose,
    )
