"""The tables of workers that are started on demand."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text

from coordinator.store.tables import Id, metadata

# A model's row is locked for every decision about its launches.
launched_models = Table(
    "launched_models",
    metadata,
    Column("model", Text, primary_key=True),
    Column("names", LargeBinary, nullable=False),  # with its aliases and adapters
    Column("launcher", Text, nullable=False),
    Column("least", Integer, nullable=False),
    Column("most", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("declared_at", Double, nullable=False),  # renewed while a coordinator has it in its file
    Column("failures", Integer, nullable=False, default=0),  # in a row
    Column("failed_at", Double),
    Column("retry_at", Double),
    Column("last_error", Text),
)

# A row is written before its launch is made, and deleted once the launcher no longer has it.
launches = Table(
    "launches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("model", Text, nullable=False),
    Column("site", Text, nullable=False),  # coordinators with the same site can see and end it
    Column("state", Text, nullable=False),
    Column("handle", Text),
    Column("reason", Text),
    Column("worker_id", Id),
    Column("key_digest", LargeBinary, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("changed_at", Double, nullable=False),  # when it entered its state
    Column("seen_at", Double, nullable=False),  # by a coordinator of its site
    Column("needed_at", Double, nullable=False),
    Column("ready_at", Double),
    Index("launches_by_key", "key_digest", unique=True),
)
