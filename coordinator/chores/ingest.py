"""Reads batches' input files into lines, and checks their envelopes."""

from collections.abc import Iterable
from itertools import chain

from coordinator.store import Store
from coordinator.store.batches.ingest import Cursor, InputChunk, InputLine, releasing_gil
from coordinator.store.batches.lines import whole_lines
from coordinator.store.db.ids import encode_custom_id
from inferq.protocol.endpoints import ENDPOINTS
from inferq.protocol.images.bodies import MAX_REQUEST_BYTES, MAX_TEXT_BYTES, exceeds_limits
from inferq.protocol.previews import shorten
from inferq.protocol.records import ROW_FIELD, LineError
from inferq.protocol.text import InvalidJson, decode, parse_object

MAX_LINE_BYTES = MAX_TEXT_BYTES
"""Apart from its images."""
LINE_LIMITS = f"{MAX_LINE_BYTES // 2**20} MiB, or {MAX_REQUEST_BYTES // 2**20} MiB with its images"
MAX_CUSTOM_ID_BYTES = 2048

LINES_PER_CHUNK = 2000
_BYTES_PER_CHUNK = 4 * 2**20
_MAX_FAULT_CHARACTERS = 2000


def ingest_batches(store: Store) -> bool:
    """Take each validating batch one chunk further. Returns whether there was any."""
    cursors = store.ingest.pending()
    for cursor in cursors:
        store.ingest.add(cursor, read_chunk(cursor, store.ingest.unread(cursor)))
    return bool(cursors)


def read_chunk(cursor: Cursor, blocks: Iterable[bytes]) -> InputChunk:
    chunk = InputChunk(cursor.bytes_read, cursor.lines_read)
    for raw in releasing_gil(chain.from_iterable(whole_lines(blocks, MAX_REQUEST_BYTES))):
        offset = chunk.bytes_read
        chunk.lines_read += 1
        chunk.bytes_read = min(offset + len(raw) + 1, cursor.file_bytes)  # The last may lack LF.
        if exceeds_limits(raw, MAX_LINE_BYTES):
            message = f"This line is longer than {LINE_LIMITS}."
            chunk.errors.append(_error(chunk.lines_read, "line_too_long", message))
            chunk.bytes_read = cursor.file_bytes  # the batch has failed, so read no further
            break
        text = decode(raw).rstrip("\r")
        if text.strip():
            parsed = _parse_line(chunk.lines_read, offset, text, cursor.endpoint)
            if isinstance(parsed, InputLine):
                chunk.lines.append(parsed)
            else:
                chunk.errors.append(parsed)
        if (
            len(chunk.lines) + len(chunk.errors) >= LINES_PER_CHUNK
            or chunk.bytes_read - cursor.bytes_read >= _BYTES_PER_CHUNK
        ):
            break
    return chunk


def _parse_line(number: int, offset: int, text: str, endpoint: str) -> InputLine | LineError:
    advice = "Each line must be one JSON object in UTF-8, ended by LF or CRLF."
    try:
        envelope = parse_object(text, "This line", lenient=True, advice=advice)
    except InvalidJson as error:
        return _error(number, "invalid_json_line", error.message)

    custom_id, body = envelope.get("custom_id"), envelope.get("body")
    if not isinstance(custom_id, str) or not custom_id:
        message = "'custom_id' must be a string that is not empty."
        return _error(number, "invalid_custom_id", message, "custom_id")
    encoded_id = encode_custom_id(custom_id)
    if len(encoded_id) > MAX_CUSTOM_ID_BYTES:
        message = f"'custom_id' is longer than {MAX_CUSTOM_ID_BYTES} bytes as escaped JSON."
        return _error(number, "invalid_custom_id", message, "custom_id")
    if envelope.get("method", "POST") != "POST":
        return _error(number, "invalid_method", "'method' must be POST.", "method")
    url = envelope.get("url", endpoint)
    if not isinstance(url, str) or url not in ENDPOINTS:
        return _error(number, "invalid_url", f"'url' must be {' or '.join(ENDPOINTS)}.", "url")
    if not isinstance(body, dict):
        return _error(number, "invalid_body", "'body' must be a JSON object.", "body")
    match envelope.get(ROW_FIELD):
        case {"fault": str(fault)}:
            return InputLine(
                number, offset, encoded_id, url, body, shorten(fault, _MAX_FAULT_CHARACTERS)
            )
    return InputLine(number, offset, encoded_id, url, body)


def _error(line: int, code: str, message: str, param: str | None = None) -> LineError:
    return LineError(code=code, message=message, param=param, line=line)
