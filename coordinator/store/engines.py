"""How each kind of database is connected to."""

import sqlite3
import time
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event, make_url

from coordinator.protocol.errors import InferqError

_BUSY_SECONDS = 30
_MOUNTS = Path("/proc/mounts")
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph"}


def sqlite_url(data_dir: Path) -> str:
    """The URL of the embedded database in `data_dir`, which is made if need be."""
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InferqError(f"Cannot use the data directory {data_dir}: {error.strerror}.") from None
    return URL.create("sqlite", database=str(data_dir.resolve() / "inferq.db")).render_as_string()


def connect(url: str) -> Engine:
    parsed = make_url(url)
    if parsed.get_backend_name() != "sqlite":
        return create_engine(parsed, pool_pre_ping=True)

    # The driver is kept from starting transactions, so that `Database` can pick their kind.
    engine = create_engine(
        parsed, connect_args={"isolation_level": None, "timeout": _BUSY_SECONDS}, max_overflow=-1
    )
    mounts = _MOUNTS.read_text(errors="replace") if _MOUNTS.exists() else ""
    journal = journal_mode(Path(parsed.database or "").resolve(), mounts)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        _set_journal_mode(connection, journal)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA cache_size = -16384")

    return engine


def journal_mode(database: Path, mounts: str) -> str:
    """WAL, except on a network file system, where the shared memory that it needs is unsafe."""
    kinds = {Path(point): kind for _, point, kind, *_ in map(str.split, mounts.splitlines())}
    kind = next((kinds[parent] for parent in database.parents if parent in kinds), None)
    return "DELETE" if kind in _NETWORK_FILE_SYSTEMS else "WAL"


def _set_journal_mode(connection: sqlite3.Connection, mode: str) -> None:
    # SQLite skips its busy timeout when two processes switch a new file's mode at once.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute(f"PRAGMA journal_mode = {mode}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
