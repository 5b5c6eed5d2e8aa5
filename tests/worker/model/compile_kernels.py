"""Compiles the Triton kernels for GPUs that are not here, with the arguments that they really get.

`python -m tests.worker.model.compile_kernels 80 90` prints a line of JSON for each compiled form.
"""

import json
import sys

import torch
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from worker.model.attention.interface import LayerShape, Scoring
from worker.model.cuda import gumbel
from worker.model.cuda.attention import TritonAttention
from worker.model.cuda.attention_check import _steps, cascading_step
from worker.model.cuda.layer import CudaFusedLayer
from worker.model.forms import ACTIVATIONS, GatedMlp, Norm
from worker.model.fusion import LayerParts

CPU = torch.device("cpu")


class AbsentDriver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability  # Triton keeps each device's kernels apart.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


def launch_attention(heads, shape, scoring, dtype):
    attention = TritonAttention([shape], 16, dtype, CPU)
    sizes = [(heads, shape.key_size), shape[:2], (shape.kv_heads, shape.value_size)]
    attention.least_saved = 0
    for programs, step in zip((1, 1, 1, 528, 528), [*_steps(), cascading_step()], strict=True):
        attention.programs = programs
        attention.begin(step)
        states = [torch.zeros(len(step.tokens), *size, dtype=dtype) for size in sizes]
        attention.attend(
            0, *states, scoring._replace(window=None) if attention.prefixes else scoring
        )


def launch_layer(dtype, head_norms, activation, hidden=256, size=128):
    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, dtype=dtype)

    def norm(width):
        return Norm(torch.ones(width, dtype=dtype), 1e-5)

    parts = LayerParts(
        attention_norm=norm(hidden),
        qkv=[linear(hidden, heads * size) for heads in (4, 1, 1)],
        head_norms=[norm(size)] * 2 * head_norms,
        heads=4,
        kv_heads=1,
        head_size=size,
        scoring=Scoring(1),
        output=linear(4 * size, hidden),
        mlp_norm=norm(hidden),
        mlp=GatedMlp([linear(hidden, 96)] * 2, linear(96, hidden), activation),
        update_norms=[] if activation == "silu" else [norm(hidden)] * 2,
        scale=1.0,
        is_last=False,
    )
    rotary = tuple(torch.zeros(2, 1, 3, size, dtype=dtype))
    states = torch.zeros(1, 3, hidden, dtype=dtype)
    CudaFusedLayer(parts)(states, position_embeddings=rotary, paged_attend=lambda query, *_: query)


def launch_all(capability):
    """Llama 3's attention on Hopper. Elsewhere it has a window, a soft cap and sinks too."""
    sinks = torch.zeros(32, dtype=torch.bfloat16)
    scoring = Scoring(0.09) if capability == 90 else Scoring(0.09, 4096, 50.0, sinks=sinks)
    launch_attention(32, LayerShape(8, 128, 128), scoring, torch.bfloat16)
    for activation in ACTIVATIONS:
        launch_layer(torch.bfloat16, capability != 90, activation)
    logits, keys = torch.zeros(2, 9), torch.zeros(2, 2, dtype=torch.int64)
    gumbel.sample_tokens(logits, keys, *([] if capability == 90 else [logits, torch.ones(2)]))


@torch.inference_mode()
def main(capabilities, launch=launch_all):
    run, compiled = JITFunction.run, {}

    def compile_only(function, *args, warmup, **keywords):
        kernel = run(function, *args, warmup=True, **keywords)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    for capability in capabilities:
        driver.set_active(AbsentDriver(capability))
        launch(capability)
    for kernel in compiled.values():
        facts = {
            "name": kernel.name,
            "capability": kernel.metadata.target.arch,
            "shared": kernel.metadata.shared,
            "bytes": len(kernel.asm["cubin"]),
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(facts))
    return list(compiled.values())


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]])
