import pytest

from coordinator.chores import Chores
from coordinator.store import Store, sqlite_url
from tests.store.actors import LEASE, Clock


@pytest.fixture
def database_url(tmp_path):
    """An empty database. Every test of the store gets its database from here."""
    return sqlite_url(tmp_path / "data")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(database_url, clock):
    with Store.open(database_url, lease_seconds=LEASE, clock=clock) as store:
        yield store


@pytest.fixture
def catch_up(store):
    """Does every chore that is due."""
    return Chores(store).catch_up


@pytest.fixture
def news(store):
    heard = []
    store.subscribe(heard.append)
    return heard
