"""Redis speeds things up, and nothing depends on it."""

import queue
import signal
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from coordinator.events import polled_events
from coordinator.server import Settings, chores_process
from coordinator.store import Chunks, Events, Store, sqlite_url
from inferq.protocol.errors import InferqError
from inferq.protocol.work import Lease
from tests.coordinator.api.scripted import TIMEOUT_SECONDS, ScriptedWorker, batch_file, eventually
from tests.coordinator.api.test_streams import Streamer
from tests.coordinator.store.actors import create_batch, lines
from tests.processes import inferq, only_error

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

redis = pytest.importorskip("redis", reason="redis is missing: pip install 'inferq[redis]'")
pytest.importorskip("rq", reason="rq is missing: pip install 'inferq[redis]'")

from coordinator.chores import Chores, remote  # noqa: E402
from coordinator.events import redis_events  # noqa: E402


@pytest.fixture
def server(redis_server):
    yield redis_server
    redis_server.start()


@pytest.fixture
def admin(server):
    with redis.Redis.from_url(server.url) as connection:
        yield connection


@pytest.fixture
def url(tmp_path):
    return sqlite_url(tmp_path / "data")


@pytest.fixture
def store(url):
    with Store.open(url) as opened:
        yield opened


def await_listeners(admin, store, count):
    eventually(lambda: admin.pubsub_numsub(f"{redis_events.namespace(store)}:news")[0][1] == count)


def await_status(store, batch_id, status="in_progress"):
    eventually(lambda: store.batches.get(batch_id).status == status)


def test_events_reach_their_installation_even_after_a_crash(store, server, admin, tmp_path):
    chunks = Chunks(Lease("job", 2), 3, ['{"text":"\\u0000😀"}'.encode()])
    events = Events({"a"}, {"b"}, [chunks], Counter(m=2), {"w"}, True, {"link"}, {"batch"})
    untried = [name for name, value in vars(events).items() if not value]
    assert untried == ["notes"], "every field that travels must be tried"
    own, heard, overheard = queue.Queue(), queue.Queue(), queue.Queue()
    with ExitStack() as stack:
        other = stack.enter_context(Store.open(sqlite_url(tmp_path / "other")))
        sender = stack.enter_context(redis_events.RedisEvents(store, server.url, own.put).running())
        stack.enter_context(redis_events.RedisEvents(store, server.url, heard.put).running())
        stack.enter_context(redis_events.RedisEvents(other, server.url, overheard.put).running())
        for _ in range(2):
            await_listeners(admin, store, 2)
            await_listeners(admin, other, 1)
            admin.publish(f"{redis_events.namespace(store)}:news", "[not an event")
            eventually(lambda: sender.publish(events) or heard.qsize())
            assert heard.get() == events
            server.kill()
            server.start()
            heard.queue.clear()
    assert own.empty()
    assert overheard.empty()


def test_events_that_cannot_be_sent_are_bounded(store, server):
    stuck = redis_events.RedisEvents(store, server.url)
    for _ in range(40):
        stuck.publish(Events(progress=[Chunks(Lease("job", 1), 0, [b"x" * 2**20])]))
    assert 0 < sum(map(len, stuck._outbox)) <= redis_events.MAX_OUTBOX_BYTES


