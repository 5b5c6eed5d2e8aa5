"""The kernels of a fused layer on a CPU."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from inferq.protocol.worker_options import WorkerOptions
from worker.doctor.findings import Result
from worker.doctor.kernels.common import (
    EPSILON,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KV_HEADS,
    rotate_with_torch,
)
from worker.doctor.kernels.measurement import Bench, Work
from worker.model.attention.interface import IMPLEMENTATION
from worker.model.cpu.kernels.epilogue import GATE
from worker.model.cpu.kernels.rows import normalise, split_and_rotate
from worker.model.cpu.kernels.simd import as_array, as_tensor, empty
from worker.model.cpu.packing import OneDnnLinear, pack_model
from worker.model.cpu.weights import Packer
from worker.model.random_models import TINY, random_model

_TOKENS = 128
_INT8_TOLERANCE = 0.05


def _of_a_fused_layer(check: Callable[[WorkerOptions], Result]) -> Callable[..., Result]:
    def unless_unused(options: WorkerOptions) -> Result:
        if isinstance(_pack(Bench(options).noise(2, 2), bool(options.quantize)), OneDnnLinear):
            return Result("skipped", "a worker fuses no layer where oneDNN multiplies")
        return check(options)

    return unless_unused


def prefill_product(options: WorkerOptions) -> Result:
    return _product(options, _TOKENS, Work(flops=2 * _TOKENS * HIDDEN**2))


def decode_product(options: WorkerOptions) -> Result:
    return _product(options, 1, Work(bytes=(1 if options.quantize else 2) * HIDDEN**2))


@_of_a_fused_layer
def gated_product(options: WorkerOptions) -> Result:
    bench, int8, outputs = Bench(options), bool(options.quantize), HIDDEN // 2
    packer, states = Packer(bench.dtype, int8), bench.noise(_TOKENS, HIDDEN)
    gate, up = _weight(bench, 2 * outputs).chunk(2)
    packed = packer.pack(torch.cat([gate, up]), None, gated=True)
    operand, out = as_array(states, packer.operand), empty((_TOKENS, outputs), packer.operand)

    def kernel() -> Tensor:
        packed.into(out, operand, GATE)
        return as_tensor(out)

    def reference() -> Tensor:
        return silu(linear(states, gate)) * linear(states, up)

    work = Work(flops=4 * _TOKENS * HIDDEN * outputs)
    return bench.compare(kernel, reference, work, int8 * _INT8_TOLERANCE)


@_of_a_fused_layer
def norm(options: WorkerOptions) -> Result:
    bench = Bench(options)
    states, weight = bench.noise(_TOKENS, HIDDEN).float(), bench.noise(HIDDEN).float()
    out = empty(states.shape, Packer(bench.dtype, bool(options.quantize)).operand)

    def kernel() -> Tensor:
        normalise(out, states.numpy(), weight.numpy(), EPSILON)
        return as_tensor(out)

    work = Work(bytes=states.nbytes + out.nbytes)
    return bench.compare(kernel, lambda: rms_norm(states, [HIDDEN], weight, EPSILON), work)


@_of_a_fused_layer
def rotary(options: WorkerOptions) -> Result:
    bench, counts = Bench(options), (HEADS, KV_HEADS, KV_HEADS)
    states = bench.noise(_TOKENS, sum(counts), HEAD_SIZE).float()
    cos, sin = bench.noise(2, _TOKENS, HEAD_SIZE)
    arrays = (states.flatten(1).numpy(), as_array(cos, bench.dtype), as_array(sin, bench.dtype))
    outs = [empty((_TOKENS, heads, HEAD_SIZE), bench.dtype) for heads in counts]

    def kernel() -> Tensor:
        split_and_rotate(*outs, *arrays, np.empty((2, 0), np.float32), 0.0)
        return torch.cat([as_tensor(out) for out in outs], 1)

    def reference() -> Tensor:
        rotated, values = states.split([HEADS + KV_HEADS, KV_HEADS], 1)
        return torch.cat([rotate_with_torch(rotated, cos, sin), values], 1)

    work = Work(bytes=states.nbytes + sum(out.nbytes for out in outs))
    return bench.compare(kernel, reference, work)


def _product(options: WorkerOptions, rows: int, work: Work) -> Result:
    bench, int8 = Bench(options), bool(options.quantize)
    weight, states = _weight(bench, HIDDEN), bench.noise(rows, HIDDEN)
    packed = _pack(weight, int8)
    calls = (lambda: packed(states), lambda: linear(states, weight))
    result = bench.compare(*calls, work, int8 * _INT8_TOLERANCE)
    if isinstance(packed, OneDnnLinear):
        return replace(result, summary=f"{result.summary} (oneDNN, on AMX)")
    return result


def _pack(weight: Tensor, int8: bool) -> nn.Module:
    """As a layer of a model, so that the worker's own code chooses the kernel."""
    model = random_model("llama", TINY, weight.device, weight.dtype)
    model.set_attn_implementation(IMPLEMENTATION)
    stock = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    stock.weight = nn.Parameter(weight, requires_grad=False)
    model.add_module("product", stock)
    pack_model(model, int8)
    return model.get_submodule("product")


def _weight(bench: Bench, outputs: int) -> Tensor:
    """With values that bfloat16 holds, as those of most checkpoints are."""
    return torch.randn(outputs, HIDDEN).div(HIDDEN**0.5).bfloat16().to(bench.dtype)
