"""Reads a job or a batch, after waiting a while for it to end."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from fastapi.concurrency import run_in_threadpool

from coordinator.events.waiters import Waiter
from coordinator.store import Store
from coordinator.store.wait_reasons import explain
from inferq.protocol.records import Batch, Job

_Record = TypeVar("_Record", Job, Batch)


async def ended_or_explained(
    store: Store, get: Callable[[], _Record], ending: AbstractContextManager[Waiter], wait: float
) -> _Record:
    """`ending` is entered before the first read, so that no end can slip between the two."""
    deadline = asyncio.get_running_loop().time() + wait
    if wait:
        with ending as waiter:
            record = await run_in_threadpool(get)
            if record.ended:
                return record
            await waiter.wait(deadline)

    def explained() -> _Record:
        record = get()
        explain(store, [record])
        return record

    return await run_in_threadpool(explained)
