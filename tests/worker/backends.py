"""Runs requests on a back end directly, with no coordinator."""

from itertools import count

from coordinator.protocol.work import Assignment, Lease
from worker.backends.local import LocalBackend
from worker.options import WorkerOptions

_numbers = count()


def make_backend(model, **options):
    options = {"dtype": "float32", "kv_cache_bytes": 2**26, **options}
    return LocalBackend(WorkerOptions(model=str(model), **options))


def assignment(**body):
    return Assignment(
        lease=Lease(f"job-{next(_numbers)}", 1),
        url="/v1/completions",
        body={"model": "any", "temperature": 0, **body},
        seed=body.get("seed", 0),
        created_at=0,
    )


def complete(backend, **body):
    backend.add(assignment(**body))
    outcomes = []
    while not backend.idle:
        outcomes += backend.events()
    [outcome] = outcomes
    return outcome.result
