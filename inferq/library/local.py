"""`inferq.local`: a coordinator and a worker that stay up for several runs."""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from inferq.client import Client
from inferq.environment import default_data_dir
from inferq.library.keywords import StrPath, WorkerKeywords, given_keywords, worker_options
from inferq.library.messages import python_messages
from inferq.protocol.errors import InferqError
from inferq.protocol.records import Batch, Model
from inferq.protocol.worker_options import WorkerOptions
from inferq.runs.child_coordinator import child_coordinator
from inferq.runs.progress import ProgressDisplay
from inferq.runs.targets import PrivateTarget, private_target
from inferq.runs.waiting import POLL_SECONDS

_SUPERVISE_SECONDS = 0.25


class LocalUrl(str):
    """An address with the key that it lets in, which is not part of its text."""

    api_key: str
    has_ended = False


@dataclass
class Local:
    """What a run needs to know of an `inferq.local` block."""

    url: LocalUrl
    options: WorkerOptions
    data_dir: Path
    failure: str | None = None
    """Why it has no worker any more."""


class LocalClient(Client):
    """The client of one run in an `inferq.local` block."""

    def __init__(self, local: Local) -> None:
        super().__init__(local.url, local.url.api_key)
        self._local = local
        self._unfinished: set[str] = set()

    def models(self) -> list[Model]:
        """A run asks before it sends anything, and would otherwise wait for another worker."""
        if self._local.failure:
            raise InferqError(self._local.failure)
        return super().models()

    def create_batch(self, *arguments: Any, **keywords: Any) -> Batch:
        batch = super().create_batch(*arguments, **keywords)
        self._unfinished.add(batch.id)
        return batch

    def batch(self, id: str, *, wait: float = 0) -> Batch:
        """Raises if the batch can never end, since no other worker will come."""
        batch = super().batch(id, wait=wait)
        if batch.ended:
            self._unfinished.discard(id)
        elif self._local.failure:
            raise InferqError(self._local.failure)
        return batch

    def close(self) -> None:
        """The batch of a run that was interrupted must not keep the worker from the next run."""
        with suppress(InferqError):
            for id in self._unfinished:
                self.cancel_batch(id)
        super().close()


_running: dict[str, Local] = {}


def find_local(url: str) -> Local | None:
    """The block of this process that gave the address, if it is still open."""
    if isinstance(url, LocalUrl) and url.has_ended:
        raise InferqError("The `with inferq.local(...)` block that gave this url has ended.")
    return _running.get(url.rstrip("/").removesuffix("/v1"))


@contextmanager
def local(
    model: StrPath, *, data_dir: StrPath | None = None, **options: Unpack[WorkerKeywords]
) -> Iterator[LocalUrl]:
    """Keep `model` loaded, and give the `url` for `inferq.run`.

        with inferq.local(model, dtype="float32") as url:
            drafts = inferq.run(prompts, url=url, chat=True, name="draft")
            titles = inferq.run(drafts, url=url, chat=True, template="Give a title: {draft}")

    The keywords are a worker's flags, with `_` for `-`. Other clients need `url.api_key`.
    """
    given = given_keywords("local", options, WorkerKeywords.__annotations__)
    root = Path(data_dir or default_data_dir()).expanduser().absolute()
    folder = root / "runs" / f"local-{secrets.token_hex(8)}"
    with ExitStack() as stack:
        with python_messages():
            worker = worker_options(os.fspath(model), given)
            target = stack.enter_context(_temporary_target(folder, worker))
            _wait_until_loaded(target)
        url = LocalUrl(target.client.url)
        url.api_key = target.api_key
        own = _running[url] = Local(url, worker, root)
        stack.callback(_running.pop, url)
        stack.callback(setattr, url, "has_ended", True)
        stack.enter_context(_supervising(target, own))
        yield url


@contextmanager
def _temporary_target(folder: Path, options: WorkerOptions) -> Iterator[PrivateTarget]:
    """Each run keeps its own answers, so only a log that an error points to is left behind."""
    keeps_log = False
    try:
        with private_target(folder, options, child_coordinator) as target:
            yield target
    except InferqError as error:
        keeps_log = str(folder) in str(error)
        raise
    finally:
        shutil.rmtree(folder / "queue" if keeps_log else folder, ignore_errors=True)


def _wait_until_loaded(target: PrivateTarget) -> None:
    with ProgressDisplay() as display:
        while obstacle := target.obstacle(target.names):
            display.show_wait(obstacle)
            time.sleep(POLL_SECONDS)


@contextmanager
def _supervising(target: PrivateTarget, own: Local) -> Iterator[None]:
    """Restarts a worker that crashes, also between runs, for the block's other clients."""
    stop = threading.Event()

    def supervise() -> None:
        try:
            while not stop.wait(_SUPERVISE_SECONDS):
                if not target.supervisor.check():
                    raise InferqError("The worker was told to stop.")
        except InferqError as error:
            own.failure = f"{error} This `inferq.local` block has no worker now."

    thread = threading.Thread(target=supervise, name="inferq-local", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
