"""How a worker is set up. Free of torch, so that the command line can build it at once."""

from dataclasses import dataclass
from typing import NamedTuple


class Adapter(NamedTuple):
    name: str
    path: str


class Stage(NamedTuple):
    number: int
    """From 1."""
    total: int


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    model: str
    """A name on the Hugging Face hub, or a local folder."""
    served_names: tuple[str, ...] = ()
    """Further names that the model answers to."""
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False
    adapters: tuple[Adapter, ...] = ()
    upstream: str | None = None
    """The URL of another server, which then does the generating."""

    device: str = "auto"
    dtype: str = "auto"
    """`auto` is bfloat16 where the device has instructions for it, and float32 elsewhere."""
    threads: int | None = None
    kv_cache_bytes: int | None = None
    """The size of the KV pool on each device; by default it follows from the device's memory."""
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None

    world_size: int = 1
    stage: Stage | None = None
    split_layers: tuple[int, ...] = ()
    """The first layer, counted from 0, of each stage after the first. By default an even split."""
    link_host: str = "127.0.0.1"
    link_port: int = 0

    log_level: str = "INFO"
    stall_seconds: float = 600.0
    """A worker whose engine spends this long on one step gives up its jobs and exits."""

    @property
    def names(self) -> list[str]:
        """All that a request may give as its `model`."""
        adapters = [adapter.name for adapter in self.adapters]
        return list(dict.fromkeys([self.model, *self.served_names, *adapters]))
