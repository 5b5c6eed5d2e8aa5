"""Writing results, so that a reader sees the old file or the whole new one."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from coordinator.protocol.errors import InferqError

STDOUT = Path("-")


def check_writable(path: Path) -> None:
    """Fail now, rather than after hours of work."""
    if path == STDOUT:
        return
    with _naming(path):
        if path.is_dir():
            raise InferqError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InferqError(f"Cannot write {path}: it is read-only.")
        if not _is_stream(path):
            draft = _draft_beside(path.resolve())
            draft.touch()
            draft.unlink()


def write_results(path: Path, results: Iterable[dict[str, Any]]) -> None:
    with _naming(path), _open(path) as file:
        for result in results:
            file.write(json.dumps(result, ensure_ascii=file.isatty()) + "\n")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    # Half a surrogate pair has no UTF-8 form; its backslash form is its JSON escape.
    encoding: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace"}
    if path == STDOUT:
        with open(sys.stdout.fileno(), "w", closefd=False, **encoding) as file:
            yield file
    elif _is_stream(path):
        with path.open("w", **encoding) as file:
            yield file
    else:
        target = path.resolve()
        draft = _draft_beside(target)
        try:
            with draft.open("x", **encoding) as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device is written in place: a rename would replace the thing itself."""
    return path.exists() and not path.is_file()


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".inferq-{secrets.token_hex(6)}.tmp")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader, such as `head`, has had enough; typer ends quietly.
    except OSError as error:
        raise InferqError(f"Cannot write {path}: {error.strerror}.") from None
