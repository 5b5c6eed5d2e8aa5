"""A job's way in, whether it comes alone or as a line of a batch."""

import secrets
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import insert

from coordinator.protocol.errors import InvalidRequest
from coordinator.protocol.fields import invalid
from coordinator.protocol.requests import Request, parse_request
from coordinator.store.database import Transaction
from coordinator.store.encoding import encode, printable
from coordinator.store.queues import QueueKey, add_to_queue
from coordinator.store.tables import jobs, requests

# Each cut is a quarter further than the last, from 32 bytes to about 1 MB.
_PREFIX_CUTS = [int(32 * 1.25**step) for step in range(47)]


class Accepted(NamedTuple):
    request: Request
    body: bytes


@dataclass(frozen=True, slots=True)
class NewJob:
    """`queue` is None for a line whose body was refused, which is ended as soon as it is added."""

    id: str
    queue: QueueKey | None = None
    body: bytes = b""
    seed: int | None = None
    position: bytes = b""
    batch_id: str | None = None
    custom_id: bytes | None = None


def accept(url: str, body: Any, *, waiting: bool = False) -> Accepted:
    """Check a job's body and encode it, or raise `InvalidRequest` naming the parameter."""
    try:
        encoded = encode(body, "body")
    except InvalidRequest:
        for name, value in body.items() if isinstance(body, dict) else ():
            encode({name: value}, printable(name[:200]))
        raise
    request = parse_request(url, body)
    if request.stream and not waiting:
        raise invalid("stream", "only a call that waits can stream, not a job or a batch's line")
    return Accepted(request, encoded)


def check_priority(priority: int) -> None:
    if not -(2**31) <= priority < 2**31:
        raise InvalidRequest("'priority' must fit in 32 bits.", param="priority")


def prefix_position(text: str) -> bytes:
    """A short sort key that puts texts with a common prefix side by side, however long it is.

    It strings together checksums of ever longer prefixes. So an index does the sorting, a chunk
    at a time, without holding the prompts, and at most a fifth of a common prefix goes unseen.
    """
    data = text.encode()
    position = bytearray()
    checksum = start = 0
    for cut in _PREFIX_CUTS:
        if cut > len(data):
            break
        checksum = zlib.crc32(data[start:cut], checksum)
        position += (checksum >> 16).to_bytes(2)
        start = cut
    return bytes(position)


def add_jobs(tx: Transaction, new: Sequence[NewJob]) -> None:
    if not new:
        return
    counts = Counter(job.queue for job in new if job.queue)
    queue_ids = {key: add_to_queue(tx, key, count) for key, count in counts.items()}
    tx.connection.execute(
        insert(jobs),
        [
            {
                "id": job.id,
                "status": "submitted",
                "queue_id": queue_ids[job.queue] if job.queue else None,
                "position": job.position,
                "size": len(job.body),
                "batch_id": job.batch_id,
                "custom_id": job.custom_id,
                "attempts": 0,
                "crashes": 0,
                "created_at": int(tx.now),
            }
            for job in new
        ],
    )
    # A seed of 53 bits is exact in every JSON parser.
    bodies = [
        {
            "job_id": job.id,
            "seed": secrets.randbits(53) if job.seed is None else job.seed,
            "body": job.body,
        }
        for job in new
        if job.queue
    ]
    if bodies:
        tx.connection.execute(insert(requests), bodies)
