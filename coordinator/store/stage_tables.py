"""Workers that are stages: waiting for the others, or in a pipeline with them."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text

from coordinator.store.tables import Id, metadata

stages = Table(
    "stages",
    metadata,
    Column("worker_id", Id, primary_key=True),
    Column("model", Text, nullable=False),
    Column("offer", LargeBinary, nullable=False),
    Column("offered_at", Double, nullable=False),
    Column("pipeline_id", Id),
    Column("secret", Text),
    Index("stages_by_model", "model", "worker_id"),
)

stage_pieces = Table(
    "stage_pieces",
    metadata,
    Column("pipeline_id", Id, primary_key=True),
    Column("channel", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
