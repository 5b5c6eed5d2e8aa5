"""The requests that wait in this process, and which of them each event wakes.

A request must register before it first reads the store, or it would miss an event that comes
between that read and its wait.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice
from typing import Generic, TypeVar

from starlette.types import Receive

from coordinator.events.polled_events import poll_database
from coordinator.events.waiters import StreamWaiter, Waiter
from coordinator.store import Events
from coordinator.store.changes import Watchlist
from inferq.protocol.work import Poll

_Key = TypeVar("_Key", bound=Hashable)
_Waiter = TypeVar("_Waiter", bound=Waiter)


class _WaiterGroups(Generic[_Key, _Waiter]):
    """Waiters by key, each group in order of arrival."""

    def __init__(self) -> None:
        self.by_key: dict[_Key, dict[_Waiter, None]] = {}

    def __getitem__(self, key: _Key) -> Iterator[_Waiter]:
        return iter(self.by_key.get(key, ()))

    @contextmanager
    def join(self, key: _Key, waiter: _Waiter) -> Iterator[None]:
        group = self.by_key.setdefault(key, {})
        group[waiter] = None
        try:
            yield
        finally:
            del group[waiter]
            if not group:
                del self.by_key[key]


class Wakeups:
    """`deliver` and `close` may be called on any thread; the rest belongs to the event loop."""

    def __init__(self, find_changes: Callable[[Watchlist], Events] | None) -> None:
        """With no `find_changes`, every event must come through `deliver`."""
        self._find_changes = find_changes
        self._polling: asyncio.Task[None] | None = None
        self._waiters: set[Waiter] = set()
        self._lease_counts: dict[Waiter, int] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self.closed = False
        self._by_job = _WaiterGroups[str, Waiter]()
        self._by_batch = _WaiterGroups[str, Waiter]()
        self._by_stream = _WaiterGroups[str, StreamWaiter]()
        self._by_worker = _WaiterGroups[str, Waiter]()
        self._by_link = _WaiterGroups[str, Waiter]()
        self._idle = _WaiterGroups[tuple[str, frozenset[str]], Waiter]()

    def deliver(self, events: Events) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self._loop.call_soon_threadsafe(self._wake, events)

    def close(self) -> None:
        """Dismiss every waiter, present and future."""
        self.closed = True
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._dismiss_all)

    @contextmanager
    def for_job(self, job_id: str, receive: Receive) -> Iterator[Waiter]:
        """A waiter that is woken when the job ends."""
        with self._register(Waiter(receive)) as waiter, self._by_job.join(job_id, waiter):
            yield waiter

    @contextmanager
    def for_batch(self, batch_id: str, receive: Receive) -> Iterator[Waiter]:
        """A waiter that is woken when the batch ends."""
        with self._register(Waiter(receive)) as waiter, self._by_batch.join(batch_id, waiter):
            yield waiter

    @contextmanager
    def for_stream(self, job_id: str, receive: Receive) -> Iterator[StreamWaiter]:
        """A waiter that is woken when the job has chunks, ends or goes back to its queue."""
        with self._register(StreamWaiter(receive)) as waiter, self._by_stream.join(job_id, waiter):
            yield waiter

    @contextmanager
    def for_link(self, name: str, receive: Receive) -> Iterator[Waiter]:
        """A waiter that is woken when a forwarded link has data. Polling does not cover links."""
        with self._register(Waiter(receive)) as waiter, self._by_link.join(name, waiter):
            yield waiter

    def for_layers(self, receive: Receive) -> AbstractContextManager[Waiter]:
        """A waiter that the layer broker wakes, registered only to be dismissed at shutdown."""
        return self._register(Waiter(receive))

    @contextmanager
    def for_poll(self, worker_id: str, poll: Poll, receive: Receive) -> Iterator[Waiter]:
        """A waiter that is woken by this worker's events or, if it wants work, by a new job."""
        # An earlier poll tells of a state that is past, and must not reach the store again.
        for earlier in self._by_worker[worker_id]:
            earlier.dismiss()
        with self._register(Waiter(receive)) as waiter, ExitStack() as stack:
            self._lease_counts[waiter] = len(set(poll.held))
            stack.callback(self._lease_counts.pop, waiter)
            stack.enter_context(self._by_worker.join(worker_id, waiter))
            if poll.want and poll.state.status == "ready":
                capabilities = frozenset(poll.state.capabilities)
                for model in set(poll.state.models):
                    stack.enter_context(self._idle.join((model, capabilities), waiter))
            yield waiter

    @contextmanager
    def _register(self, waiter: _Waiter) -> Iterator[_Waiter]:
        self._loop = asyncio.get_running_loop()
        if self._find_changes and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(
                poll_database(self._watchlist, self._find_changes, self._wake)
            )
        if self.closed:
            waiter.dismiss()
        self._waiters.add(waiter)
        try:
            yield waiter
        finally:
            self._waiters.remove(waiter)
            waiter.close()
            if waiter.woken_for is not None:  # It left without claiming, so the next one must.
                self._wake_idle_workers(Counter([waiter.woken_for]))

    def _watchlist(self) -> Watchlist:
        streamed = self._by_stream.by_key.items()
        polling = self._by_worker.by_key.items()
        return Watchlist(
            jobs=dict.fromkeys(self._by_job.by_key)
            | {job_id: waiter.attempt for job_id, group in streamed for waiter in group},
            workers={id: self._lease_counts[poll] for id, group in polling for poll in group},
            idle=list(self._idle.by_key),
            batches=list(self._by_batch.by_key),
        )

    def _wake(self, events: Events) -> None:
        for chunks in events.progress:
            for stream in self._by_stream[chunks.lease.job]:
                stream.collect(chunks)
        for groups, keys in (
            (self._by_job, events.ended_jobs),
            (self._by_batch, events.ended_batches),
            (self._by_stream, events.ended_jobs | events.returned_jobs),
            (self._by_worker, events.workers),
            (self._by_link, events.links),
        ):
            for key in keys:
                for waiter in groups[key]:
                    waiter.wake()
        self._wake_idle_workers(events.new_jobs)

    def _wake_idle_workers(self, new_jobs: Counter[str]) -> None:
        # An event does not say what the jobs need, so workers of each capability set are woken.
        for (model, _), group in self._idle.by_key.items():
            asleep = (waiter for waiter in group if waiter.woken_for is None)
            for waiter in list(islice(asleep, new_jobs[model])):
                group[waiter] = group.pop(waiter)  # Round robin, in case it cannot take the job.
                waiter.woken_for = model
                waiter.wake()

    def _dismiss_all(self) -> None:
        for waiter in self._waiters:
            waiter.dismiss()
