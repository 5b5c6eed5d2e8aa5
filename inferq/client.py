"""HTTP clients of a coordinator: `Client` for users and `WorkerClient` for workers.

A refusal raises the `ApiError` that its status stands for, and no answer raises `Unreachable`.
Only the calls that create something are repeated here, under an `Idempotency-Key`.
"""

import hashlib
import io
import json
import os
import ssl
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from inferq.protocol.endpoints import COMPLETIONS
from inferq.protocol.errors import (
    ErrorDetail,
    InferqError,
    TooLarge,
    Unavailable,
    Unreachable,
    error_from_reply,
)
from inferq.protocol.layers import Answer, Delivery, Directory, LayerCall, LayerPoll, pack, unpack
from inferq.protocol.records import Batch, File, Job, Model, Page, Worker
from inferq.protocol.stages import SECRET_HEADER, LinkEnd, Meeting, StageOffer
from inferq.protocol.text import parse_object
from inferq.protocol.work import MAX_POLL_SECONDS, Instruction, Poll, Receipt, Report

__all__ = ["DEFAULT_URL", "Client", "LayerClient", "WorkerClient"]

DEFAULT_URL = "http://127.0.0.1:5000"

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_TIMEOUT = httpx.Timeout(MAX_POLL_SECONDS + 30, connect=10)
_COPY_TIMEOUT = httpx.Timeout(900, connect=10, read=3 * 3600)
"""For calls that the coordinator answers once it has stored a whole file, which may be huge."""
_LAYERS_TIMEOUT = httpx.Timeout(3600, connect=10)
"""The coordinator itself ends a call whose worker is lost."""
_JSON = {"content-type": "application/json"}
_BYTES = "application/octet-stream"
_LINK_TIMEOUT_SECONDS = 10.0
_PAGE_SIZE = 100
_REPEAT_PAUSES = (0.25, 1.0, 2.0, 4.0)

_Reply = TypeVar("_Reply", bound=BaseModel)


class _Refusal(BaseModel):
    error: ErrorDetail


