"""The coordinator's only state: every table and SQL statement."""

from coordinator.store.engines import sqlite_url
from coordinator.store.jobs import Reply
from coordinator.store.news import News
from coordinator.store.store import Store

__all__ = ["News", "Reply", "Store", "sqlite_url"]
