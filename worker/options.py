"""How a worker is set up. Free of torch, so that the command line can build it at once."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    model: str
    """A name on the Hugging Face hub, or a local folder."""
    dtype: str = "auto"
    """`auto` is bfloat16 where the device has instructions for it, and float32 elsewhere."""
    threads: int | None = None
    kv_cache_bytes: int | None = None
    """The size of the KV pool; by default it follows from the device's memory."""
    stall_seconds: float = 600.0
    """A worker whose engine spends this long on one step gives up its jobs and exits."""
