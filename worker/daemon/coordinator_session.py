"""The worker's side of the conversation with the coordinator, on two threads of its own.

Generation never waits for the network: instructions arrive in `inbox`, and outcomes are kept
until the coordinator has acknowledged them.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from loguru import logger

from inferq.backoff import Backoff
from inferq.client import WorkerClient
from inferq.protocol.endpoints import endpoint_at
from inferq.protocol.errors import ApiError, InferqError, InvalidRequest, TooLarge, Unreachable
from inferq.protocol.images.bodies import image_urls
from inferq.protocol.work import (
    MAX_HELD_JOBS,
    MAX_POLL_SECONDS,
    Assignment,
    Checkpoint,
    Instruction,
    Lease,
    Outcome,
    Poll,
    Progress,
    Report,
    WorkerState,
)
from worker.backends.interface import Event

URGENT_RESERVE = 8
"""Sequences of waiting calls that a full worker still takes, since they go ahead of the rest."""
MAX_HELD_IMAGE_BYTES = 256 * 2**20
"""With this much in the bodies that it holds, a worker is full, whatever its engine could take."""
_URGENT_POLL_SECONDS = 0.5
"""The longest that a full worker leaves a waiting call in the queue."""
_HEARTBEAT_SECONDS = 2.0
"""Between the polls of a worker that can take no job at all, such as one that is loading."""
_BACKOFF = Backoff(0.05, 2.0)
_EVENTS_A_REPORT = 256
_GATHER_SECONDS = 1.0
"""How long a result that no caller waits for is kept for others to join its report.

