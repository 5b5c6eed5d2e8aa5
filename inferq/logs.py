"""A process's log: one event a line, as text or JSON, with no secret and no user's text in it."""

import io
import json
import logging
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TextIO

from loguru import logger

from inferq.terminal import printable

if TYPE_CHECKING:
    from loguru import Message

_HIDDEN = "***"
_SECRET_SHAPES = (
    r"(?<=://)[^\s/]+(?=@)",  # A URL's user and password.
    r"(?<=password=)[^\s&]+",
    r"(?<=Bearer )(?!KEY\b)[^\s'\"]+",
    r"\b(?:iq-|whsec_)[\w+/=-]{20,}",
)
_SECRET_VARIABLES = ("_KEY", "_SECRET", "_TOKEN", "PASSWORD")
_SHORTEST_SECRET = 8
_SHORTEST_QUOTE = 12
_BASE64 = re.compile(r"(?:(?<=;base64,)|[A-Za-z0-9+/]{100})[A-Za-z0-9+/=]+")
_LONGEST_TEXT = 8000


def start_logging(level: str, sink: TextIO | None = None, form: str = "text") -> None:
    """Replace loguru's handlers with one. Call before importing transformers.

    With no `sink` the log is stderr, and also gets the exceptions that nothing catches.
    """
    level = level.upper()
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):  # The other ranks inherit them.
        os.environ.setdefault(variable, "warning" if level == "DEBUG" else "error")
    # Below warnings, libraries log addresses, statements and their parameters.
    logging.basicConfig(handlers=[_FromLogging()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log = _Log(sink or sys.stderr, as_json=form == "json", show_messages=level == "DEBUG")
    if sink is None:
        sys.excepthook = lambda _kind, error, _traceback: _log_uncaught(error)
        threading.excepthook = lambda uncaught: _log_uncaught(uncaught.exc_value)
        if form == "json":
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
            sys.stderr = _Prints(log)
    logger.remove()
    logger.add(log.take, level=level, diagnose=False, backtrace=False)


def secret_pattern(known: Iterable[str] = ()) -> str:
    """Matches these secrets, those in the environment, and whatever has a secret's shape."""
    variables = [os.environ[n].strip() for n in os.environ if n.endswith(_SECRET_VARIABLES)]
    values = {*known, *(value for value in variables if len(value) >= _SHORTEST_SECRET)}
    # The longest first, since one may begin another.
    return "|".join([*map(re.escape, sorted(values, key=len, reverse=True)), *_SECRET_SHAPES])


def hide_quotes(text: str, requests: Iterable[object]) -> str:
    """`text` without the passages that it shares with a request, and without any image."""
    text = _BASE64.sub(_HIDDEN, text)
    spelled = [repr(request) for request in requests]
    hidden = list(text)
    for start in range(len(text) - _SHORTEST_QUOTE + 1):
        passage = text[start : start + _SHORTEST_QUOTE]
        if any(passage in request for request in spelled):
            hidden[start : start + _SHORTEST_QUOTE] = "\0" * _SHORTEST_QUOTE
    return re.sub("\0+", _HIDDEN, "".join(hidden))


class _Log:
    def __init__(self, stream: TextIO, *, as_json: bool, show_messages: bool) -> None:
        """`show_messages` is about those of exceptions, which may quote a request."""
        self.stream = stream
        self._as_json = as_json
        self._show_messages = show_messages
        self._secrets = re.compile(secret_pattern())

    def take(self, message: "Message") -> None:
        record = message.record
        text, error = record["message"], record["exception"] and record["exception"].value
        # The caller may have spelled out the exception that it is handling.
        if handled := sys.exception():
            if (spelled := traceback.format_exc().rstrip()) in text:
                text, error = text.replace(spelled, ""), handled
            if not self._show_messages:
                text = text.replace(repr(handled), type(handled).__name__)
        trace = "".join(self._trace(error, set())) if error else ""
        self.write(record["level"].name, text, record["extra"], trace)

    def write(self, level: str, text: str, extra: Mapping[str, object], trace: str = "") -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        text = self._clean(text.rstrip())
        fields = {
            name: value if _is_number(value) else self._clean(str(value))
            for name, value in extra.items()
            if value is not None
        }
        trace = self._secrets.sub(_HIDDEN, trace.rstrip())
        if self._as_json:
            event = {"time": time, "level": level, "message": text}
            fields |= {"exception": trace} if trace else {}
            lines = [json.dumps(event | fields | event)]
        else:
            bound = " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())
            lines = [f"{time} {level:7} {f'[{bound}] ' if bound else ''}{text}"]
            lines += [f"    | {line}" for line in trace.split("\n") if trace]
        self.stream.write("".join(printable(line) + "\n" for line in lines))
        self.stream.flush()

    def _clean(self, text: str) -> str:
        return self._secrets.sub(_HIDDEN, text)[:_LONGEST_TEXT]

    def _trace(self, error: BaseException, seen: set[int]) -> Iterator[str]:
        """As Python prints it, but for the messages."""
        seen.add(id(error))
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        for inner in (cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
            if inner is not None and id(inner) not in seen:
                yield from self._trace(inner, seen)
                yield "That led to:\n"
        yield "Traceback (most recent call last):\n"
        yield from traceback.format_tb(error.__traceback__)
        kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
        if self._show_messages:
            yield f"{kind}: {str(error)[:_LONGEST_TEXT]}\n"
        elif isinstance(error, OSError) and error.strerror:
            yield f"{kind}: {error.strerror}\n"
        else:
            yield f"{kind} (its message shows with --log-level debug)\n"


class _FromLogging(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
            theirs = logger.bind(library=record.name).opt(exception=record.exc_info)
            theirs.log(level, "{}", record.getMessage())


class _Prints(io.TextIOBase):
    """Stands in for stderr, and makes an event of each line that is printed there."""

    def __init__(self, log: _Log) -> None:
        self._log = log
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        *lines, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).split("\n")
        for line in filter(str.strip, lines):
            level = "ERROR" if line.startswith("error: ") else "INFO"
            self._log.write(level, line.removeprefix("error: "), {})
        return len(text)

    def fileno(self) -> int:
        return self._log.stream.fileno()


def _log_uncaught(error: BaseException | None) -> None:
    logger.opt(exception=error).error("Nothing caught this exception")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _quoted(value: object) -> str:
    return str(value) if re.fullmatch(r"[\w./:@+-]+", str(value)) else json.dumps(value)
