"""llama.cpp and vLLM as contenders. Neither takes any CPU time outside its own turn."""

import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import psutil

from benchmarks.contenders.peer import Peer
from benchmarks.contenders.timing import Timing
from benchmarks.workloads import WARM_UP_LINES, Body
from inferq.processes import ProcessTree
from worker.backends.engines.launch import HOST, listening

_POLL_SECONDS = 0.1
_LOG_LINES = 5


class Server:
    """It has loaded its model on return, and lasts as long as `stack`."""

    def __init__(self, command: list[str], stack: ExitStack) -> None:
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{HOST}:{port}"
        self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._tree = stack.enter_context(
            ProcessTree(listening(command)(port), self._log, os.environ)
        )
        while not self._is_ready():
            if self._tree.exit_code is not None:
                raise RuntimeError(f"The server has exited. From its log:\n{self._log_excerpt()}")
            time.sleep(_POLL_SECONDS)

    def get(self, route: str) -> httpx.Response:
        return httpx.get(self.url + route, trust_env=False)

    def suspend(self) -> None:
        self._signal(signal.SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.suspend()

    def _signal(self, number: signal.Signals) -> None:
        """The tree's root is left running, as it ends the others if the benchmark is killed."""
        for process in psutil.Process(self._tree.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self.get("/health").is_success
        return False

    def _log_excerpt(self) -> str:
        """Its errors too, as vLLM ends with pages of tracebacks that do not name the cause."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line for line in lines[:-_LOG_LINES] if re.search(r"[Ee]rror:", line)]
        return "\n".join(errors[:_LOG_LINES] + lines[-_LOG_LINES:])


@dataclass
class LlamaCpp:
    """It starts in a second or two, so each turn has a server of its own."""

    command: list[str]
    by_slot: bool = False
    """See `Peer.by_slot`."""
    dtype: str = field(default="", init=False)

    def time(self, bodies: list[Body]) -> Timing:
        with ExitStack() as stack:
            server = Server(self.command, stack)
            facts = server.get("/props").json()
            self.dtype = facts.get("model_ftype", "the GGUF's")
            slots = facts["total_slots"]
            # A request waits in the server for each slot, so that none stands empty.
            peer = Peer(server.url, self.dtype, 2 * slots, warm_up_lines=WARM_UP_LINES)
            if self.by_slot:
                peer = Peer(server.url, self.dtype, slots, warm_up_lines=slots, by_slot=True)
            return peer.time(bodies)


class Vllm:
    """It takes a minute to start and spins when idle, so it is suspended between its turns."""

    def __init__(self, command: list[str], dtype: str, stack: ExitStack) -> None:
        self.dtype = dtype
        self._server = Server(command, stack)
        self._server.suspend()

    def time(self, bodies: list[Body]) -> Timing:
        peer = Peer(self._server.url, self.dtype, len(bodies), warm_up_lines=WARM_UP_LINES)
        with self._server.resumed():
            return peer.time(bodies)
