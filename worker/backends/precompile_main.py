"""The process that `precompile` starts. Its arguments are those of `compile_kernels`.

It prepares a tiny model as a worker would, so it needs no list of kernels or of their signatures.
"""

import os
import sys

from inferq.processes import exit_with_parent
from inferq.protocol.worker_options import WorkerOptions
from worker.imports import import_transformers, long_lived

_POOL_BYTES = 2**20


def compile_kernels(dtype: str, stored: str, quantize: str) -> None:
    """`stored` is the checkpoint's dtype, which decides that of the packed weights.

    The order is the reverse of the worker's, so that the two share the work until they meet.
    """
    with long_lived():
        import torch

        from worker.engine.sampling import sampler

    torch.set_num_threads(1)
    sampler.compile_kernels(cpu := torch.device("cpu"))

    with long_lived():
        import_transformers()
        from worker.model.attention.interface import IMPLEMENTATION, use_attention
        from worker.model.checks.probe import PROBE_BLOCKS, Probe
        from worker.model.load.devices import choose_kv_dtype
        from worker.model.random_models import TINY, random_model, runner_for
        from worker.model.runner import Runner

    unfused, model = (
        random_model("llama", TINY, cpu, getattr(torch, stored)).to(getattr(torch, dtype))
        for _ in range(2)
    )
    probe = Probe(unfused, quantized=bool(quantize))
    use_attention(unfused, IMPLEMENTATION)
    options = WorkerOptions(model="random", quantize=quantize or None)
    attention_alone = Runner(unfused, None, lambda _: None, choose_kv_dtype(options, model.dtype))
    attention_alone.allocate(PROBE_BLOCKS)
    probe.check(attention_alone)
    runner_for(model, _POOL_BYTES, options.quantize)


if __name__ == "__main__":
    exit_with_parent()
    if sys.platform == "linux":
        # The worker's threads spin while they wait for each other, so none may wait for this one.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    compile_kernels(*sys.argv[1:])
    os._exit(0)
