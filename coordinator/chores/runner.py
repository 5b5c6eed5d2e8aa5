"""Runs the chores on a thread of the coordinator."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from loguru import logger

from coordinator.chores.ingest import ingest_batches
from coordinator.store import Events, Store
from coordinator.threads import on_thread
from inferq.protocol.errors import Unavailable

ChoreStep = Callable[[], bool]
"""Does a bounded part of a chore, and says whether there may be more."""


def common_steps(store: Store) -> list[ChoreStep]:
    """The chores that depend on no coordinator's settings, so that any process can do them."""
    return [
        partial(ingest_batches, store),
        store.maintenance.expire_batches,
        store.maintenance.close_batches,
        store.maintenance.refuse_unservable,
        store.maintenance.discard_lines,
        store.maintenance.expire_files,
        store.maintenance.purge_files,
        store.stages.forget_departed,
        store.link_buffer.forget_dissolved,
    ]


def attempt(step: ChoreStep) -> bool | None:
    """None if the step failed."""
    try:
        return step()
    except Unavailable as error:
        logger.warning("A chore will be tried again. {}", error.message)
    except Exception:
        logger.exception("A chore failed, and will be tried again.")
    return None


class Chores:
    """Runs the chores round-robin, one bounded step each, so that a huge batch holds up none."""

    def __init__(
        self,
        store: Store,
        own_steps: Sequence[ChoreStep] = (),
        hand_over: Callable[[], bool] = lambda: False,
        longest_pause: float = 1.0,
    ) -> None:
        """`hand_over` offers the common steps to another process, and says whether one is on it."""
        self._own_steps = [
            store.maintenance.reclaim_leases,
            store.statistics.add_up,
            store.statistics.sample,
            *own_steps,
        ]
        self._all_steps = [*self._own_steps, *common_steps(store)]
        self._hand_over = hand_over
        self._idle_seconds = min(longest_pause, store.lease_seconds / 4)
        self._woken = threading.Event()
        self._stopping = threading.Event()
        store.subscribe(self._on_events)

    def running(self) -> AbstractContextManager[object]:
        """The exit waits for the round in hand. What is left is done after the next start."""
        return on_thread("chores", self._run, self._stop)

    def catch_up(self) -> None:
        """Do all that is due, on the calling thread, and let any failure through."""
        while sum(step() for step in self._all_steps):
            pass

    def _stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def _on_events(self, events: Events) -> None:
        if events.chores:
            self._woken.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            steps = self._own_steps if attempt(self._hand_over) else self._all_steps
            if True not in [attempt(step) for step in steps]:
                self._woken.wait(self._idle_seconds)
            self._woken.clear()  # The round that follows answers every event so far.
