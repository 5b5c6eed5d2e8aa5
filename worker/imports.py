"""Speeds up the import of torch and transformers."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """Keep the garbage collector off what exists by the end of this block, now and later.

    The libraries make so many lasting objects that going over them would take a fifth of a
    worker's start, and half a second at each later collection.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.
