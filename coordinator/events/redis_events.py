"""Carries events between processes over Redis's pub/sub. Polling makes up for any that are lost."""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

import orjson
from loguru import logger
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from coordinator.store import Chunks, Events, Store
from coordinator.threads import on_thread
from inferq.protocol.errors import InferqError
from inferq.protocol.work import Lease

MAX_OUTBOX_BYTES = 16 * 2**20
RETRY_SECONDS = 0.5
_TIMEOUT_SECONDS = 2.0


def connect(url: str, timeout: float = _TIMEOUT_SECONDS) -> Redis:
    """A client that fails fast. It connects when it is first used."""
    try:
        client: Redis = Redis.from_url(
            url,
            socket_timeout=timeout,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            socket_keepalive=True,
            retry=Retry(NoBackoff(), 0),
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses options that it does not know
    except (ValueError, TypeError, RedisError):
        # The library's own message can quote a part of the password.
        raise InferqError(
            "The Redis URL must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or its rediss:// or"
            " unix:// form, with any punctuation in the password percent-encoded."
        ) from None
    return client


def namespace(store: Store) -> str:
    """Starts the name of every key and channel. Pub/sub ignores Redis's database numbers."""
    return f"inferq-{store.database.installation_id()}"


class RedisEvents:
    """While running, publishes the store's events and passes others' to `deliver`."""

    def __init__(
        self, store: Store, url: str, deliver: Callable[[Events], None] | None = None
    ) -> None:
        self._redis = connect(url)
        self._channel = f"{namespace(store)}:news"  # Released processes listen on this name.
        self._sender = secrets.token_hex(8)
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._outbox_changed = threading.Condition()
        self._stopping = threading.Event()
        self._deliver = deliver
        store.subscribe(self.publish)

    @contextmanager
    def running(self) -> Iterator[Self]:
        with self._redis, ExitStack() as stack:
            stack.enter_context(on_thread("inferq-redis-pub", self._send_outbox, self._stop))
            if self._deliver:
                listen = partial(self._listen, self._deliver)
                stack.enter_context(on_thread("inferq-redis-sub", listen, self._stop))
            yield self

    def publish(self, events: Events) -> None:
        """Never waits for Redis: events that find the outbox full are dropped."""
        message = encode(events, self._sender)
        with self._outbox_changed:
            if self._outbox_bytes + len(message) <= MAX_OUTBOX_BYTES:
                self._outbox.append(message)
                self._outbox_bytes += len(message)
                self._outbox_changed.notify()

    def _stop(self) -> None:
        with self._outbox_changed:
            self._stopping.set()
            self._outbox_changed.notify()

    def _send_outbox(self) -> None:
        while True:
            with self._outbox_changed:
                self._outbox_changed.wait_for(lambda: self._outbox or self._stopping.is_set())
                messages, self._outbox, self._outbox_bytes = self._outbox, deque(), 0
            if not messages:
                return
            pipeline = self._redis.pipeline(transaction=False)
            for message in messages:
                pipeline.publish(self._channel, message)
            try:
                pipeline.execute()
            except (RedisError, OSError):
                if self._stopping.wait(RETRY_SECONDS):
                    return

    def _listen(self, deliver: Callable[[Events], None]) -> None:
        warned = False
        while not self._stopping.is_set():
            try:
                with self._redis.pubsub() as subscription:
                    subscription.subscribe(self._channel)
                    while not self._stopping.is_set():
                        message = subscription.get_message(timeout=0.2)
                        if message and message["type"] == "message":
                            self._receive(message["data"], deliver)
                        elif message and warned:
                            logger.info("Redis is back.")
                            warned = False
            except (RedisError, OSError) as error:
                if not warned:
                    logger.warning("Working without Redis until it answers. {}", error)
                warned = True
                self._stopping.wait(RETRY_SECONDS)

    def _receive(self, message: bytes, deliver: Callable[[Events], None]) -> None:
        try:
            sender, events = decode(message)
        except (ValueError, TypeError, KeyError, AttributeError):
            logger.warning("A message on the Redis channel {} is not an event.", self._channel)
        else:
            if sender != self._sender:
                deliver(events)


def encode(events: Events, sender: str) -> bytes:
    progress = [
        [*chunks.lease, chunks.first, [chunk.decode() for chunk in chunks.encoded]]
        for chunks in events.progress
    ]
    return orjson.dumps(vars(events) | {"progress": progress, "from": sender}, default=list)


def decode(message: bytes) -> tuple[str, Events]:
    fields = orjson.loads(message)
    return fields["from"], Events(
        ended_jobs=set(fields["ended_jobs"]),
        returned_jobs=set(fields["returned_jobs"]),
        progress=[
            Chunks(Lease(job, attempt), first, [chunk.encode() for chunk in chunks])
            for job, attempt, first, chunks in fields["progress"]
        ],
        new_jobs=Counter(fields["new_jobs"]),
        workers=set(fields["workers"]),
        links=set(fields.get("links", ())),
        ended_batches=set(fields.get("ended_batches", ())),
        chores=fields["chores"],
    )