def test_chunks_cross_between_coordinators_as_they_come(
    store, server, admin, start_coordinator, sdk_of, background, monkeypatch
):
    monkeypatch.setattr(polled_events, "POLL_SECONDS", 10 * TIMEOUT_SECONDS)
    here, there = (start_coordinator(redis_url=server.url) for _ in range(2))
    await_listeners(admin, store, 2)
    with Streamer(there.url, "m") as worker:
        asked = background(sdk_of(here).completions.create, model="m", prompt="a", stream=True)
        (job,) = worker.take()
        worker.send(job, 0, "a")
        texts = (chunk.choices[0].text for chunk in asked.result(TIMEOUT_SECONDS))
        assert next(texts) == "a"
        worker.conclude(job, "ab")
    assert list(texts) == ["b"]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_stream_and_a_batch_end_without_redis(
    fault, store, server, admin, start_coordinator, sdk_of, background, request
):
    here, there = (start_coordinator(redis_url=server.url) for _ in range(2))
    await_listeners(admin, store, 2)
    with Streamer(there.url, "m") as worker:
        asked = background(sdk_of(here).completions.create, model="m", prompt="a", stream=True)
        (job,) = worker.take()
        worker.send(job, 0, "a")
        chunks = asked.result(TIMEOUT_SECONDS)
        if fault == "kill":
            server.kill()
        else:
            server.process.send_signal(signal.SIGSTOP)
            request.addfinalizer(lambda: server.process.send_signal(signal.SIGCONT))
        worker.send(job, 1, "b")
        worker.conclude(job, "abc")
        assert [chunk.choices[0].text for chunk in chunks] == list("abc")
        batch_id = create_batch(store, lines(3))
        worker.finish(*worker.take(3))
    assert store.batches.get(batch_id).status == "completed"


def test_rq_does_the_chores_through_a_flush_and_a_crash(store, url, server, admin, monkeypatch):
    monkeypatch.setattr(remote, "_SKIP_REDIS_SECONDS", 0)
    chores = remote.ChoresQueue(store, server.url)
    assert not any(chores.hand_over() for _ in range(5))
    (job,) = chores.queue.jobs
    assert job.data.startswith(b'["coordinator.chores.remote.do_chores"')

    heard = []
    with (
        chores_process(url, server.url),
        redis_events.RedisEvents(store, server.url, heard.append).running(),
    ):
        await_listeners(admin, store, 1)
        for fault in (lambda: None, admin.flushall, lambda: (server.kill(), server.start())):
            fault()
            batch_id = create_batch(store, lines(3))
            eventually(lambda b=batch_id: chores.hand_over() and store.batches.get(b).usage)
        assert any(events.new_jobs == {"m": 3} for events in heard)
    assert not chores.hand_over()
    chores.redis.close()


def test_a_coordinator_keeps_only_its_own_chores_while_another_is_on_them(store):
    rounds, taken = [], [True]
    batch_id = create_batch(store, lines(1))
    chores = Chores(store, [lambda: rounds.append(1) or len(rounds) < 5], lambda: taken[0])
    with chores.running():
        eventually(lambda: len(rounds) >= 5)
        assert store.batches.get(batch_id).status == "validating"
        taken[0] = False
        await_status(store, batch_id)


def test_the_coordinator_takes_over_from_a_killed_chores_process(
    store, server, admin, processes, start_coordinator, sdk_of, tmp_path
):
    coordinator = start_coordinator(redis_url=server.url)
    chores = processes.start("chores", "--redis-url", server.url, "--data-dir", tmp_path / "data")
    mark = remote.ChoresQueue(store, server.url).alive_key
    chores.wait_for(lambda: admin.exists(mark), "its first round")
    chores.kill()
    admin.pexpire(mark, 200, xx=True)  # XX: only if the mark already has an end
    sdk = sdk_of(coordinator)
    file = sdk.files.create(file=batch_file("m", "ab"), purpose="batch")
    batch = sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    with ScriptedWorker(coordinator.url, "m") as worker:
        worker.finish(*worker.take(2))
    assert sdk.batches.retrieve(batch.id).status == "completed"


def test_a_wrong_password_is_told_of_and_not_shown(server, processes, tmp_path):
    wrong = server.url.replace("//", "//nobody:hunter2@")
    for process in (
        processes.start("chores", "--redis-url", wrong, "--data-dir", tmp_path / "fresh"),
        processes.serve("--redis-url", wrong),
    ):
        process.wait_for(lambda p=process: "password" in p.log, "a warning")
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "hunter2" not in process.log


def test_a_malformed_url_is_one_line_without_the_password(tmp_path):
    done = inferq("chores", "--redis-url", "redis://:hunter2/x@127.0.0.1", "--data-dir", tmp_path)
    assert "hunter2" not in only_error(done)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rq", None)
    with pytest.raises(InferqError, match=r"inferq\[redis\]"):
        Settings(data_dir=tmp_path, redis_url="redis://127.0.0.1")
