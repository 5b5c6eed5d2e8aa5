"""A whole coordinator in this process: the store, its chores and the HTTP API."""

import importlib.util
import math
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import uvicorn
from fastapi import FastAPI

from coordinator.api.app import create_app
from coordinator.api.http.access import PrivateAccess, check_exposure
from coordinator.chores import Chores
from coordinator.chores.addresses import Addresses
from coordinator.chores.runner import ChoreStep
from coordinator.chores.webhooks import WebhookSender, signing_key
from coordinator.events.wakeups import Wakeups
from coordinator.launchers.config import read_config
from coordinator.launchers.orphan_reaper import OrphanReaper
from coordinator.launchers.service import Launchers
from coordinator.store import Store, sqlite_url
from coordinator.store.batches.retention import Retention
from coordinator.store.batches.webhooks import Webhooks
from coordinator.store.changes import find_changes
from coordinator.threads import on_thread
from inferq.protocol.errors import InferqError

__all__ = ["Coordinator", "Settings", "chores_process"]

# Longer than clients keep an idle connection, so that none is closed as a request sets out on it.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 3
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 5000
    """0 takes a free port."""
    allow_no_keys: bool = False
    """Serve beyond loopback even though no API key exists."""
    private_key: str | None = field(default=None, repr=False)
    """If given, only its holder and this process's own workers are let in.

    No other process may then use the database.
    """
    data_dir: Path
    database_url: str | None = field(default=None, repr=False)
    """By default, a SQLite file in `data_dir`."""
    redis_url: str | None = field(default=None, repr=False)
    lease_seconds: float = 30
    expected_models: tuple[str, ...] = ()
    """Models whose workers are on their way: they are listed, and callers wait for them."""
    webhook_url: str | None = field(default=None, repr=False)
    """Is told of the end of every batch."""
    webhook_allow: tuple[str, ...] = ()
    """The addresses under which a batch may name its own `metadata.webhook_url`."""
    webhook_secret: str | None = field(default=None, repr=False)
    retention_seconds: float | None = None
    """How long what has ended is kept. By default, for ever."""
    launchers: Path | None = None
    """The TOML file that says which workers to start on demand."""

    def __post_init__(self) -> None:
        if not self.host:  # To a socket, this would mean every interface.
            raise InferqError("The host must not be empty.")
        if not 0 <= self.port <= 65535:
            raise InferqError(f"The port must be between 0 and 65535, not {self.port}.")
        if not 0 < self.lease_seconds < math.inf:
            raise InferqError(f"A lease must last a positive time, not {self.lease_seconds} s.")
        if self.retention_seconds is not None and not 1 <= self.retention_seconds < math.inf:
            raise InferqError("Retention must last a second at least.")
        if Addresses(self.webhook_url, self.webhook_allow):
            signing_key(self.webhook_secret)
        if self.redis_url:
            _check_redis(self.redis_url)


class Coordinator:
    """Serves on background threads from entry to exit. Signals are left to the caller."""

    url: str
    """Where this machine reaches the coordinator. Set on entry."""
    store: Store
    """Open from entry to exit."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __enter__(self) -> Self:
        settings = self.settings
        with ExitStack() as stack:
            # The port comes first, so that a second coordinator started by mistake changes nothing.
            listener = stack.enter_context(_listen(settings.host, settings.port))
            self.url = _url_of(listener)
            config = settings.launchers and read_config(settings.launchers, self.url)

            database_url = settings.database_url or sqlite_url(settings.data_dir)
            store = self.store = Store.open(
                database_url,
                lease_seconds=settings.lease_seconds,
                expected_models=settings.expected_models,
            )
            stack.callback(store.close)
            check_exposure(store, settings.host, settings.allow_no_keys)
            # A private coordinator need not look for other processes' writes. Each look would also
            # interrupt a thread of the worker on the same cores, for which the others then wait.
            is_private = settings.private_key is not None
            wakeups = Wakeups(None if is_private else partial(find_changes, store.database))
            store.subscribe(wakeups.deliver)
            addresses = Addresses(settings.webhook_url, settings.webhook_allow)
            app = create_app(
                store, wakeups, addresses, host=settings.host, allow_no_keys=settings.allow_no_keys
            )
            if settings.private_key:
                app.add_middleware(PrivateAccess, settings.private_key)

            launchers = config and Launchers(store, config, settings.data_dir, _secrets(settings))
            hand_over = _use_redis(stack, store, wakeups, settings.redis_url)
            own_chores = _own_chores(stack, store, addresses, settings)
            chores = Chores(store, own_chores, hand_over, math.inf if is_private else 1.0)
            stack.enter_context(chores.running())
            stack.enter_context(_serve_http(app, wakeups, listener))
            if launchers:  # Last, so that its workers have a server to hand their work back to.
                stack.enter_context(launchers.running())
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()


@contextmanager
def chores_process(database_url: str, redis_url: str) -> Iterator[None]:
    """Do the chores of the coordinators that share this database and Redis, on a thread."""
    _check_redis(redis_url)
    from coordinator.chores.remote import ChoresProcess
    from coordinator.events.redis_events import RedisEvents

    with (
        Store.open(database_url) as store,
        RedisEvents(store, redis_url).running(),
        ChoresProcess(store, redis_url).running(),
    ):
        yield


def _secrets(settings: Settings) -> list[str | None]:
    urls = [settings.database_url, settings.redis_url, settings.webhook_url]
    passwords = [unquote(each) for url in urls for each in re.findall(r"//.*?:(.*)@", url or "")]
    return [*urls, *passwords, settings.webhook_secret, settings.private_key]


def _check_redis(url: str) -> None:
    if not all(map(importlib.util.find_spec, ("redis", "rq"))):
        raise InferqError("--redis-url needs more packages: pip install 'inferq[redis]'.")
    from coordinator.events.redis_events import connect

    connect(url).close()


def _use_redis(
    stack: ExitStack, store: Store, wakeups: Wakeups, url: str | None
) -> Callable[[], bool]:
    """Returns a call that offers the chores to `inferq chores`, and says whether one is running."""
    if not url:
        return lambda: False
    from coordinator.chores.remote import ChoresQueue
    from coordinator.events.redis_events import RedisEvents

    stack.enter_context(RedisEvents(store, url, wakeups.deliver).running())
    queue = ChoresQueue(store, url)
    stack.callback(queue.redis.close)
    return queue.hand_over


def _own_chores(
    stack: ExitStack, store: Store, addresses: Addresses, settings: Settings
) -> list[ChoreStep]:
    """The chores that follow from this coordinator's settings, and the one about launches."""
    steps: list[ChoreStep] = []
    if addresses:
        webhooks = Webhooks(store.database, addresses.of)
        sender = WebhookSender(webhooks, addresses, signing_key(settings.webhook_secret))
        stack.enter_context(sender.running())
        steps.append(webhooks.find_ended_batches)
    if settings.retention_seconds is not None:
        steps.append(Retention(store.database, settings.retention_seconds).step)
    # Retention runs only once every ended batch has its webhook queued, or one could go unsent.
    return [lambda: any(step() for step in steps), OrphanReaper(store).step]


@contextmanager
def _serve_http(app: FastAPI, wakeups: Wakeups, listener: socket.socket) -> Iterator[None]:
    """uvicorn on a thread of its own. It is serving by the time that this is entered."""
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)

    def stop() -> None:
        server.should_exit = True
        wakeups.close()

    with on_thread("inferq-http", partial(server.run, [listener]), stop) as thread:
        while not server.started:
            thread.join(0.005)
            if not thread.is_alive():
                raise InferqError("The coordinator's HTTP server failed to start.")
        yield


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
