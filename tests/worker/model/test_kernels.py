"""The CPU kernels, and the layers made of them, against torch and transformers."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import linear
from transformers import AutoTokenizer

from benchmarks.workloads import text
from inferq.protocol.worker_options import WorkerOptions
from tests.tiny_models import save_tiny_model
from tests.tiny_pooling import save_embedder
from tests.worker.backends.direct import make_backend
from tests.worker.engines import CPU, SMOLLM, load
from worker.backends.selection import load_local_backend
from worker.engine.block_pool import BlockPool
from worker.engine.plan import Plan
from worker.engine.sequence import Sampling, Sequence
from worker.model.checks.probe import logit_error
from worker.model.cpu import packing
from worker.model.cpu.kernels.epilogue import ADD, STORE
from worker.model.cpu.kernels.simd import as_array, as_tensor, empty
from worker.model.cpu.weights import GATES, Packer
from worker.model.errors import LoadError
from worker.model.forms import ACTIVATIONS
from worker.model.load.loading import load_model
from worker.model.preparation import prepare_runner
from worker.model.step import blank_step

PROMPT = [int(token) for token in np.random.default_rng(0).integers(300, size=70)]
# Rows, outputs and inputs on both sides of a tile, a panel and a block of rows.
SHAPES = [(1, 1, 2), (5, 33, 66), (13, 64, 30), (37, 95, 64), (53, 170, 64), (300, 40, 1030)]
SHAPES += [(rows, 300, 34) for rows in (1, 2, 3, 4, 6, 7, 140)]  # Several panels at once.


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_products_equal_torchs(rows, outputs, inputs, dtype):
    packer = Packer(dtype, int8=False)
    states = noise(rows, inputs).to(dtype)
    gate, up, bias = noise(2, outputs, inputs).to(dtype)[0], -noise(outputs, inputs), noise(outputs)
    up = up.to(dtype)
    expected = linear(states.float(), gate.float(), bias)
    operand = as_array(states, packer.operand)

    packed = packer.pack(gate, bias)
    torch.testing.assert_close(as_tensor(packed.times(operand)), expected, atol=1e-3, rtol=1e-5)

    stream = np.ones((rows, outputs), np.float32)
    packed.into(stream, operand, ADD)
    torch.testing.assert_close(as_tensor(stream), expected + 1, atol=1e-3, rtol=1e-5)

    inner = empty((rows, outputs), packer.operand)
    packed = packer.pack(torch.cat([gate, up]), torch.cat([bias, -bias]), gated=True)
    rounding = 2**-7 if packer.operand is torch.bfloat16 else 1e-4
    for name, activation in ACTIVATIONS.items():
        packed.into(inner, operand, GATES[name])
        gated = activation(expected) * linear(states.float(), up.float(), -bias)
        torch.testing.assert_close(as_tensor(inner).float(), gated, atol=0.02, rtol=rounding)


@pytest.mark.parametrize("threads", [1, 2, 3, 50])
@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 1, 0), (5, 0, 70, 1, 0), (1,) * 9])
def test_grouped_products_equal_those_of_each_expert(monkeypatch, counts, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    packer, starts = Packer(torch.float32, int8=False), np.cumsum([0, *counts])
    weights, biases = noise(len(counts), 170, 30), noise(len(counts), 170)
    weights[0] = weights[0].bfloat16()  # Which must not have the others narrowed.
    states = noise(sum(counts), 30)
    got = packer.pack_experts(weights, biases).times(states.numpy(), starts, STORE)
    expected = torch.cat([*map(linear, states.split(counts), weights, biases)])
    torch.testing.assert_close(as_tensor(got), expected, atol=1e-4, rtol=1e-5)


def test_a_rows_product_does_not_depend_on_the_rows_beside_it():
    packed = Packer(torch.float32, int8=False).pack(noise(300, 64).bfloat16().float(), None)
    states = noise(400, 64).numpy()
    together = packed.times(states)
    for rows in (1, 3, 5, 9, 50):
        assert np.array_equal(together[7:][:rows], packed.times(states[7:][:rows]))


def paged_logits(folder, **settings):
    options = WorkerOptions(model=str(folder), kv_cache_bytes=2**20, **settings)
    loaded = load_model(options, CPU)
    runner = prepare_runner(loaded, options)
    plan = Plan(BlockPool(runner.blocks))
    sampling = Sampling(max_tokens=1, top_logprobs=0, score_prompt=True)
    plan.add(Sequence(list(PROMPT), sampling), len(PROMPT))
    return runner.run(plan.close()).roll(-1, 0), runner.fused_layers


@torch.inference_mode()
def stock_logits(folder):
    return load(folder).model(torch.tensor([PROMPT])).logits[0]


def test_a_lost_kernel_or_fusion_is_a_warning(tiny_llama, monkeypatch):
    assert "warnings" not in make_backend(tiny_llama).details()
    [warning] = make_backend(tiny_llama, dtype="float16").details()["warnings"]
    assert "plain torch" in warning
    monkeypatch.setattr(packing.CpuFusedLayer, "_finish", lambda *_: None)
    details = make_backend(tiny_llama).details()
    assert details["path"] == "paged"
    [warning] = details["warnings"]
    assert "2 of 2 layers are left unfused" in warning


@pytest.mark.parametrize("amx", sorted({False, packing.has_amx()}))
def test_bfloat16_is_as_exact_as_transformers_own(tiny_llama, monkeypatch, amx):
    monkeypatch.setattr(packing, "has_amx", lambda: amx)
    exact = stock_logits(tiny_llama)
    with torch.inference_mode():
        stock = load(tiny_llama).model.bfloat16()(torch.tensor([PROMPT])).logits[0].float()
    logits, fused_layers = paged_logits(tiny_llama, dtype="bfloat16")
    assert fused_layers == (0 if amx else 2)
    assert logit_error(logits, exact) < 1.5 * logit_error(stock, exact)


def test_int8_is_close_but_not_equal(tiny_llama):
    logits, fused_layers = paged_logits(tiny_llama, dtype="float32", quantize="int8")
    assert fused_layers == 2
    assert 1e-3 < logit_error(logits, stock_logits(tiny_llama)) < 0.08


def test_int8_logits_are_the_same_to_the_bit_however_a_prompt_is_cut(tiny_llama):
    """Rounding would turn a difference in the last bit into one that can change a token."""
    options = WorkerOptions(model=str(tiny_llama), dtype="float32", quantize="int8")
    runner = prepare_runner(load_model(options, CPU), replace(options, kv_cache_bytes=2**20))

    def logits(*bounds):
        steps = [blank_step([range(*span)], np.arange(3)[None]) for span in pairwise(bounds)]
        tokens = np.array(PROMPT)
        return torch.cat([runner.run(replace(s, tokens=tokens[s.positions])) for s in steps])

    assert torch.equal(logits(0, 70), logits(0, 33, 34, 36, 41, 69, 70))


def test_int8_keeps_the_distributions_of_a_trained_model():
    """Its inputs have outliers, which random weights do not give."""
    options = WorkerOptions(model=SMOLLM, dtype="float32", quantize="int8", kv_cache_bytes=2**24)
    loaded = load_model(options, CPU)
    tokens = np.array(AutoTokenizer.from_pretrained(SMOLLM).encode(text(random.Random(0), 200)))
    with torch.inference_mode():
        exact = loaded.model(torch.from_numpy(tokens)[None]).logits[0].log_softmax(1)
    runner = prepare_runner(loaded, options)
    step = replace(blank_step([range(len(tokens))], np.arange(8)[None]), tokens=tokens)
    divergence = (exact.exp() * (exact - runner.run(step).log_softmax(1))).sum(1).mean()
    assert runner.fused_layers == 30
    assert divergence < 0.004


def test_int8_shows_in_the_fingerprint(tiny_llama):
    options = WorkerOptions(model=str(tiny_llama), dtype="float32", quantize="int8")
    details = load_local_backend(options).details()
    assert details["fingerprint"].endswith("-float32-int8")
    assert details["quantize"] == "int8"


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float16"), ("bloom", "float32")])
def test_int8_is_refused_by_name_where_it_cannot_apply(tmp_path, family, dtype):
    folder = save_tiny_model(family, tmp_path)
    with pytest.raises(LoadError, match="--quantize"):
        load_local_backend(WorkerOptions(model=str(folder), dtype=dtype, quantize="int8"))


def test_the_kernels_are_right_on_a_cpu_without_avx512(tiny_llama, tmp_path):
    """numba is told to compile for the oldest x86-64, in a process of its own."""
    script = f"""
from tests.worker.model.test_kernels import logit_error, paged_logits, stock_logits
from tests.worker.pooling.test_packing import checked
from worker.model.cpu.kernels.tiles import MULTIPLIES_BFLOAT16, PANEL
folder = {str(tiny_llama)!r}
logits, fused = paged_logits(folder, dtype="float32")
print(PANEL, MULTIPLIES_BFLOAT16, fused, logit_error(logits, stock_logits(folder)) < 1e-5)
print(checked({str(save_embedder(tmp_path))!r})[2]["fused_layers"])
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["16", "False", "2", "True", "2"]
