"""What is remembered of work that is over: attempts, causes of failure and statistics."""

from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Table, Text

from coordinator.store.tables import Id, metadata

# Attempts whose job was taken back. The one that runs or ends a job is on the job's own row.
attempts = Table(
    "attempts",
    metadata,
    Column("job_id", Id, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("worker_id", Id, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("outcome", Text, nullable=False),  # handed_back, worker_lost, crashed
    Column("reason", LargeBinary),
)

# How many lines of a batch failed alike. Written only under the batch row's lock.
causes = Table(
    "causes",
    metadata,
    Column("batch_id", Id, primary_key=True),
    Column("cause", BigInteger, primary_key=True),
    Column("lines", BigInteger, nullable=False),
    Column("example_id", Id, nullable=False),
)

# What one transaction counted, until it is added to `totals` and `timeline`.
tallies = Table(
    "tallies",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("data", LargeBinary, nullable=False),  # [[measure, model, label, amount], ...]
)

# Since the installation began.
totals = Table(
    "totals",
    metadata,
    Column("measure", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("label", Text, primary_key=True),
    Column("amount", Double, nullable=False),
)

# The last day, in slots of a few seconds. What is zero has no row.
timeline = Table(
    "timeline",
    metadata,
    Column("slot", BigInteger, primary_key=True),  # its start
    Column("series", Text, primary_key=True),
    Column("amount", BigInteger, nullable=False),
)