A report of one costs nearly as much as one of many, and often on the cores that generate.
"""

Reply = TypeVar("Reply")


class CoordinatorSession:
    def __init__(
        self,
        client: WorkerClient,
        state: WorkerState,
        on_break: Callable[[InferqError | None], None],
    ) -> None:
        """`on_break` is called from another thread, with the refusal if one ended the worker."""
        self.inbox: SimpleQueue[Assignment | Lease | None] = SimpleQueue()
        """Jobs to add and leases to abort. `None` only wakes the reader."""
        self.lease_seconds = float("inf")
        self._client = client
        self._on_break = on_break
        self._changed = threading.Condition()
        self._state = self._sent = state
        self._capacity: int | None = None
        self._unread = 0
        """Sequences that have arrived, and that `_capacity` may not know of."""
        self._held: set[Lease] = set()
        self._urgent: dict[Lease, int] = {}
        """The sequences of each held job that is urgent."""
        self._image_bytes: dict[Lease, int] = {}
        """Of each held job that has images."""
        self._unsent: list[Event] = []
        self._unsaved: dict[Lease, Checkpoint] = {}
        self._too_large_to_save: set[Lease] = set()
        self._closed = False
        self._is_connected = True

    def start(self) -> None:
        for loop in (self._poll_forever, self._report_forever):
            threading.Thread(target=self._run, args=[loop], name=loop.__name__, daemon=True).start()

    def update(self, capacity: int | None, **state: Any) -> None:
        """Give the back end's free capacity in sequences, and change fields of the worker's state.

        The capacity must count every job that has been taken from `inbox`.
        """
        with self._changed:
            self._capacity = capacity
            if self.inbox.empty():
                self._unread = 0
            self._state = self._state.model_copy(update=state)
            if self._must_poll():
                self._changed.notify_all()

    def deliver(self, events: list[Event]) -> None:
        if events:
            with self._changed:
                self._unsent += events
                self._changed.notify_all()

    def save(self, checkpoints: list[Checkpoint]) -> None:
        """Through an outage, only each job's newest is kept."""
        with self._changed:
            self._unsaved.update({each.lease: each for each in checkpoints})
            self._changed.notify_all()

    def start_over(self, error: str | None, timeout: float) -> None:
        """Deliver what is finished, hand back the rest, and be `loading` again."""
        self._flush(timeout)
        with self._changed:
            self.update(None, status="loading", error=error, epoch=self._state.epoch + 1)
            self._held.clear()
            self._urgent.clear()
            self._image_bytes.clear()
            self._too_large_to_save.clear()
            while not self.inbox.empty():
                self.inbox.get()
        # The long poll in flight would delay this. If this fails, the next poll has it too.
        with suppress(InferqError):
            self._client.poll(Poll(state=self._state))

    def close(
        self, status: Literal["stopped", "failed"], error: str | None, timeout: float
    ) -> None:
        """Deliver what is finished and hand back the rest, trying for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        self.update(None, status="draining")
        self._flush(timeout)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        state = self._state.model_copy(update={"status": status, "error": error})
        while True:
            try:
                self._client.poll(Poll(state=state, held=list(self._held)))
                return
            except InferqError as failure:
                if time.monotonic() > deadline or not self._held:
                    logger.warning("Leaving without the coordinator knowing: {}", failure)
                    return
                time.sleep(0.2)

    def _flush(self, timeout: float) -> None:
        self.update(None)
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._unsent or self._unsaved), timeout)

    def _want(self) -> int:
        if sum(self._image_bytes.values()) >= MAX_HELD_IMAGE_BYTES:
            return 0
        most = MAX_HELD_JOBS - URGENT_RESERVE - len(self._held)
        return max(0, min((self._capacity or 0) - self._unread, most))

    def _reserved(self) -> int:
        return 0 if self._capacity is None else max(0, URGENT_RESERVE - sum(self._urgent.values()))

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except InferqError as refusal:
            self._on_break(refusal)
        except Exception as error:
            logger.exception("The session with the coordinator broke down")
            self._on_break(InferqError(f"{type(error).__name__}: {error}"))

    def _poll_forever(self) -> None:
        while instruction := self._retry(self._poll):
            self.lease_seconds = instruction.lease_seconds
            is_leaving = instruction.message == "break"
            if is_leaving:
                self._on_break(None)
            with self._changed:
                # A full worker cannot long-poll: it could not cut that short when capacity appears.
                pause = _URGENT_POLL_SECONDS if self._reserved() else _HEARTBEAT_SECONDS
                wake = (lambda: False) if is_leaving else self._must_poll
                self._changed.wait_for(wake, min(pause, instruction.lease_seconds / 3))

    def _must_poll(self) -> bool:
        """Whether it wants jobs, or has more to say than new values of its details."""
        now, sent = self._state, self._sent
        return (
            self._want() > 0
            or (self._reserved() > 0 and not sent.reserved)
            or (now.status, now.details.keys()) != (sent.status, sent.details.keys())
        )

    def _poll(self) -> Instruction:
        with self._changed:
            want, reserved = self._want(), self._reserved()
            state = self._sent = self._state.model_copy(update={"reserved": reserved})
            wait = MAX_POLL_SECONDS if want else 0
            poll = Poll(state=state, held=list(self._held), want=want + reserved, wait=wait)
        instruction = self._client.poll(poll)
        with self._changed:
            # What was leased to an earlier epoch has been returned with it.
            if not self._closed and poll.state.epoch == self._state.epoch:
                self._drop(instruction.dropped)
                for job in instruction.jobs:
                    if job.lease not in self._held:
                        self._take(job)
        return instruction

    def _take(self, job: Assignment) -> None:
        sequences = endpoint_at(job.url).count_sequences(job.body)
        self._held.add(job.lease)
        self._unread += sequences
        if job.urgent:
            self._urgent[job.lease] = sequences
        if urls := image_urls(job.body):
            self._image_bytes[job.lease] = sum(map(len, urls))
        self.inbox.put(job)

    def _report_forever(self) -> None:
        while self._retry(self._report):
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._unsaved or self._closed)
                self._changed.wait_for(self._must_report, _GATHER_SECONDS)

    def _must_report(self) -> bool:
        """Whether someone waits for what is unsent, or no more can join it."""
        return (
            self._capacity is None
            or bool(self._unsaved)
            or len(self._unsent) >= min(len(self._held), _EVENTS_A_REPORT)
            or any(
                isinstance(each, Progress) or each.lease in self._urgent for each in self._unsent
            )
        )

    def _report(self) -> bool:
        with self._changed:
            events = self._unsent[:_EVENTS_A_REPORT]
            checkpoints = list(self._unsaved.values())
        if events:
            self._send(events)
        if fitting := [each for each in checkpoints if each.lease not in self._too_large_to_save]:
            self._send_checkpoints(fitting)
        with self._changed:
            del self._unsent[: len(events)]
            for checkpoint in checkpoints:
                if self._unsaved.get(checkpoint.lease) is checkpoint:
                    del self._unsaved[checkpoint.lease]
            self._changed.notify_all()
        return True

    def _send(self, events: list[Event]) -> None:
        outcomes = [event for event in events if isinstance(event, Outcome)]
        progress = [event for event in events if isinstance(event, Progress)]
        try:
            receipt = self._client.report(Report(outcomes=outcomes, progress=progress))
        except InvalidRequest as refusal:
            # Most likely too large. Find the event at fault, and let its job fail alone.
            if len(events) > 1:
                self._send(events[: len(events) // 2])
                self._send(events[len(events) // 2 :])
            elif outcomes and outcomes[0].error:
                raise
            else:
                error = InvalidRequest(f"The reply could not be stored: {refusal.message}")
                self._send([Outcome.failure(events[0].lease, error)])
            return
        with self._changed:
            self._drop(receipt.dropped + [outcome.lease for outcome in outcomes])

    def _send_checkpoints(self, checkpoints: list[Checkpoint]) -> None:
        try:
            self._client.report(Report(checkpoints=checkpoints))
        except TooLarge:
            if len(checkpoints) > 1:
                self._send_checkpoints(checkpoints[: len(checkpoints) // 2])
                self._send_checkpoints(checkpoints[len(checkpoints) // 2 :])
                return
            # Its later ones would be larger still. Without them, work is only repeated.
            with self._changed:
                self._too_large_to_save |= self._held & {checkpoints[0].lease}

    def _drop(self, leases: list[Lease]) -> None:
        for lease in self._held.intersection(leases):
            self._held.remove(lease)
            self._urgent.pop(lease, None)
            self._image_bytes.pop(lease, None)
            self._too_large_to_save.discard(lease)
            self.inbox.put(lease)

    def _retry(self, call: Callable[[], Reply]) -> Reply | None:
        """Repeat a call through an outage. Gives `None` once the session is closed."""
        pauses = _BACKOFF.pauses()
        while not self._closed:
            try:
                reply = call()
            except InvalidRequest:
                raise
            except (Unreachable, ApiError) as failure:
                if self._is_connected and not self._closed:
                    logger.warning("{} Trying again until it answers.", failure)
                self._is_connected = False
                # A coordinator that is back waits for one lease, so the next try must come sooner.
                time.sleep(min(next(pauses), self.lease_seconds / 4))
            else:
                self._is_connected = True
                return reply
        return None
