"""A whole coordinator in this process: the store, its chores and the HTTP API."""

import math
import os
import socket
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import uvicorn

from coordinator.api.app import create_app
from coordinator.api.wakeups import Wakeups
from coordinator.chores import Chores
from coordinator.protocol.errors import InferqError
from coordinator.store import Store, sqlite_url

__all__ = ["Coordinator", "Settings"]

# Longer than clients keep an idle connection, so that none is closed as a request sets out on it.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 3
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 5000
    """0 takes a free port."""
    data_dir: Path
    database_url: str | None = None
    """By default, a SQLite file in `data_dir`."""
    lease_seconds: float = 30
    expected_models: tuple[str, ...] = ()
    """Models whose workers are on their way: they are listed, and callers wait for them."""

    def __post_init__(self) -> None:
        if not self.host:  # To a socket, this would mean every interface.
            raise InferqError("The host must not be empty.")
        if not 0 <= self.port <= 65535:
            raise InferqError(f"The port must be between 0 and 65535, not {self.port}.")
        if not 0 < self.lease_seconds < math.inf:
            raise InferqError(f"A lease must last a positive time, not {self.lease_seconds} s.")


class Coordinator:
    """Serves on background threads from entry to exit. Signals are left to the caller."""

    url: str
    """Where this machine reaches the coordinator. Set on entry."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __enter__(self) -> Self:
        settings = self.settings
        with ExitStack() as stack:
            # The port comes first, so that a second coordinator started by mistake changes nothing.
            listener = stack.enter_context(_listen(settings.host, settings.port))
            self.url = _url_of(listener)

            database_url = settings.database_url or sqlite_url(settings.data_dir)
            store = Store.open(
                database_url,
                lease_seconds=settings.lease_seconds,
                expected_models=settings.expected_models,
            )
            stack.callback(store.close)
            wakeups = Wakeups()
            store.subscribe(wakeups.deliver)

            chores = Chores(store)
            chores.start()
            stack.callback(chores.stop)

            server = _HttpServer(store, wakeups, listener)
            stack.callback(server.stop)
            server.wait_until_serving()
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()


class _HttpServer:
    """uvicorn on a thread of its own."""

    def __init__(self, store: Store, wakeups: Wakeups, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(store, wakeups),
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._wakeups = wakeups
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="inferq-http", daemon=True
        )
        self._thread.start()

    def wait_until_serving(self) -> None:
        while not self._server.started:
            self._thread.join(0.005)
            if not self._thread.is_alive():
                raise InferqError("The coordinator's HTTP server failed to start.")

    def stop(self) -> None:
        self._server.should_exit = True
        self._wakeups.close()
        self._thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise InferqError(f"Cannot listen on {host!r}: no such host.") from error
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InferqError(f"Cannot listen on {host} port {port}: {reason}.") from error


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
