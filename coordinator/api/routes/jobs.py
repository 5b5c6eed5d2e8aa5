"""`/v1/jobs`, and a route for each endpoint, which submits a job whose caller waits."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from coordinator.api.http.parsing import (
    Body,
    PageQuery,
    Query,
    idempotency_key,
    read_job,
    read_query,
    validate,
)
from coordinator.api.http.replies import job_reply, stopping
from coordinator.api.http.streams import ChunkEvents, StreamedCall
from coordinator.api.no_worker_timeout import CHECK_SECONDS, NoWorkerTimeout
from coordinator.api.openapi import IdempotencyKey, describe
from coordinator.api.routes import responses
from coordinator.api.routes.long_poll import ended_or_explained
from coordinator.api.services import Injected
from coordinator.events.waiters import Waiter
from coordinator.store.wait_reasons import explain
from inferq.protocol.endpoints import ENDPOINTS, RESPONSES
from inferq.protocol.fields import invalid
from inferq.protocol.records import Job, JobStatus, Page
from inferq.protocol.work import MAX_POLL_SECONDS

router = APIRouter()


class Submission(Body):
    url: str
    body: dict[str, Any]
    priority: int = 0


class JobsQuery(PageQuery):
    status: JobStatus | None = None


class JobQuery(Query):
    wait: float = Field(0, ge=0, le=MAX_POLL_SECONDS)


@router.post("/v1/jobs")
@describe(body=Submission, idempotency_key=IdempotencyKey)
async def submit_job(request: Request, services: Injected) -> Job:
    job = validate(Submission, await read_job(request))
    submit = services.store.jobs.submit
    return await run_in_threadpool(
        submit, job.url, job.body, priority=job.priority, idempotency_key=idempotency_key(request)
    )


@router.get("/v1/jobs")
@describe(query=JobsQuery)
def list_jobs(request: Request, services: Injected) -> Page[Job]:
    query = read_query(request, JobsQuery)
    page = services.store.jobs.list(after=query.after, limit=query.limit, status=query.status)
    explain(services.store, page.data)
    return page


@router.get("/v1/jobs/{job_id}")
@describe(query=JobQuery)
async def get_job(job_id: str, request: Request, services: Injected) -> Job:
    query = read_query(request, JobQuery)
    get = partial(services.store.jobs.get, job_id)
    ending = services.wakeups.for_job(job_id, request.receive)
    return await ended_or_explained(services.store, get, ending, query.wait)


@router.post("/v1/jobs/{job_id}/cancel")
def cancel_job(job_id: str, services: Injected) -> Job:
    return services.store.jobs.cancel(job_id)


async def _wait_until_woken(waiter: Waiter, timeout: NoWorkerTimeout) -> None:
    loop = asyncio.get_running_loop()
    while not await waiter.wait(loop.time() + CHECK_SECONDS):
        if waiter.dismissed:
            raise stopping()  # Or the caller has hung up, and nobody reads this.
        await timeout.check()


def _waiting_call(url: str) -> Callable[[Request, Injected], Awaitable[Response]]:
    async def call(request: Request, services: Injected) -> Response:
        body = await read_job(request)
        key = idempotency_key(request)
        if body.get("stream") is True:
            if key is not None:
                raise invalid("Idempotency-Key", "a stream cannot be given a second time")
            if url == RESPONSES.url:
                return responses.stream(services, body)
            return StreamedCall(services, url, body, ChunkEvents())
        if url == RESPONSES.url and body.get("background") is True:
            return await responses.submit_in_background(request, services, body)
        jobs = services.store.jobs
        job = await run_in_threadpool(jobs.submit, url, body, waiting=True, idempotency_key=key)
        timeout = NoWorkerTimeout(jobs, job.id)
        reply = None
        try:
            with services.wakeups.for_job(job.id, request.receive) as waiter:
                while (reply := await waiter.read(jobs.reply, job.id)) is None:
                    await _wait_until_woken(waiter, timeout)
        finally:
            if reply is None and key is None:  # A caller with a key may come back for the reply.
                await run_in_threadpool(jobs.cancel, job.id)
        return job_reply(reply)

    return call


def waiting_calls() -> APIRouter:
    """A route for each row of the table of endpoints."""
    calls = APIRouter()
    for url, row in ENDPOINTS.items():
        declare = describe(
            body=row.request_type,
            idempotency_key=IdempotencyKey,
            reply=row.reply_type,
            media_type="text/event-stream" if "stream" in row.request_type.model_fields else None,
        )
        calls.post(url, name=f"call_{row.name}")(declare(_waiting_call(url)))
    return calls
