"""Turns a loaded model into a runner that is checked and compiled."""

import torch
from transformers import PreTrainedModel

from worker.model.errors import LoadError, NotPaged
from worker.model.loading import LoadedModel
from worker.model.packing import pack_weights
from worker.model.probe import Probe
from worker.model.runner import Runner
from worker.options import WorkerOptions

_LEAST_CPU_POOL_BYTES = 2**30
_GPU_POOL_SHARE = 0.7
"""Of the memory that the weights leave free. The rest is for a step's activations."""


def prepare_runner(loaded: LoadedModel, options: WorkerOptions) -> Runner:
    """The model is changed in place, even if this raises `NotPaged`.

    The ranks of a sharded model call this together, so each must make the same forward passes.
    """
    model = loaded.model
    pool_bytes = options.kv_cache_bytes or _default_pool_bytes(model)
    probe = Probe(model)
    if model.device.type == "cpu":
        from worker.kernels.simd import share_torch_threads  # A GPU machine need not have numba.

        share_torch_threads()
        pack_weights(model, model.dtype)
    try:
        runner = Runner(model, pool_bytes, loaded.span)
        if runner.blocks < 2:
            raise LoadError(f"--kv-cache-size must be at least {2 * runner.block_bytes} bytes")
        probe.check(runner)
    except (NotImplementedError, TypeError) as error:
        raise NotPaged(str(error)) from error
    return runner


def _default_pool_bytes(model: PreTrainedModel) -> int:
    if model.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(model.device)
        return int(free * _GPU_POOL_SHARE)
    return max(_LEAST_CPU_POOL_BYTES, sum(weight.nbytes for weight in model.parameters()) // 2)
