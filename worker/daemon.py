"""A worker's life: load, obey instructions, generate, hand the work back."""

import os
import signal
import socket
import threading
import uuid
from types import FrameType

from loguru import logger

from coordinator.client import WorkerClient
from coordinator.protocol.errors import ApiError, InferqError
from coordinator.protocol.work import Assignment, Outcome, WorkerState
from worker.backends.interface import Backend
from worker.exchange import Exchange
from worker.options import WorkerOptions

_PATIENCE_SECONDS = 10.0
"""How long a leaving worker tries to reach a coordinator that does not answer."""


def run_worker(url: str, options: WorkerOptions, api_key: str | None = None) -> int:
    """Work until `break`, SIGTERM or SIGINT, and give the exit code. Needs the main thread."""
    return _Daemon(url, options, api_key).run()


class _LoadingInterrupted(BaseException):
    """Not an `Exception`, so that no library on the way swallows it."""


class _Daemon:
    def __init__(self, url: str, options: WorkerOptions, api_key: str | None) -> None:
        self._options = options
        self._id = f"worker-{uuid.uuid4().hex[:12]}"
        self._whereabouts = {"host": socket.gethostname(), "pid": os.getpid()}
        state = WorkerState(status="loading", models=[options.model], details=self._whereabouts)
        self._exchange = Exchange(WorkerClient(url, self._id, api_key), state, self._on_break)
        self._loading = False
        self._leaving = False
        self._refusal: InferqError | None = None

    def run(self) -> int:
        error = None
        try:
            self._serve(self._load())
        except _LoadingInterrupted:
            pass
        except InferqError as failure:
            error = str(failure)
        except Exception as failure:
            logger.exception("The worker has crashed")
            error = _one_line(failure)
        if self._refusal:
            error = f"The coordinator refused this worker: {self._refusal}"
        self._exchange.close("failed" if error else "stopped", error, _PATIENCE_SECONDS)
        logger.log("ERROR" if error else "INFO", "{}", error or f"{self._id} has stopped")
        return 1 if error else 0

    def _load(self) -> Backend:
        self._loading = True
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._on_signal)
            self._exchange.start()
            logger.info("{} is loading {}", self._id, self._options.model)
            # Imported here, so that the worker is listed during the seconds that torch takes.
            from worker.backends.local import LocalBackend

            return LocalBackend(self._options)
        except Exception as error:
            if self._leaving:
                raise _LoadingInterrupted from error
            raise InferqError(f"Cannot load {self._options.model}: {_one_line(error)}") from error
        finally:
            self._loading = False

    def _serve(self, backend: Backend) -> None:
        logger.info("{} is ready: {}", self._id, backend.details())
        self._exchange.update(0, status="ready", capabilities=sorted(backend.capabilities))
        inbox = self._exchange.inbox
        while not self._leaving:
            self._exchange.update(backend.room, details=self._whereabouts | backend.details())
            if inbox.empty() and not backend.idle:
                self._exchange.deliver(backend.events())
                continue
            for _ in range(max(1, inbox.qsize())):
                match inbox.get():
                    case None:
                        pass
                    case Assignment() as job:
                        self._add(backend, job)
                    case lease:
                        backend.abort(lease)

    def _add(self, backend: Backend, job: Assignment) -> None:
        try:
            backend.add(job)
        except ApiError as refusal:
            self._exchange.deliver([Outcome.failure(job.lease, refusal)])

    def _on_break(self, refusal: InferqError | None) -> None:
        self._refusal = self._refusal or refusal
        if not self._leaving:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        first, self._leaving = not self._leaving, True
        self._exchange.inbox.put(None)  # A SimpleQueue, unlike a lock, is safe in a handler.
        if first and self._loading:
            raise _LoadingInterrupted


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
