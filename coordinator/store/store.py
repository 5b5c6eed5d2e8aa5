"""The store's front door."""

from collections.abc import Callable, Collection
from typing import Self

from loguru import logger

from coordinator.store.batches import Batches
from coordinator.store.database import Database
from coordinator.store.expected import ExpectedModels
from coordinator.store.files import Files
from coordinator.store.history import History
from coordinator.store.ingest import Ingest
from coordinator.store.jobs import Jobs
from coordinator.store.news import News
from coordinator.store.probe import Probe
from coordinator.store.pulse import Pulse
from coordinator.store.simple import SimpleWorkers
from coordinator.store.stage_pieces import StagePieces
from coordinator.store.stages import Stages
from coordinator.store.statistics import Statistics
from coordinator.store.streams import Streams
from coordinator.store.upkeep import Upkeep
from coordinator.store.workers import Workers


class Store:
    """Jobs, files, batches and workers. Every method is thread-safe and never waits for news."""

    def __init__(
        self, database: Database, lease_seconds: float, expected_models: Collection[str] = ()
    ) -> None:
        self.database = database
        self.lease_seconds = lease_seconds
        self.expected = ExpectedModels(expected_models, database.clock)
        self.jobs = Jobs(database, self.expected)
        self.streams = Streams(database)
        self.files = Files(database)
        self.batches = Batches(database)
        self.pulse = Pulse(database, lease_seconds)
        self.workers = Workers(database, self.pulse, lease_seconds, self.expected)
        self.stages = Stages(database, lease_seconds)
        self.stage_pieces = StagePieces(database)
        self.simple = SimpleWorkers(database)
        self.ingest = Ingest(database)
        self.upkeep = Upkeep(database, self.pulse, lease_seconds)
        self.history = History(database)
        self.statistics = Statistics(database)
        self.probe = Probe(database)
        self.subscribe(_log_notes)

    @classmethod
    def open(
        cls,
        url: str,
        *,
        lease_seconds: float = 30.0,
        expected_models: Collection[str] = (),
        clock: Callable[[], float] | None = None,
    ) -> Self:
        """Connect to a database and bring its schema up to date."""
        return cls(Database(url, clock), lease_seconds, expected_models)

    def subscribe(self, listener: Callable[[News], None]) -> None:
        """Call `listener` with each piece of news once it is true, on the thread that made it."""
        self.database.listeners.append(listener)

    def close(self) -> None:
        self.database.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _log_notes(news: News) -> None:
    """The first listener. It takes the notes out, so that they travel no further."""
    notes, news.notes = news.notes, []
    for note in notes:
        ids = {"worker": note.worker} | ({"job": note.job} if note.job else {})
        logger.bind(**ids).log(note.level, "{}", note.message)
