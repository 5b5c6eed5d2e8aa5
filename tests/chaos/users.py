"""Users who keep the queue busy through the faults, and check every partial result they see."""

import json
import threading
from dataclasses import dataclass, field

from tests.chaos.worker import REFUSED_PROMPT, SCRIPTED
from tests.processes import batch_line

ENDED = ("completed", "cancelled", "failed", "expired")
_BACKLOG = 120
_CANCEL_EVERY = 10
_CANCELLED_LINES = 2500
"""More than one chunk of ingest, and of cancelling."""


@dataclass
class Order:
    """A batch, and what has been seen of it."""

    id: str
    bodies: dict
    """By `custom_id`."""
    cancel_at: int | None
    """How many lines end before it is cancelled. At 0, it is cancelled during ingest."""
    record: dict
    lines: list = field(default_factory=list)
    cancelled: bool = False

    @property
    def ended(self):
        return self.record["status"] in ENDED

    def see(self, record, lines):
        """`lines` were read after `record`."""
        assert not self.ended or record == self.record, f"{self.id} changed after its end"
        before, now = self.record["request_counts"], record["request_counts"]
        assert all(now[key] >= before[key] for key in now), f"Counts fell: {before}, {now}"
        assert len(lines) >= now["completed"] + now["failed"], f"{self.id} counts unseen lines"
        assert lines[: len(self.lines)] == self.lines, f"{self.id}: partial results changed"
        self.record, self.lines = record, lines


class Users:
    def __init__(self, cluster, real_bodies, random):
        self.orders = []
        self.jobs = {}
        """The bodies of single jobs, by id."""
        self.leaving = threading.Event()
        self._cluster = cluster
        self._real_bodies = real_bodies
        self._random = random

    def run(self):
        """Until `leaving` is set. No cancellation is then left undone."""
        while not self.leaving.wait(0.2):
            wanted = [order for order in self._open() if order.cancel_at is None]
            if sum(len(order.bodies) - len(order.lines) for order in wanted) < _BACKLOG:
                self._order_batch()
                self._submit_job()
            self.look()

    def look(self):
        """Look at the batches that are open, and say whether all have ended."""
        for order in self._open():
            self.look_at(order)
            if order.cancel_at is not None and len(order.lines) >= order.cancel_at:
                self._cancel(order)
        return not self._open()

    def look_at(self, order):
        record = self._cluster.get(f"/v1/batches/{order.id}")
        results = self._cluster.call("GET", f"/v1/batches/{order.id}/results")
        order.see(record, results.content.splitlines(keepends=True))

    def _open(self):
        return [order for order in self.orders if not order.ended]

    def _cancel(self, order):
        if not order.cancelled:
            self._cluster.call("POST", f"/v1/batches/{order.id}/cancel")
            order.cancelled = True

    def _body(self):
        random = self._random
        if self._real_bodies and random.random() < 0.15:
            return random.choice(self._real_bodies)
        return {
            "model": SCRIPTED,
            "prompt": REFUSED_PROMPT if random.random() < 0.05 else "\0ü" * random.randint(1, 30),
            "max_tokens": random.choice([1, 2, 5, 20, 60, 90]),
            "n": random.choice([1, 1, 3]),
            "seed": random.getrandbits(32),
        }

    def _order_batch(self):
        number = len(self.orders)
        size, cancel_at = self._random.randint(30, 90), None
        if number % _CANCEL_EVERY == 1:
            size, cancel_at = _CANCELLED_LINES, 0 if number // _CANCEL_EVERY % 2 else 20
        bodies = {f"line-{index}": self._body() for index in range(size)}
        text = "".join(json.dumps(batch_line(key, **body)) + "\n" for key, body in bodies.items())
        upload = {"data": {"purpose": "batch"}, "files": {"file": ("in.jsonl", text.encode())}}
        file = self._cluster.call("POST", "/v1/files", **upload).json()
        assert file["bytes"] == len(text), "An upload was stored in part"
        order = {"input_file_id": file["id"], "endpoint": "/v1/completions"}
        record = self._create("/v1/batches", order, f"batch-{number}")
        self.orders.append(Order(record["id"], bodies, cancel_at, record))
        if cancel_at == 0:
            self._cancel(self.orders[-1])

    def _submit_job(self):
        job = {"url": "/v1/completions", "body": self._body()}
        self.jobs[self._create("/v1/jobs", job, f"job-{len(self.jobs)}")["id"]] = job["body"]

    def _create(self, path, body, key):
        return self._cluster.call("POST", path, json=body, headers={"idempotency-key": key}).json()
