"""What routes are given to work with."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Annotated, TypeVar, TypeVarTuple

from fastapi import Depends, Request

from coordinator.api.wakeups import Wakeups
from coordinator.store import Store

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Services:
    store: Store
    wakeups: Wakeups
    worker_threads: Executor

    async def for_worker(
        self, call: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call the store on threads kept for workers, so that no rush of users costs a lease."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.worker_threads, call, *arguments)


async def _services(request: Request) -> Services:
    services: Services = request.state.services
    return services


Injected = Annotated[Services, Depends(_services)]
