"""Polls the database for changes that no event has told of, for as long as any request waits."""

import asyncio
from collections.abc import Callable

from loguru import logger

from coordinator.events.waiters import OUTAGE_SECONDS
from coordinator.store import Events
from coordinator.store.changes import Watchlist
from inferq.protocol.errors import Unavailable

POLL_SECONDS = 0.2


async def poll_database(
    watchlist: Callable[[], Watchlist],
    find_changes: Callable[[Watchlist], Events],
    wake: Callable[[Events], None],
) -> None:
    loop = asyncio.get_running_loop()
    answered_at = loop.time()
    while True:
        await asyncio.sleep(POLL_SECONDS)
        watched = watchlist()
        if not (watched.jobs or watched.batches or watched.workers):
            return
        try:
            wake(await asyncio.to_thread(find_changes, watched))
            answered_at = loop.time()
        except Exception as error:
            if not isinstance(error, Unavailable):
                logger.exception("Polling the database failed, and will be tried again.")
            if loop.time() - answered_at > OUTAGE_SECONDS:
                # Once woken, callers read the store themselves, and so learn of the outage.
                wake(Events(ended_jobs=set(watched.jobs)))
