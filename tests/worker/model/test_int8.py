"""Products in 8-bit integers, and every variant of the kernels that this processor can run."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from llvmlite.binding import get_host_cpu_features
from torch import nn
from torch.nn.functional import linear, silu

from worker.model.cpu.kernels.epilogue import ADD, GATE, STORE
from worker.model.cpu.kernels.integer_tiles import INSTRUCTION, PANEL
from worker.model.cpu.kernels.simd import as_array, as_tensor
from worker.model.cpu.smoothing import measuring_inputs
from worker.model.cpu.weights import Packer

# Rows, outputs and inputs on both sides of a tile, a panel, a block of inputs and one of rows.
SHAPES = [(1, 3, 2), (5, 33, 66), (13, 96, 64), (37, 300, 192), (300, 170, 2050)]
SHAPES += [(rows, 300, 64) for rows in (1, 2, 3, 4)]  # Several panels at once.
AVX2 = "sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"
VARIANTS = {
    # The features to compile for, and the panel and the integer instruction that they choose.
    "sse2": ("sse2", "16 portable"),
    "avx2": (AVX2, "16 vpmaddubsw"),
    "avx-vnni": (f"{AVX2} avxvnni", "16 vpdpbusd"),
    # The same code as the last, in the encoding of AVX-512.
    "narrow-vnni": (f"{AVX2} avx512vl avx512vnni", "16 vpdpbusd"),
    "avx512": (AVX512, "32 vpmaddubsw"),
    "avx512-vnni": (f"{AVX512} avx512vnni", "32 vpdpbusd"),
}
HOST = {name for name, present in get_host_cpu_features().items() if present}
# The one that this processor chooses has all the other tests.
OTHER_VARIANTS = [
    name
    for name, (features, chosen) in VARIANTS.items()
    if set(features.split()) <= HOST and chosen != f"{PANEL} {INSTRUCTION}"
]


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def error(got, expected):
    return float((as_tensor(got).float() - expected).norm() / expected.norm())


def int8(weight, bias=None, gated=False):
    return Packer(torch.float32, int8=True).pack(weight, bias, gated)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_products_are_within_the_noise_of_rounding(rows, outputs, inputs):
    states, (gate, up), bias = noise(rows, inputs), noise(2, outputs, inputs), noise(outputs)
    expected, packed = linear(states, gate, bias), int8(gate, bias)
    assert error(packed.times(states.numpy()), expected) < 0.016
    stream = np.ones((rows, outputs), np.float32)
    packed.into(stream, states.numpy(), ADD)
    np.testing.assert_allclose(stream - 1, packed.times(states.numpy()), atol=1e-4)
    int8(torch.cat([gate, up]), None, gated=True).into(stream, states.numpy(), GATE)
    assert error(stream, silu(linear(states, gate)) * linear(states, up)) < 0.03


def test_the_largest_bytes_do_not_saturate():
    """One input alone becomes a block of equal numbers, on both sides."""
    ones = torch.cat([torch.eye(64), -torch.eye(64)])
    assert error(int8(ones).times(ones.numpy()), ones @ ones.T) < 0.01


def test_a_row_does_not_depend_on_its_neighbours_or_the_threads():
    packed, states = int8(noise(200, 128)), noise(50, 128).numpy()
    states[6] *= 1e6
    together, alone = np.empty((50, 200), np.float32), np.empty((1, 200), np.float32)
    packed.into(together, states, STORE, threads=3)
    packed.into(alone, states[7:8], STORE, threads=1)
    assert np.array_equal(together[7:8], alone)


def test_zeros_stay_zeros_and_a_fault_is_not_rounded_away():
    weight, states = noise(4, 64), noise(4, 64).numpy()
    weight[0], states[0], states[1, 5], states[2, 5] = 0, 0, np.nan, np.inf
    out = int8(weight).times(states)
    assert not out[0].any() and out[3, 0] == 0
    assert not np.isfinite(out[1:3]).any() and np.isfinite(out[3]).all()


def test_outlier_inputs_that_were_measured_cost_no_precision():
    """As in a trained model, the weights of a huge input are tiny."""
    sizes = torch.ones(256).index_fill(0, torch.tensor([3, 100]), 300)
    layer = nn.Linear(256, 64, bias=False).requires_grad_(False)
    layer.weight.copy_(noise(64, 256) / sizes)
    with measuring_inputs(layer) as inputs:
        layer(noise(9, 256) * sizes)
    states, packer = noise(20, 256) * sizes, Packer(torch.float32, True, inputs)
    blind, smoothed = (
        error(packer.pack(layer.weight, None, layer=each).times(states.numpy()), layer(states))
        for each in (None, layer)
    )
    assert smoothed < 0.025 and blind > 0.2
    assert not layer._forward_pre_hooks


@pytest.mark.parametrize("counts", [(0, 0, 0), (5, 0, 70, 1, 0)])
def test_grouped_products_equal_those_of_each_expert(counts):
    weights, states = noise(len(counts), 170, 30), noise(sum(counts), 30)
    experts = Packer(torch.float32, int8=True).pack_experts(weights, None)
    got = experts.times(states.numpy(), np.cumsum([0, *counts]), STORE)
    each = [int8(w).times(x.numpy()) for w, x in zip(weights, states.split(counts), strict=True)]
    assert np.array_equal(got, np.concatenate(each))


def check_products():
    """Gives a digest of the integer ones, which is the same on every processor."""
    digest = hashlib.sha256()
    for rows, outputs, inputs in SHAPES:
        test_products_are_within_the_noise_of_rounding(rows, outputs, inputs)
        states, weight = noise(rows, inputs), noise(outputs, inputs).bfloat16().float()
        digest.update(int8(weight).times(states.numpy()))
        product = Packer(torch.float32, int8=False).pack(weight, None)
        assert error(product.times(as_array(states, torch.float32)), linear(states, weight)) < 1e-5
    test_the_largest_bytes_do_not_saturate()
    return digest.hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("variant", OTHER_VARIANTS)
def test_every_variant_of_the_products_is_right(variant):
    """numba is told to compile for another processor, in a process of its own."""
    features, chosen = VARIANTS[variant]
    script = f"""
from {__name__} import check_products
from worker.model.cpu.kernels.integer_tiles import INSTRUCTION, PANEL
print(PANEL, INSTRUCTION, check_products())
"""
    flags = ",".join(f"+{name}" for name in features.split())
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": flags}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == f"{chosen} {check_products()}"
