"""A worker's life cycle: load, follow instructions, generate, hand the work back."""

import math
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from types import FrameType
from typing import Any

from loguru import logger

from inferq.client import WorkerClient
from inferq.logs import hide_quotes, start_logging
from inferq.protocol.errors import ApiError, InferqError, InvalidRequest
from inferq.protocol.images.bodies import without_base64
from inferq.protocol.work import Assignment, Lease, Outcome, WorkerState
from inferq.protocol.worker_options import STOP_SIGNALS, WorkerOptions
from worker.backends.interface import Backend, Event, Joining, PipelineBroken, WithLayers
from worker.daemon.coordinator_session import CoordinatorSession
from worker.daemon.translations import Translations
from worker.daemon.watchdog import Watchdog
from worker.imports import import_transformers, long_lived
from worker.layers.call_poller import CallPoller

_FLUSH_SECONDS = 10.0
"""How long a leaving worker tries to reach a coordinator that does not answer."""
_CHECKPOINT_SECONDS = 5.0
"""About the most work that a killed worker loses."""
_JOIN_SECONDS = 0.25

Load = Callable[[WorkerOptions], Backend | WithLayers]


def load_backend(options: WorkerOptions) -> Backend | WithLayers:
    if options.upstream:
        from worker.backends.upstream.backend import UpstreamBackend

        return UpstreamBackend(options)
    if options.starts_engine:
        from worker.backends.engines.backend import EngineBackend

        return EngineBackend(options)

    # Imported here, so that the worker is listed during the seconds that torch takes.
    return import_builtin_engine()(options)


def import_builtin_engine() -> Load:
    with long_lived():
        import_transformers()
        from worker.backends.selection import load_local_backend

    return load_local_backend


def run_worker(
    url: str, options: WorkerOptions, api_key: str | None = None, load: Load = load_backend
) -> int:
    """Work until `break` or a stop signal, and give the exit code. Needs the main thread."""
    start_logging(options.log_level, form=options.log_format)
    return _Daemon(url, options, api_key).run(load)


class _LoadingInterrupted(BaseException):
    """Not an `Exception`, so that no library on the way swallows it."""


