"""Speeds up the import of torch and transformers. Nothing is left out, and nothing stubbed."""

import atexit
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

_search_for_module = inspect.getmodule


@contextmanager
def long_lived() -> Iterator[None]:
    """Keep the garbage collector off what exists by the end of this block, now and later.

    The libraries make so many lasting objects that going over them would take a fifth of a
    worker's start, and half a second at each later collection.
    """
    gc.disable()
    try:
        with patch.object(inspect, "getmodule", _module_of):
            yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.


def import_transformers() -> None:
    """To be called before anything takes a class from it.

    transformers reads the source of all its models to learn what they export, and does so again
    for `transformers.models`. It remembers the first answer under the folder's path, but asks
    the second time with the path of the folder's `__init__.py`, which it takes to mean the same.
    """
    import_module("torch")
    from transformers.utils import import_utils

    define = import_utils.define_import_structure

    def define_for_folder(path: str, *others: Any, **named: Any) -> Any:
        file = Path(path)
        return define(file.parent if file.name == "__init__.py" else path, *others, **named)

    with patch.object(import_utils, "define_import_structure", define_for_folder):
        import_module("transformers.models")


def _module_of(thing: Any, filename: str | None = None) -> ModuleType | None:
    """torch notes where each operator is defined, for which `inspect` resolves every module's path.

    A frame's globals name its module at once.
    """
    if inspect.isframe(thing):
        module = sys.modules.get(thing.f_globals.get("__name__", ""))
        if getattr(module, "__file__", None) == thing.f_code.co_filename:
            return module
    return _search_for_module(thing, filename)
