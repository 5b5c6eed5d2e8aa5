"""Runs requests on a back end directly, with no coordinator."""

from itertools import count
from unittest.mock import patch

from inferq.protocol.errors import error_from_reply
from inferq.protocol.work import Assignment, Lease
from inferq.protocol.worker_options import WorkerOptions
from worker.backends.selection import load_local_backend
from worker.engine import startup

_numbers = count()


def make_backend(model, **options):
    options = {"dtype": "float32", "kv_cache_bytes": 2**26, **options}
    # With a clock that stands still, the drafts and so the steps are the same in every run.
    with patch.object(startup, "perf_counter", lambda: 0.0):
        return load_local_backend(WorkerOptions(model=str(model), **options))


def assignment(**body):
    return Assignment(
        lease=Lease(f"job-{next(_numbers)}", 1),
        url="/v1/chat/completions" if "messages" in body else "/v1/completions",
        body={"model": "any", "temperature": 0, **body},
        seed=body.get("seed", 0),
        created_at=0,
    )


def events_of(backend, **body):
    """A failure is raised, whether the job is refused or fails later."""
    backend.add(assignment(**body))
    events = []
    while not backend.idle:
        events += backend.events()
    if events[-1].error:
        raise error_from_reply(events[-1].status_code, events[-1].error)
    return events


def complete(backend, **body):
    [outcome] = events_of(backend, **body)
    return outcome.result


def stream(backend, **body):
    """The chunks, and the reply that is stored beside them."""
    *progress, outcome = events_of(backend, stream=True, **body)
    sent = []
    for each in progress:
        assert each.first == len(sent)
        sent += each.chunks
    assert outcome.chunks[: len(sent)] == sent
    return outcome.chunks, outcome.result