class _Daemon:
    def __init__(self, url: str, options: WorkerOptions, api_key: str | None) -> None:
        self._options = options
        self._id = f"worker-{uuid.uuid4().hex[:12]}"
        self._host_details: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid()}
        if launch := os.environ.get("INFERQ_LAUNCH"):  # By this a launcher knows its worker.
            self._host_details["launch"] = launch
        if options.serve_layers:  # Clients wait for it, and later learn where to call it.
            self._host_details["layers_at"] = None
        state = WorkerState(status="loading", models=options.names, details=self._host_details)
        self._client = WorkerClient(url, self._id, api_key)
        self._watchdog = Watchdog(options.stall_seconds, self._on_stall)
        self._session = CoordinatorSession(self._client, state, self._on_break)
        self._requests: dict[Lease, object] = {}
        """The bodies of the jobs that the back end has."""
        self._translations = Translations()
        self._call_poller: CallPoller | None = None
        self._loading = False
        self._leaving = False
        self._refusal: InferqError | None = None

    def run(self, load: Load) -> int:
        logger.configure(extra={"worker": self._id})
        error, backend = None, None
        try:
            backend = self._load(load)
            while self._join(backend):
                self._serve_until_pipeline_breaks(backend)
        except _LoadingInterrupted:
            pass
        except InferqError as failure:
            error = str(failure)
        except Exception as failure:
            logger.exception("The worker has crashed")
            error = hide_quotes(_one_line(failure), map(without_base64, self._requests.values()))
        self._note_returns()
        if self._refusal:
            error = f"The coordinator refused this worker: {self._refusal}"
        if self._call_poller:
            self._call_poller.close()
        if backend:
            backend.close(orderly=not error)
        self._session.close("failed" if error else "stopped", error, _FLUSH_SECONDS)
        logger.log("ERROR" if error else "INFO", "{}", error or "The worker has stopped")
        return 1 if error else 0

    def _load(self, load: Load) -> Backend:
        self._loading = True
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)
            self._session.start()
            logger.info("The worker is loading {}", self._options.model)
            if not isinstance(loaded := load(self._options), WithLayers):
                return loaded
            self._call_poller = CallPoller(self._client, loaded.service, self._wake)
            return loaded.backend
        except Exception as error:
            if self._leaving:
                raise _LoadingInterrupted from error
            raise InferqError(f"Cannot load {self._options.model}: {_one_line(error)}") from error
        finally:
            self._loading = False

    def _join(self, backend: Backend) -> bool:
        """Wait for the other stages or the server, if any. False if told to leave first."""
        last = None
        while isinstance(backend, Joining) and not self._leaving:
            try:
                missing = backend.join(self._client, self._wake)
            except InvalidRequest:
                # With no capabilities it reads as a failed load, which no restart would mend.
                self._session.update(None, capabilities=[])
                raise
            except InferqError:
                missing = "the coordinator"
            if missing is None:
                break
            if missing != last:
                logger.info("Waiting for {}", last := missing)
            self._session.update(None, details=self._details(backend) | {"waiting_for": missing})
            with self._watchdog.watching():
                (self._call_poller.serve_for if self._call_poller else time.sleep)(_JOIN_SECONDS)
        return not self._leaving

    def _serve_until_pipeline_breaks(self, backend: Backend) -> None:
        try:
            self._serve(backend)
        except PipelineBroken as broken:
            logger.warning("{} Its jobs go back to the queue.", str(broken).rstrip(".") + ".")
            self._note_returns()
            self._session.save(broken.checkpoints)
            self._session.start_over(None if broken.orderly else str(broken), _FLUSH_SECONDS)

    def _serve(self, backend: Backend) -> None:
        logger.info("The worker is ready: {}", backend.details())
        details, capabilities = self._details(backend), sorted(backend.capabilities)
        self._session.update(
            None, status="ready", capabilities=capabilities, details=details, error=None
        )
        session, calls, saved_at = self._session, self._call_poller, time.monotonic()

        def step_jobs() -> None:
            self._deliver(backend.events())

        while not self._leaving:
            session.update(backend.free_capacity, details=self._details(backend))
            jobs_wait = not backend.idle
            pause = 0 if jobs_wait else calls.delay(jobs_wait) if calls else math.inf
            if pause or not session.inbox.empty():
                with suppress(Empty):
                    self._read_inbox(backend, pause)
                continue
            with self._watchdog.watching():
                if calls:
                    calls.run_next(step_jobs if jobs_wait else None)
                else:
                    step_jobs()
            if time.monotonic() - saved_at > min(_CHECKPOINT_SECONDS, session.lease_seconds / 3):
                session.save(backend.checkpoints())
                saved_at = time.monotonic()
        session.save(backend.checkpoints())

    def _details(self, backend: Backend) -> dict[str, Any]:
        layers = {"layers_at": self._call_poller.coordinator} if self._call_poller else {}
        return self._host_details | backend.details() | layers

    def _wake(self) -> None:
        self._session.inbox.put(None)

    def _read_inbox(self, backend: Backend, seconds: float) -> None:
        """Obey all that is there, or else wait for something. Raises `Empty` after `seconds`."""
        for _ in range(max(1, self._session.inbox.qsize())):
            match self._session.inbox.get(timeout=None if seconds == math.inf else seconds):
                case None:
                    pass
                case Assignment() as job:
                    with self._watchdog.watching():
                        self._add(backend, job)
                case lease:
                    backend.abort(lease)
                    self._note_end(lease, "is dropped")

    def _add(self, backend: Backend, job: Assignment) -> None:
        log = logger.bind(**job.lease._asdict())
        log.debug("The job starts")
        self._requests[job.lease] = job.body
        try:
            backend.add(self._translations.for_backend(job))
        except ApiError as refusal:
            self._deliver([Outcome.failure(job.lease, refusal)])
        except Exception as error:
            # Nothing of the job has reached the engine, so the others are unharmed.
            log.exception("The job could not be read")
            failure = ApiError(f"The worker could not read the request: {_one_line(error)}")
            self._deliver([Outcome.failure(job.lease, failure)])

    def _deliver(self, events: list[Event]) -> None:
        self._session.deliver(self._translations.for_coordinator(events))
        for event in events:
            if isinstance(event, Outcome):
                self._note_end(event.lease, f"ends with status {event.status_code}")

    def _note_end(self, lease: Lease, how: str) -> None:
        self._translations.forget(lease)
        if self._requests.pop(lease, None) is not None:
            logger.bind(**lease._asdict()).debug("The job {}", how)

    def _note_returns(self) -> None:
        for lease in list(self._requests):
            self._note_end(lease, "is handed back")

    def _on_stall(self) -> None:
        error = f"The engine has stalled for {self._options.stall_seconds:g} s"
        logger.error(error)
        self._session.close("failed", error, _FLUSH_SECONDS)
        os._exit(1)  # The main thread is stuck, so nothing gentler would end the process.

    def _on_break(self, refusal: InferqError | None) -> None:
        self._refusal = self._refusal or refusal
        if not self._leaving:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        first, self._leaving = not self._leaving, True
        self._session.inbox.put(None)  # A SimpleQueue, unlike a lock, is safe in a handler.
        if first and self._loading:
            raise _LoadingInterrupted


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
