"""Coordinators that share a database and nothing else."""

import asyncio
import queue
import time
from contextlib import ExitStack
from functools import partial

import openai
import pytest
from sqlalchemy import event

from coordinator.chores import Chores
from coordinator.events import polled_events, waiters, wakeups
from coordinator.store.changes import Watchlist, find_changes
from inferq.client import Client
from inferq.protocol.work import MAX_POLL_SECONDS
from tests.coordinator.api.scripted import TIMEOUT_SECONDS, ScriptedWorker, eventually
from tests.coordinator.api.test_streams import Streamer
from tests.coordinator.events.test_wakeups import polling
from tests.coordinator.store.actors import URL, FakeWorker, body, create_batch, lines

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


@pytest.fixture
def pair(database_url, start_coordinator):
    return [start_coordinator(database_url=database_url, lease_seconds=600) for _ in range(2)]


def test_a_call_is_answered_by_a_worker_of_another_coordinator(pair, sdk_of, background):
    here, there = pair
    with ScriptedWorker(there.url, "m") as worker:
        call = background(sdk_of(here).completions.create, model="m", prompt="hello")
        worker.finish(*worker.take())
    assert call.result(TIMEOUT_SECONDS).choices[0].text == "HELLO"


def test_a_sleeping_poll_hears_of_a_job_a_cancel_and_a_break(pair, background):
    here, there = pair
    with Client(here.url) as client, ScriptedWorker(there.url, "m") as worker:

        def asleep(mark):
            # A poll that only runs out of time says `continue`, with nothing dropped.
            worker.state.details = {"mark": mark}
            poll = background(worker.ask, 1, MAX_POLL_SECONDS)
            eventually(lambda: client.workers()[0].details == {"mark": mark})
            return poll

        poll, job = asleep(1), client.submit(body())
        (assignment,) = poll.result(TIMEOUT_SECONDS).jobs
        poll, _ = asleep(2), client.cancel_job(job.id)
        assert poll.result(TIMEOUT_SECONDS).dropped == [assignment.lease]
        poll, _ = asleep(3), client.break_worker(worker.id)
        assert poll.result(TIMEOUT_SECONDS).message == "break"


def test_polling_finds_what_has_changed_and_nothing_else(store):
    worker = FakeWorker(store)
    job = store.jobs.submit(URL, body()).id
    worker.poll(1)
    store.jobs.submit(URL, body(model="another"))
    watched = Watchlist({job: 1, "nul\0": None}, {worker.id: 1}, [("m", frozenset())])
    assert not find_changes(store.database, watched)

    worker.poll(status="stopped")
    events = find_changes(store.database, watched)
    assert (events.returned_jobs, events.workers, events.new_jobs) == ({job}, {worker.id}, {"m": 1})
    store.jobs.cancel(job)
    assert find_changes(store.database, watched).ended_jobs == {job}


def test_one_poll_of_two_statements_serves_500_idle_workers(store, monkeypatch):
    monkeypatch.setattr(polled_events, "POLL_SECONDS", 0)
    statements, polls = [], []
    event.listen(store.database.engine, "before_execute", lambda *a: statements.append(a[1]))

    def counted(watched):
        before = len(statements)
        events = find_changes(store.database, watched)
        polls.append((len(watched.workers), len(statements) - before))
        return events

    async def idle():
        waiting = wakeups.Wakeups(counted)
        with ExitStack() as stack:
            for number in range(500):
                stack.enter_context(polling(waiting, f"worker-{number}"))
            while len(polls) < 3:
                await asyncio.sleep(0.01)

    asyncio.run(idle())
    assert set(polls) == {(500, 2)}


@pytest.fixture
def on_postgres(postgres, start_coordinator):
    yield start_coordinator(database_url=postgres.new_database())
    postgres.start()


def test_a_stream_and_a_call_ride_out_a_restart_of_the_database(
    on_postgres, postgres, sdk_of, background, monkeypatch
):
    ask = partial(sdk_of(on_postgres).completions.create, model="m", prompt="a")
    with Streamer(on_postgres.url, "m") as worker:
        call, (called,) = background(ask), worker.take()
        stream, (streamed,) = background(ask, stream=True), worker.take()
        worker.send(streamed, 0, "a")
        chunks = stream.result(TIMEOUT_SECONDS)

        postgres.stop()
        monkeypatch.setattr(polled_events, "OUTAGE_SECONDS", 0)  # so that both ask in the outage
        time.sleep(3 * polled_events.POLL_SECONDS)
        postgres.start()
        worker.finish(called)
        worker.conclude(streamed, "ab")
    assert call.result(TIMEOUT_SECONDS).choices[0].text == "A"
    assert [chunk.choices[0].text for chunk in chunks] == ["a", "b"]


def test_a_long_outage_ends_a_call_with_503(on_postgres, postgres, sdk_of, background, monkeypatch):
    for module in (waiters, polled_events):
        monkeypatch.setattr(module, "OUTAGE_SECONDS", 0.1)
    with ScriptedWorker(on_postgres.url, "m") as worker:
        call = background(sdk_of(on_postgres).completions.create, model="m", prompt="a")
        worker.take()
    postgres.stop()
    with pytest.raises(openai.InternalServerError) as refused:
        call.result(TIMEOUT_SECONDS)
    assert refused.value.status_code == 503


@pytest.mark.parametrize("is_polled", [False, True], ids=["here", "elsewhere"])
@pytest.mark.parametrize("status", ["completed", "cancelled", "failed"])
def test_a_wait_for_a_batch_ends_with_it(
    database_url, start_coordinator, store, background, monkeypatch, is_polled, status
):
    monkeypatch.setattr(polled_events, "POLL_SECONDS", 0.01 if is_polled else MAX_POLL_SECONDS)
    monkeypatch.setattr(Chores, "_run", lambda _: None)
    coordinator = start_coordinator(database_url=database_url)
    ender = store if is_polled else coordinator.store
    batch_id = create_batch(ender, b"{oops" if status == "failed" else lines(2))
    waits, wait = queue.SimpleQueue(), waiters.Waiter.wait
    monkeypatch.setattr(waiters.Waiter, "wait", lambda *a: waits.put(None) or wait(*a))
    with Client(coordinator.url) as client:
        assert client.batch(batch_id, wait=0.01).waiting.code == "validating"
        held = background(partial(client.batch, batch_id, wait=MAX_POLL_SECONDS))
        for _ in range(2):
            waits.get(timeout=TIMEOUT_SECONDS)
        if status == "cancelled":
            ender.batches.cancel(batch_id)
        Chores(ender).catch_up()
        worker = FakeWorker(ender)
        worker.poll(2)
        worker.finish()
        assert held.result(MAX_POLL_SECONDS / 2).status == status
        assert client.batch(batch_id, wait=MAX_POLL_SECONDS).status == status
        assert waits.empty()
