"""The text in requests and replies. Anyone may write a worker, so no shape is taken for granted."""

import json
from typing import Any, NamedTuple

from pydantic_core import from_json

MAX_SHOWN_CHARACTERS = 100_000
MAX_PASSAGES = 100
_PREVIEW_CHARACTERS = 140


class Passage(NamedTuple):
    label: str
    text: str


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def as_json(value: Any) -> str:
    return _shown(json.dumps(value, ensure_ascii=False, indent=2), MAX_SHOWN_CHARACTERS)


def request_preview(start: bytes) -> str:
    """The end of the last prompt or message, since lines mostly differ there."""
    passages = _prompts(_read_partly(start))
    text = " ".join(passages[-1].text.split()) if passages else ""
    return text if len(text) <= _PREVIEW_CHARACTERS else f"…{text[-_PREVIEW_CHARACTERS:]}"


def result_preview(start: bytes) -> str:
    """The first choice, or an error's message."""
    body = _read_partly(start)
    passages = _choices(body)
    text = passages[0].text if passages else _text(body.get("message"))
    return shorten(" ".join(text.split()), _PREVIEW_CHARACTERS)


def request_passages(body: dict[str, Any]) -> list[Passage]:
    return _within_bounds(_prompts(body))


def result_passages(body: dict[str, Any]) -> list[Passage]:
    return _within_bounds(_choices(body))


def _read_partly(start: bytes) -> dict[str, Any]:
    try:
        body = from_json(start.decode(errors="ignore"), allow_partial="trailing-strings")
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _prompts(body: dict[str, Any]) -> list[Passage]:
    if "messages" in body:
        return [
            Passage(_text(each.get("role")), _said(each)) for each in _objects(body["messages"])
        ]
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return [Passage(f"prompt {at}", _text(each)) for at, each in enumerate(prompt)]
    return [Passage(name, _text(body[name])) for name in ("prompt", "suffix") if body.get(name)]


def _choices(body: dict[str, Any]) -> list[Passage]:
    passages = []
    for at, choice in enumerate(_objects(body.get("choices"))):
        message = choice.get("message")
        text = _said(message) if isinstance(message, dict) else _text(choice.get("text"))
        reason = shorten(_text(choice.get("finish_reason")), 40)
        passages.append(Passage(f"choice {at}" + (reason and f" · {reason}"), text))
    return passages


def _said(message: dict[str, Any]) -> str:
    content = message.get("content")
    parts = [part.get("text", part) for part in _objects(content)] or [content]
    parts += [call.get("function") for call in _objects(message.get("tool_calls"))]
    return "\n".join(filter(None, map(_text, parts)))


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _within_bounds(passages: list[Passage]) -> list[Passage]:
    kept = passages[:MAX_PASSAGES]
    share = MAX_SHOWN_CHARACTERS // max(1, len(kept))
    if sum(len(text) for _, text in kept) > MAX_SHOWN_CHARACTERS:
        kept = [Passage(label, _shown(text, share)) for label, text in kept]
    if more := len(passages) - len(kept):
        kept.append(Passage("", f"… {more:,} more are not shown."))
    return kept


def _shown(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[:limit]}\n… {len(text) - limit:,} more characters are not shown."
