"""The process that `precompile` starts. Its arguments are those of `compile_kernels`.

It prepares a tiny model as a worker would, so it needs no list of kernels or of their signatures.
"""

import os
import sys

from inferq.processes import exit_with_parent
from worker.imports import import_transformers, long_lived

_POOL_BYTES = 2**20


def compile_kernels(dtype: str, stored: str, quantize: str) -> None:
    """`stored` is the checkpoint's dtype, which decides that of the packed weights."""
    with long_lived():
        import_transformers()
        import torch

        from worker.engine.startup import start_engine
        from worker.model.attention.interface import IMPLEMENTATION, use_attention
        from worker.model.checks.probe import PROBE_BLOCKS, Probe
        from worker.model.random_models import TINY, random_model, runner_for
        from worker.model.runner import Runner

    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    stock, model = (
        random_model("llama", TINY, cpu, getattr(torch, stored)).to(getattr(torch, dtype))
        for _ in range(2)
    )
    # Attention and the sampler come first, since the worker begins with the others.
    probe = Probe(stock)
    use_attention(stock, IMPLEMENTATION)
    runner = Runner(stock, None, lambda _: None)
    runner.allocate(PROBE_BLOCKS)
    probe.check(runner)
    start_engine(runner, cpu)
    runner_for(model, _POOL_BYTES, quantize or None)


if __name__ == "__main__":
    exit_with_parent()
    os.nice(19)  # The worker's threads wait for each other, so none of them may wait for this.
    compile_kernels(*sys.argv[1:])
    os._exit(0)
