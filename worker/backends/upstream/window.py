"""How many requests the server is given at once.

Most servers queue what they cannot run and never say 429. So the window follows the time that a
token takes, beside refusals: batching raises that time slowly, and queueing in proportion.
"""

import asyncio
import heapq
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

FIRST_LIMIT = 8
MAX_LIMIT = 512
_KEEPING_UP, _QUEUEING = 3, 6
"""Times the best pace."""
_PAUSE_SECONDS = (0.05, 5.0)

Place = tuple[bool, int]
"""The lowest goes first."""


class Window:
    def __init__(self) -> None:
        self.limit = FIRST_LIMIT
        self.running = 0
        self.round = 0
        """A change of limit starts a round, and only the requests sent in it can judge it."""
        self.paused_until = 0.0
        self._waiting: list[tuple[Place, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._doubling = True
        self._was_full = False
        self._pause = _PAUSE_SECONDS[0]
        self._best_pace = math.inf
        self._replies, self._seconds, self._tokens = 0, 0.0, 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self.paused_until

    @asynccontextmanager
    async def slot(self, place: Place) -> AsyncIterator[int]:
        """Wait for a turn, which gives the round."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (place, next(self._arrivals), turn))
        self.admit()
        try:
            await turn
            yield self.round
        finally:
            self.running -= not turn.cancelled()
            self.admit()

    def admit(self) -> None:
        while self._waiting and self.running < self.limit and not self.paused:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                turn.set_result(None)
                self.running += 1
        self._was_full |= self.running >= self.limit

    def succeeded(self, round: int, seconds: float, tokens: float) -> None:
        self._pause = _PAUSE_SECONDS[0]
        if round != self.round:
            return
        self._replies += 1
        self._seconds += seconds
        self._tokens += max(1, tokens)
        if self._replies >= max(4, self.limit // 2):
            self._resize(self._judge(self._seconds / self._tokens))

    def refused(self, round: int, retry_after: float | None) -> None:
        """The server said that it is full."""
        self._hold(self._pause if retry_after is None else retry_after)
        if round == self.round:
            self._pause = min(2 * self._pause, _PAUSE_SECONDS[1])
            self._doubling = False
            self._resize(self.limit // 2)

    def failed(self, round: int, retry_after: float | None) -> None:
        """The fault may be the request's own, so the window gives way less."""
        self._hold(retry_after or 0)
        if round == self.round:
            self._resize(self.limit * 3 // 4)

    def _judge(self, pace: float) -> int:
        if not self._was_full:
            return self.limit
        # A small window that is slow shows that the work has changed, and not that it queues.
        self._best_pace = pace if self.limit <= FIRST_LIMIT else min(pace, self._best_pace)
        if pace <= _KEEPING_UP * self._best_pace:
            return self.limit + (self.limit if self._doubling else max(1, self.limit // 4))
        if pace > _QUEUEING * self._best_pace:
            return max(FIRST_LIMIT, self.limit * 3 // 4)
        return self.limit

    def _hold(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, time.monotonic() + seconds)

    def _resize(self, limit: int) -> None:
        self.limit = min(max(1, limit), MAX_LIMIT)
        self.round += 1
        self._was_full = False
        self._replies, self._seconds, self._tokens = 0, 0.0, 0.0
