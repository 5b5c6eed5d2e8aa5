"""Turns a loaded model into an engine that is checked, compiled and ready."""

import torch
from transformers import PreTrainedModel

from worker.engine.drawing import draw
from worker.engine.engine import Engine
from worker.engine.scheduler import Limits
from worker.model.loading import LoadError
from worker.model.packing import pack_weights
from worker.model.probe import Probe
from worker.model.runner import Runner

_LIMITS = {
    "cpu": Limits(step_tokens=512, sequences=64),
    "cuda": Limits(step_tokens=4096, sequences=256, logit_rows=1024),
}
_LEAST_CPU_POOL_BYTES = 2**30
_GPU_POOL_SHARE = 0.7
"""Of the memory that the weights leave free. The rest is for a step's activations."""


def start_engine(
    model: PreTrainedModel, kv_cache_bytes: int | None = None, limits: Limits | None = None
) -> Engine:
    """The model is changed in place, and from then on runs only through the engine."""
    device, pool_bytes = model.device, kv_cache_bytes or _default_pool_bytes(model)
    probe = Probe(model)
    if device.type == "cpu":
        from worker.kernels.simd import share_torch_threads  # A GPU machine need not have numba.

        share_torch_threads()
        pack_weights(model, model.dtype)
    try:
        runner = Runner(model, pool_bytes)
        if runner.blocks < 2:
            raise LoadError(f"--kv-cache-size must be at least {2 * runner.block_bytes} bytes")
        probe.check(runner)
    except (NotImplementedError, TypeError) as error:
        raise LoadError(f"{type(model).__name__} cannot run on the engine: {error}") from error
    # The probe has compiled the attention kernels, and this compiles the last one.
    draw(torch.zeros(1, 2, device=device), torch.zeros(1, 2, dtype=torch.int64, device=device))
    return Engine(runner, limits or _LIMITS[device.type])


def _default_pool_bytes(model: PreTrainedModel) -> int:
    if model.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(model.device)
        return int(free * _GPU_POOL_SHARE)
    return max(_LEAST_CPU_POOL_BYTES, sum(weight.nbytes for weight in model.parameters()) // 2)
