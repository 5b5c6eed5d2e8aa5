"""Chooses a device and a dtype, and tells how much memory the device has left."""

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from inferq.protocol.worker_options import WorkerOptions
from worker.model.errors import LoadError

_CGROUP_FILES = {
    # By the controllers that /proc/self/cgroup names, which are none in version 2.
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def choose_device(options: WorkerOptions) -> torch.device:
    """A GPU also becomes the current one, so that nothing opens a context on another."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if options.device == "cpu" or (options.device == "auto" and not gpus):
        if options.gpu_memory_utilization is not None:
            raise LoadError("--gpu-memory-utilization cannot apply to a CPU: use --kv-cache-size")
        return torch.device("cpu")
    index = int(options.device.partition(":")[2] or 0)
    if index >= gpus:
        seen = ", ".join(f"cuda:{each}" for each in range(gpus)) or "no CUDA device"
        raise LoadError(f"--device is {options.device}, but torch {torch.__version__} sees {seen}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(options: WorkerOptions, device: torch.device) -> torch.dtype:
    if options.quantize and (device.type != "cpu" or options.dtype == "float16"):
        raise LoadError("--quantize applies only on a CPU, with --dtype float32 or bfloat16")
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def choose_kv_dtype(options: WorkerOptions, dtype: torch.dtype) -> torch.dtype:
    """Beside 8-bit weights, float32 keys and values would be most of what a decoding step reads."""
    return torch.bfloat16 if options.quantize else dtype


def takes_cuda_path(device: torch.device) -> bool:
    """Under Triton's interpreter a CPU does too, very slowly, so that the path can be tested."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "can't allocate memory" in str(error)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return available_ram()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def release_freed_ram() -> None:
    """Over a load, glibc would keep nearly every passing copy of a weight."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_ram(root: Path = Path("/")) -> int:
    """What the machine has available, or less under a container's or a Slurm job's limit."""
    try:
        machine = 1024 * _value((root / "proc/meminfo").read_text(), "MemAvailable:")
        return max(0, min([machine, *_free_in_cgroups(root)]))
    except FileNotFoundError:  # Not Linux.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controllers]
        own = Path(group.lstrip("/"))
        for ancestor in [own, *own.parents]:
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            try:
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stat = (folder / "memory.stat").read_text()
            except (OSError, ValueError):  # The group is hidden from us, or its limit is "max".
                continue
            # Cached files, such as a checkpoint that was just downloaded, can be reclaimed.
            cached = sum(_value(stat, f"{prefix}{age}_file") for age in ("active", "inactive"))
            yield limit - usage + cached


def _value(table: str, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", table, re.MULTILINE)
    return int(found[1]) if found else 0
