"""How much one poll brings."""

import pytest

from inferq.protocol.capabilities import Capability
from tests.coordinator.store.actors import URL, FakeWorker, body, line, lines, start_batch


@pytest.mark.parametrize(
    ("request_", "taken"),
    [
        ({}, 64),
        ({"prompt": [1, 2, 3], "n": None}, 64),
        ({"n": 16}, 4),
        ({"n": 2.0, "best_of": 10}, 7),
        ({"prompt": ["a", "b"], "n": 4}, 8),
        ({"prompt": [[1]] * 100}, 1),
    ],
)
def test_a_job_takes_room_for_each_of_its_sequences(store, request_, taken):
    start_batch(store, b"".join(line(str(number), **request_) for number in range(70)))
    assert len(FakeWorker(store, capabilities=Capability).take(64)) == taken


def test_reserved_room_goes_to_waiting_calls_alone(store):
    start_batch(store, lines(20))
    worker = FakeWorker(store)
    assert len(worker.poll(5, reserved=2).jobs) == 3
    store.jobs.submit(URL, body(), priority=9)
    assert worker.poll(2, reserved=2).jobs == []
    for _ in range(3):
        store.jobs.submit(URL, body(), waiting=True)
    assert [job.urgent for job in worker.poll(2, reserved=2).jobs] == [True, True]
    assert [job.urgent for job in worker.poll(5, reserved=2).jobs] == [True, False, False]


def test_a_job_names_its_batch_also_when_it_is_sent_again(store):
    batch_id = start_batch(store, lines(1))
    store.jobs.submit(URL, body("call"))
    worker = FakeWorker(store)
    for reply_lost in (True, False):
        jobs = worker.poll(2, reply_lost=reply_lost).jobs
        assert {job.body["prompt"]: job.batch for job in jobs} == {"call": None, "line0": batch_id}
