"""The table of retention."""

from sqlalchemy import Column, Table

from coordinator.store.tables import Id, metadata

# Batches whose own row is gone, and whose lines are still to be deleted.
deleted_batches = Table("deleted_batches", metadata, Column("id", Id, primary_key=True))
