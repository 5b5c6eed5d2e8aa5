import threading
from contextlib import contextmanager

import pytest

from coordinator.client import Client, WorkerClient
from coordinator.protocol.work import Outcome, Poll, Report, WorkerState


@pytest.fixture
def url(start_coordinator):
    return start_coordinator().url


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@contextmanager
def shouting_worker(url):
    """Serves the model "shout" with each prompt in capitals, last job first. Yields the prompts."""
    state = WorkerState(status="ready", models=["shout"], details={"dtype": "float32"})
    prompts, stop = [], threading.Event()

    def answer(job):
        prompts.append(job.body["prompt"])
        choice = {"index": 0, "text": job.body["prompt"].upper(), "finish_reason": "length"}
        usage = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
        return Outcome(lease=job.lease, result={"choices": [choice], "usage": usage})

    def work():
        while not stop.is_set():
            jobs = connection.poll(Poll(state=state, want=100, wait=0.1)).jobs
            connection.report(Report(outcomes=[answer(job) for job in reversed(jobs)]))

    with WorkerClient(url, "shouter") as connection:
        connection.poll(Poll(state=state))
        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield prompts
        finally:
            stop.set()
            thread.join()


@pytest.fixture
def answered(url):
    with shouting_worker(url) as prompts:
        yield prompts
