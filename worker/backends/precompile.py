"""On a machine's first start, a second process compiles the CPU kernels while the model loads.

The two share only the cache on disk, and the worker never waits for the other: it compiles whatever
is not there when it needs it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from inferq.processes import Child, python_command
from inferq.protocol.worker_options import WorkerOptions
from worker.model.load.devices import available_ram, choose_dtype, takes_cuda_path
from worker.model.load.loading import load_config, span_of
from worker.model.load.memory import count_parameters

_PROCESS_BYTES = 2**30
"""That process takes 600 MB."""


@contextmanager
def precompiling(options: WorkerOptions, device: torch.device) -> Iterator[None]:
    if not (dtypes := _dtypes_to_compile(options, device)):
        yield
        return
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    command = python_command("worker.backends.precompile_main", *names, options.quantize or "")
    # Whatever fails there fails in the worker too, which reports it.
    with Path(os.devnull).open("wb") as nowhere:
        # Linux shares the CPU among sessions, so a low priority counts only within one.
        child = Child(command, nowhere, own_session=False)
    try:
        yield
    finally:
        child.stop(0)


def _dtypes_to_compile(options: WorkerOptions, device: torch.device) -> tuple[torch.dtype, ...]:
    """The model's and its checkpoint's. Empty if kernels are cached already, or RAM is short."""
    if takes_cuda_path(device):
        return ()
    from worker.model.cpu.kernels.caching import cache_folder  # A GPU machine need not have numba.

    if (folder := cache_folder()) is None or folder.exists():
        return ()
    config, dtype = load_config(options), choose_dtype(options, device)
    try:
        weights = count_parameters(config, options, span_of(config, options)) * dtype.itemsize
    except Exception:
        return ()  # Loading has the better account of what is wrong.
    if dtype is torch.float16 or 2 * weights + _PROCESS_BYTES > available_ram():
        return ()
    return dtype, torch.bfloat16 if config.dtype is torch.bfloat16 else dtype
