"""What an installation remembers about itself."""

from sqlalchemy import Column, Table, Text

from coordinator.store.tables import metadata

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
