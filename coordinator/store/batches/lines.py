"""Finds a batch's lines in its input file."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from coordinator.store.batches.files import stream_chunks
from coordinator.store.db.database import Database
from coordinator.store.schema import DbRow
from inferq.protocol.text import decode, well_formed


def line_number(job_id: str) -> int:
    """The physical line, from 1, that a batch's job was made of. Its id ends in that number."""
    return int(job_id[-8:], 16)


def read_line(database: Database, file: DbRow, number: int, offset: int | None) -> str:
    """The line as it was written, for display. With no byte `offset`, lines are counted to it."""
    chunks = stream_chunks(database, file.id, offset or 0, file.bytes)
    lines = chain.from_iterable(whole_lines(chunks))
    line = next(islice(lines, number - 1 if offset is None else 0, None))
    return well_formed(decode(line)).strip()


def whole_lines(chunks: Iterable[bytes], longest: float = math.inf) -> Iterator[list[bytes]]:
    """The lines that end in each chunk, without their line feeds.

    A line that outgrows `longest` bytes is read no further than its chunk, and is the last.
    """
    begun: list[bytes] = []
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        if lines:
            yield [b"".join([*begun, lines[0]]), *lines[1:]]
            begun = []
        begun.append(rest)
        if sum(map(len, begun)) > longest:
            break
    if any(begun):
        yield [b"".join(begun)]
