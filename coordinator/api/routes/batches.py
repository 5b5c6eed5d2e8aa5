"""`/v1/batches`: OpenAI's routes, and a batch's results while it still runs."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Field

from coordinator.api.http.parsing import Body, PageQuery, Query, idempotency_key, read, read_query
from coordinator.api.openapi import IdempotencyKey, describe
from coordinator.api.routes.files import Expiry
from coordinator.api.routes.long_poll import ended_or_explained
from coordinator.api.services import Injected
from coordinator.store.wait_reasons import explain
from inferq.protocol.records import Batch, Page
from inferq.protocol.work import MAX_POLL_SECONDS

router = APIRouter(prefix="/v1/batches")

_MetadataKey = Annotated[str, Field(max_length=64)]
_MetadataValue = Annotated[str, Field(max_length=512)]


class NewBatch(Body):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: dict[_MetadataKey, _MetadataValue] | None = Field(None, max_length=16)
    priority: int = 0
    output_expires_after: Expiry | None = None


class BatchesQuery(PageQuery):
    own: bool = False


class BatchQuery(Query):
    model_config = ConfigDict(extra="ignore")  # As the first release did.

    wait: float = Field(0, ge=0, le=MAX_POLL_SECONDS)


class ResultsQuery(Query):
    after: int = Field(0, ge=0, lt=2**31)
    limit: int | None = Field(None, ge=1, lt=2**31)


@router.post("")
@describe(body=NewBatch, idempotency_key=IdempotencyKey)
async def create_batch(request: Request, services: Injected) -> Batch:
    batch = await read(request, NewBatch)
    services.webhook_addresses.check(batch.metadata)
    expiry = batch.output_expires_after
    return await run_in_threadpool(
        services.store.batches.create,
        batch.input_file_id,
        batch.endpoint,
        batch.completion_window,
        metadata=batch.metadata,
        priority=batch.priority,
        output_expires_after=expiry.seconds if expiry else None,
        idempotency_key=idempotency_key(request),
    )


@router.get("")
@describe(query=BatchesQuery)
def list_batches(request: Request, services: Injected) -> Page[Batch]:
    query = read_query(request, BatchesQuery)
    page = services.store.batches.list(after=query.after, limit=query.limit, own=query.own)
    explain(services.store, page.data)
    return page


@router.get("/{batch_id}")
@describe(query=BatchQuery)
async def get_batch(batch_id: str, request: Request, services: Injected) -> Batch:
    query = read_query(request, BatchQuery)
    get = partial(services.store.batches.get, batch_id)
    ending = services.wakeups.for_batch(batch_id, request.receive)
    return await ended_or_explained(services.store, get, ending, query.wait)


@router.post("/{batch_id}/cancel")
def cancel_batch(batch_id: str, services: Injected) -> Batch:
    return services.store.batches.cancel(batch_id)


@router.post("/{batch_id}/retry")
@describe(idempotency_key=IdempotencyKey)
def retry_batch(batch_id: str, request: Request, services: Injected) -> Batch:
    return services.store.batches.retry(batch_id, idempotency_key(request))


@router.get("/{batch_id}/results")
@describe(query=ResultsQuery, media_type="application/jsonl")
def stream_results(batch_id: str, request: Request, services: Injected) -> StreamingResponse:
    query = read_query(request, ResultsQuery)
    lines = services.store.batches.results(batch_id, after=query.after, limit=query.limit)
    return StreamingResponse(lines, media_type="application/jsonl")
