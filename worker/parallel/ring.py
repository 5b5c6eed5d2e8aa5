"""One stage's place in a pipeline: a link from the stage before, and one to the stage after.

The last stage's link leads back to the first. The last stage schedules and samples, so what goes
back is only the next step's tokens, and no logits ever cross a network.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from worker.parallel.link import Link

ROLL_CALL = b"roll call"
_GOODBYE = b"goodbye"


class RingBroken(Exception):
    def __init__(self, reason: str, orderly: bool = False) -> None:
        super().__init__(reason)
        self.orderly = orderly
        """A stage was told to stop, so no job is to blame."""


class Ring:
    """When a stage closes its ring, the next one's breaks, and so on until all know."""

    def __init__(self, before: Link, after: Link, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread whenever `has_news` has become true."""
        self.ended = threading.Event()
        self._before = before
        self._after = after
        self._wake = wake
        self._arrived: SimpleQueue[bytes | RingBroken] = SimpleQueue()
        self._broken: RingBroken | None = None
        self._sending = threading.Lock()
        self._said_goodbye = False
        # Always reading, so that no stage's `send` waits for another's step. The steps in
        # flight bound what can pile up.
        threading.Thread(target=self._read, name="ring", daemon=True).start()

    @property
    def has_news(self) -> bool:
        return self._broken is not None or not self._arrived.empty()

    def check(self) -> None:
        if self._broken:
            raise self._broken

    def send(self, frame: bytes) -> None:
        """A failure is left for `receive` to raise: a goodbye may be on its way round."""
        try:
            self._send(frame)
        except OSError as error:
            broken = RingBroken(f"The link to the next stage failed: {error}")
            timer = threading.Timer(5, self.fail, [broken])
            timer.daemon = True
            timer.start()

    def receive(self) -> bytes:
        self.check()
        frame = self._arrived.get()
        if isinstance(frame, RingBroken):
            raise frame
        return frame

    def fail(self, broken: RingBroken) -> None:
        """From any thread. The first reason stands."""
        if self._broken:
            return
        self._broken = broken
        self.ended.set()
        self._arrived.put(broken)
        self._wake()
        if not broken.orderly:
            self._after.close()  # A `send` may be stuck on a stage that is frozen.

    def close(self, orderly: bool) -> None:
        self._broken = self._broken or RingBroken("This stage has left.", orderly)
        self.ended.set()
        if orderly:
            with suppress(OSError):
                self._send(_GOODBYE)
        self._after.close()
        self._before.close()

    def _send(self, frame: bytes) -> None:
        with self._sending:
            if not self._said_goodbye:  # The next stage reads nothing after it.
                self._said_goodbye = frame == _GOODBYE
                self._after.send(frame)

    def _read(self) -> None:
        try:
            while (frame := self._before.receive()) != _GOODBYE:
                self._arrived.put(frame)
                self._wake()
            self.fail(RingBroken("A stage has left the pipeline.", orderly=True))
            # A step may keep the main thread for longer than the other stages wait for a goodbye.
            self._send(_GOODBYE)
        except OSError as error:
            self.fail(RingBroken(f"A stage of the pipeline was lost: {error}"))
