"""Background work. Every chore is idempotent, and is found again from the database."""

from coordinator.chores.runner import Chores

__all__ = ["Chores"]
