"""The coordinator's only state: every table and SQL statement."""

from coordinator.store.engines import sqlite_url
from coordinator.store.ids import new_job_id
from coordinator.store.jobs import Reply
from coordinator.store.news import Chunks, News
from coordinator.store.store import Store
from coordinator.store.streams import Standing

__all__ = ["Chunks", "News", "Reply", "Standing", "Store", "new_job_id", "sqlite_url"]