class _Connection:
    """A pool of connections to one coordinator, safe to share between threads."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None) -> None:
        # People paste the `base_url` that they give to the OpenAI SDK.
        self.url = url.rstrip("/").removesuffix("/v1")
        base = _parse_url(self.url)
        self.address = str(base.copy_with(userinfo=b""))
        """The URL without any password, to be shown or stored."""
        # The address that `inferq.local` gives brings its key.
        api_key = (api_key or getattr(url, "api_key", None) or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InferqError("The API key has a character that no key has. Copy it again.")
        self.key_digest = hashlib.sha256(api_key.encode()).hexdigest()
        """Tells one key's kept answers from another's, without the key itself."""
        self._http = httpx.Client(
            base_url=base,
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=_TIMEOUT,
            # A cluster's HTTP_PROXY cannot reach this machine's loopback.
            trust_env=base.host not in _LOOPBACK_HOSTS,
            verify=_certificates(base),
        )

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._failure(response)
                yield response
        except httpx.RequestError as error:
            reason = str(error) or type(error).__name__
            raise Unreachable(f"No answer from the coordinator at {self.url}: {reason}") from error

    def _failure(self, response: httpx.Response) -> InferqError:
        try:
            detail = _Refusal.model_validate_json(response.read()).error
        except ValidationError:
            if response.status_code == TooLarge.status:  # No repeat would get through.
                message = f"A proxy at {self.url} refused the request as too large (HTTP 413)."
                return TooLarge(message, code="request_too_large")
            return self._foreign_reply(response)
        return error_from_reply(response.status_code, detail)

    def _foreign_reply(self, response: httpx.Response) -> Unreachable:
        """Something else answered: a proxy whose coordinator is down, or another program."""
        return Unreachable(
            f"The reply from {self.url} (HTTP {response.status_code}) is not a coordinator's."
        )

    def _call(self, reply: type[_Reply], method: str, path: str, **options: Any) -> _Reply:
        with self._open(method, path, **options) as response:
            try:
                return reply.model_validate_json(response.read())
            except ValidationError as error:
                raise self._foreign_reply(response) from error

    def _post(self, reply: type[_Reply], path: str, body: str) -> _Reply:
        return self._call(reply, "POST", path, content=body, headers=_JSON)

    def _post_bytes(self, path: str, **options: Any) -> bytes:
        with self._open("POST", path, **options) as response:
            if response.headers.get("content-type") != _BYTES:
                raise self._foreign_reply(response)
            return response.read()


class Client(_Connection):
    """Submits jobs and batches, and reads their results."""

    def submit(
        self,
        body: Mapping[str, Any],
        url: str = COMPLETIONS.url,
        priority: int = 0,
        *,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue one request and return at once. A higher priority runs sooner."""
        submission = {"url": url, "body": dict(body), "priority": priority}
        return self._create(Job, "/v1/jobs", idempotency_key, content=json.dumps(submission))

    def job(self, id: str) -> Job:
        return self._call(Job, "GET", _path("jobs", id))

    def jobs(self) -> Iterator[Job]:
        """Newest first."""
        return self._list(Page[Job], "/v1/jobs")

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended. After `timeout` seconds, raise `TimeoutError`."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            seconds = min(max(deadline - time.monotonic(), 0), MAX_POLL_SECONDS)
            job = self._call(Job, "GET", _path("jobs", job_id), params={"wait": f"{seconds:.3f}"})
            if job.ended:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job_id} is still {job.status} after {timeout} s.")

    def cancel_job(self, id: str) -> Job:
        return self._call(Job, "POST", _path("jobs", id) + "/cancel")

    def upload(
        self,
        file: str | os.PathLike[str] | IO[bytes],
        filename: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> File:
        """Store a JSONL batch file, given as a path or open in binary mode."""
        if isinstance(file, str | os.PathLike):
            with Path(file).open("rb") as opened:
                return self.upload(
                    opened, filename or Path(file).name, idempotency_key=idempotency_key
                )
        part = (filename or "batch.jsonl", file, "application/jsonl")
        form = {"purpose": "batch"}
        pauses = _REPEAT_PAUSES if file.seekable() else ()  # A pipe cannot be read again.
        options = {"data": form, "files": {"file": part}, "timeout": _COPY_TIMEOUT}
        return self._create(File, "/v1/files", idempotency_key, pauses, **options)

    def download(self, file_id: str, into: IO[bytes]) -> None:
        """Write a stored file's content to a file that is open in binary mode."""
        with self._open("GET", _path("files", file_id) + "/content") as response:
            into.writelines(response.iter_bytes())

    def delete_file(self, id: str) -> None:
        """Deleting a batch's output or error file deletes the results in it."""
        with self._open("DELETE", _path("files", id)) as response:
            response.read()

    def create_batch(
        self,
        file_id: str,
        endpoint: str = COMPLETIONS.url,
        metadata: Mapping[str, str] | None = None,
        completion_window: str = "24h",
        priority: int = 0,
        *,
        idempotency_key: str | None = None,
    ) -> Batch:
        fields = {
            "input_file_id": file_id,
            "endpoint": endpoint,
            "metadata": None if metadata is None else dict(metadata),
            "completion_window": completion_window,
            "priority": priority,
        }
        return self._create(Batch, "/v1/batches", idempotency_key, content=json.dumps(fields))

    def retry_batch(self, id: str, *, idempotency_key: str | None = None) -> Batch:
        """Start a new batch of the lines that an ended batch did not finish."""
        path = _path("batches", id) + "/retry"
        return self._create(Batch, path, idempotency_key, timeout=_COPY_TIMEOUT)

    def batch(self, id: str, *, wait: float = 0) -> Batch:
        """`wait` holds the reply for up to that many seconds (30 at most), until the batch ends."""
        query = {"wait": f"{wait:.3f}"} if wait else None
        return self._call(Batch, "GET", _path("batches", id), params=query)

    def batches(self, *, own: bool = False) -> Iterator[Batch]:
        """Newest first. `own` leaves out other users' batches, which an admin's key sees."""
        return self._list(Page[Batch], "/v1/batches", **({"own": "true"} if own else {}))

    def cancel_batch(self, id: str) -> Batch:
        return self._call(Batch, "POST", _path("batches", id) + "/cancel")

    def results(self, batch_id: str, *, after: int = 0) -> Iterator[dict[str, Any]]:
        """Stream the result lines so far, failures included, in the order that they ended.

        That order never changes, so `after` skips the lines that the caller already has.
        """
        path, query = _path("batches", batch_id) + "/results", {"after": after} if after else None
        with self._open("GET", path, params=query) as response:
            # Not `iter_lines`: it also breaks at U+2028 and U+0085, which JSON leaves unescaped.
            line = bytearray()
            for chunk in response.iter_bytes():
                for part in io.BytesIO(chunk):
                    line += part
                    if part.endswith(b"\n"):
                        yield parse_object(bytes(line), "A result line", lenient=True)
                        line.clear()

    def workers(self) -> list[Worker]:
        return self._call(Page[Worker], "GET", "/v1/workers").data

    def break_worker(self, id: str) -> Worker:
        """Tell a worker to hand its jobs back and exit."""
        return self._call(Worker, "POST", _path("workers", id) + "/break")

    def models(self) -> list[Model]:
        """The models that live workers name."""
        return self._call(Page[Model], "GET", "/v1/models").data

    def _create(
        self,
        reply: type[_Reply],
        path: str,
        key: str | None,
        pauses: Sequence[float] = _REPEAT_PAUSES,
        **options: Any,
    ) -> _Reply:
        """POST, and again after each pause while it is unclear whether that took effect."""
        headers = {"idempotency-key": uuid.uuid4().hex if key is None else key}
        options["headers"] = headers | _JSON if "content" in options else headers
        for repeats, pause in enumerate(pauses):
            try:
                return self._call(reply, "POST", path, **options)
            except (Unreachable, Unavailable) as error:
                never_sent = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
                if never_sent and not repeats:
                    raise
            time.sleep(pause)
        return self._call(reply, "POST", path, **options)

    def _list(self, shape: type[Page[_Reply]], path: str, **filters: str) -> Iterator[_Reply]:
        query: dict[str, str | int | None] = {"limit": _PAGE_SIZE, **filters}
        while True:
            page = self._call(shape, "GET", path, params=query)
            yield from page.data
            if not page.has_more:
                return
            query["after"] = page.last_id


class LayerClient(_Connection):
    """Finds the workers that serve a model's layers, and calls them."""

    def directory(self, model: str) -> Directory:
        return self._call(Directory, "GET", "/v1/layers", params={"model": model})

    def call(self, worker_id: str, call: LayerCall, tensors: bytes) -> bytes:
        path = _path("layers", worker_id)
        return self._post_bytes(path, content=pack(call, tensors), timeout=_LAYERS_TIMEOUT)


class WorkerClient(_Connection):
    """One worker's calls. A poll and a report may run on two threads."""

    def __init__(self, url: str, worker_id: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self._worker = _path("workers", worker_id)

    def poll(self, poll: Poll) -> Instruction:
        return self._post(Instruction, f"{self._worker}/poll", poll.model_dump_json())

    def report(self, report: Report) -> Receipt:
        return self._post(Receipt, f"{self._worker}/report", report.model_dump_json())

    def meet(self, offer: StageOffer) -> Meeting:
        return self._post(Meeting, f"{self._worker}/meet", offer.model_dump_json())

    def poll_layers(self, poll: LayerPoll) -> tuple[Delivery, bytes]:
        content = poll.model_dump_json()
        return unpack(Delivery, self._post_bytes(f"{self._worker}/layers", content=content))

    def answer_call(self, ticket_id: str, answer: Answer, tensors: bytes) -> Delivery:
        path = f"{self._worker}/layers/{ticket_id}"
        return self._call(Delivery, "POST", path, content=pack(answer, tensors))

    def send_on_link(self, end: LinkEnd, start: int, data: bytes) -> None:
        self._on_link("send", end, {"start": start}, data)

    def receive_on_link(self, end: LinkEnd, start: int, wait: float) -> bytes:
        return self._on_link("receive", end, {"start": start, "wait": wait})

    def _on_link(self, verb: str, end: LinkEnd, query: dict[str, Any], body: bytes = b"") -> bytes:
        path, headers = f"{self._worker}/{verb}", {SECRET_HEADER: end.secret}
        options = {"params": query | {"side": end.side}, "headers": headers, "content": body}
        # A reply that is lost on the way must not keep the link silent for long.
        timeout = query.get("wait", 0) + _LINK_TIMEOUT_SECONDS
        return self._post_bytes(path, timeout=timeout, **options)


def _certificates(base: httpx.URL) -> ssl.SSLContext:
    """They are slow to read, so a client that makes no TLS connection trusts none."""
    if base.scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.create_ssl_context()  # Reads SSL_CERT_FILE even without `trust_env`.


def _parse_url(url: str) -> httpx.URL:
    refusal = InferqError(f"{url!r} is not a coordinator's URL, such as {DEFAULT_URL}.")
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        raise refusal from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise refusal
    return parsed


def _path(collection: str, id: str) -> str:
    # Dots too, or an id of ".." would be resolved into another route.
    return f"/v1/{collection}/{quote(id, safe='').replace('.', '%2E')}"
