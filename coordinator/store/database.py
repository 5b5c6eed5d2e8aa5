"""Transactions.

SQLite has one writer at a time and ignores `FOR UPDATE`. For a database with many writers, the
statements lock rows in this order: worker, jobs, queues, batch.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from alembic.util import CommandError
from sqlalchemy import Connection, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from coordinator.protocol.errors import InferqError, Unavailable
from coordinator.store.engines import connect
from coordinator.store.migrations import migrate
from coordinator.store.news import News


@dataclass
class Transaction:
    connection: Connection
    now: float
    news: News = field(default_factory=News)

    def insert_if_absent(self, table: Table, row: dict[str, Any]) -> None:
        dialect = sqlite if self.connection.dialect.name == "sqlite" else postgresql
        self.connection.execute(dialect.insert(table).on_conflict_do_nothing(), row)


class Database:
    def __init__(self, url: str, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.listeners: list[Callable[[News], None]] = []
        try:
            self.engine = connect(url)
        except (ArgumentError, ImportError) as error:
            raise InferqError(f"Cannot use the database URL: {error}") from None
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        # Threads line up here, because SQLite's own lock is waited for by sleeping.
        self._writer: AbstractContextManager[object] = (
            threading.Lock() if self._is_sqlite else nullcontext()
        )
        try:
            with self.write() as tx:
                migrate(tx.connection)
        except (Unavailable, DBAPIError, CommandError) as error:
            self.engine.dispose()
            raise InferqError(f"Cannot open {self.engine.url}: {_reason(error)}") from None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection for short reads. Each statement sees the latest commit."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except OperationalError as error:
            raise Unavailable(f"The database is unavailable: {_reason(error)}") from error

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """A transaction whose news goes to the listeners once it has committed."""
        with self._writer, self.read() as connection, connection.begin():
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            tx = Transaction(connection, self.clock())
            yield tx
        self.announce(tx.news)

    def announce(self, news: News) -> None:
        if news:
            for listener in self.listeners:
                listener(news)


def _reason(error: Exception) -> str:
    """The driver's own words, without the statement and its parameters."""
    return str(getattr(error, "orig", error)).partition("\n")[0]
