"""Reading a user's file as lines of an OpenAI batch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from coordinator.protocol.errors import InferqError

MAX_LINE_CHARACTERS = 16 * 2**20


class Line(NamedTuple):
    """One request. A field is None where the line lacks it; the coordinator names such faults."""

    number: int
    """The physical line in the user's file, from 1."""
    text: str
    custom_id: str | None = None
    url: str | None = None
    model: str | None = None

    def encode(self) -> bytes:
        return self.text.encode(errors="surrogateescape") + b"\n"


def read_lines(path: Path, default_model: str | None) -> Iterator[Line]:
    """Yield the requests of a file, with `default_model` in those that name none."""
    empty = True
    for number, text in _physical_lines(path):
        if text := text.strip():
            empty = False
            yield _parse(number, text, default_model)
    if empty:
        raise InferqError(f"{path} has no requests.")


def _physical_lines(path: Path) -> Iterator[tuple[int, str]]:
    # Bytes that are not UTF-8 travel on as they are, so that only their own line is refused.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(text) == MAX_LINE_CHARACTERS:
                raise InferqError(
                    f"{path}, line {number}: a line must have fewer than "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                )
            yield number, text


def _parse(number: int, text: str, default_model: str | None) -> Line:
    try:
        envelope = json.loads(text)
    except (ValueError, RecursionError):
        envelope = None
    if not isinstance(envelope, dict):
        return Line(number, text)
    body = envelope.get("body")
    if default_model and isinstance(body, dict) and body.get("model") is None:
        body["model"] = default_model
        text = json.dumps(envelope)
    return Line(
        number, text, _text(envelope, "custom_id"), _text(envelope, "url"), _text(body, "model")
    )


def _text(fields: Any, name: str) -> str | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, str) else None
