"""A worker's details as table cells. Anyone may write a worker, and give them any form."""

from collections import Counter
from typing import Any, NamedTuple

from coordinator.dashboard.texts import shorten
from coordinator.protocol.records import Worker
from coordinator.store.workers import LIVE


class WorkerRow(NamedTuple):
    worker: Worker
    is_live: bool
    host: str
    devices: str
    build: str
    """How it holds the model: dtype, stage and layers."""
    tokens_per_second: float | None
    kv_use: float | None
    remark: str


def worker_row(worker: Worker) -> WorkerRow:
    details, is_live = worker.details, worker.status in LIVE
    names = details.get("devices") or []
    devices = Counter(map(str, names if isinstance(names, list) else [names]))
    build = [details.get("dtype"), details.get("path")]
    if stage := details.get("stage"):
        layers = details.get("layers")
        span = "-".join(map(str, layers)) if isinstance(layers, list) else layers
        build = [f"stage {stage}", span and f"layers {span}"]
    missing = is_live and details.get("waiting_for")
    return WorkerRow(
        worker,
        is_live,
        shorten(str(details.get("host", "")), 100),
        shorten(", ".join(name + f" x{n}" * (n > 1) for name, n in devices.items()), 100),
        shorten(" · ".join(map(str, filter(None, build))), 100),
        _amount(details.get("tokens_per_second"), 1e12) if is_live else None,
        _amount(details.get("kv_use"), 1) if is_live else None,
        shorten(worker.error or (f"Waiting for {missing}." if missing else ""), 500),
    )


def _amount(value: Any, most: float) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value <= most else None
