"""The table of webhooks."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table, Text

from coordinator.store.tables import Id, metadata

RETRY_SECONDS = 72 * 3600
"""How long after its batch's end a webhook is still tried."""

# An ended batch gets a row for each audience, with an address or not, so it is not found again.
# Addresses can hold secrets and can be corrected, so they are looked up at each attempt.
deliveries = Table(
    "deliveries",
    metadata,
    Column("batch_id", Id, primary_key=True),
    Column("audience", Text, primary_key=True),  # admin or owner
    Column("ended_at", BigInteger, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double),  # null once nothing is owed
    Index("deliveries_due", "due_at"),
)
