"""Tests of the CUDA back end as a whole, which raise if it is wrong.

On a CPU they run in Triton's interpreter, which is slow and has no bfloat16, and so do less.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.testing import assert_close
from transformers import PreTrainedModel

from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.engine.startup import start_engine
from worker.model.attention.interface import LayerShape, Scoring
from worker.model.attention.reference import ReferenceAttention
from worker.model.checks.probe import logit_error
from worker.model.cuda.attention import TritonAttention
from worker.model.cuda.attention_check import cascading_step
from worker.model.cuda.runner import CudaRunner
from worker.model.random_models import TINY, random_model, runner_for
from worker.model.runner import Runner
from worker.model.step import BLOCK_SIZE, Indices, Step

_POOL_BYTES = 2**22
_WINDOWED = {"sliding_window": 8, "head_dim": 32, "layer_types": ["sliding_attention"]}
_TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, tuple[dict[str, Any], int]] = {
    # Each with the number of layers that must be fused.
    "qwen3": ({**_WINDOWED, "use_sliding_window": True, "num_key_value_heads": 2}, 1),
    "llama": ({"attention_bias": True, "mlp_bias": True}, 1),
    "gemma2": ({**_WINDOWED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}, 1),
    "gpt2": ({"num_hidden_layers": 2, "scale_attn_by_inverse_layer_idx": True}, 0),
    "qwen2": ({**_WINDOWED, **_TWO_KINDS, "use_sliding_window": True}, 2),
    "mixtral": ({"num_local_experts": 4, "num_experts_per_tok": 2}, 1),
}


def a_long_context_is_split_and_joined(device: torch.device) -> None:
    length = 20_000 if device.type == "cuda" else 300
    shape, blocks, dtype = LayerShape(1, 64, 64), length // BLOCK_SIZE + 1, dtypes_of(device)[-1]
    table = np.random.default_rng(0).permutation(blocks)[None]
    torch.manual_seed(0)
    pools = torch.randn(2, blocks, BLOCK_SIZE, 1, 64).to(device, dtype)
    ours = TritonAttention([shape], blocks, dtype, device)
    reference = ReferenceAttention([shape], blocks, dtype, device)
    ours.keys, ours.values, reference.keys, reference.values = (
        [pool.clone()] for pool in (*pools, *pools)
    )
    query, key, value = (torch.randn(1, heads, 64).to(device, dtype) for heads in (4, 1, 1))
    sunk = Scoring(0.5, window=length // 2, sinks=torch.arange(4.0, device=device) * 5)
    for scoring in (Scoring(0.5), sunk):
        for each in (ours, reference):
            each.begin(_decoding_step(table, np.array([length])))
        got, want = (each.attend(0, query, key, value, scoring) for each in (ours, reference))
        assert_close(got, want, atol=0.02, rtol=0.02)


def greedy_tokens_equal_those_of_transformers(device: torch.device, family: str = "qwen3") -> None:
    lengths, count = ((1, 40, 70, 31, 200), 40) if device.type == "cuda" else ((2, 31, 9), 3)
    model = _tiny_model(family, device, torch.float32)
    runner = _complete_runner(family, model)
    sequences = [Sequence(prompt, Sampling(max_tokens=count)) for prompt in _prompts(lengths)]
    engine = start_engine(runner, device)
    _expect(isinstance(engine, OverlappedEngine), "steps do not overlap")
    _finish(engine, [[each] for each in sequences])
    for each in sequences:
        logits = model(torch.tensor([each.tokens], device=device), use_cache=False).logits
        best = logits[0, each.prompt_length - 1 : -1].argmax(-1).tolist()
        _expect(each.tokens[each.prompt_length :] == best, f"{family} generates other tokens")


def a_graph_equals_a_plain_step_and_its_padding_writes_nothing(device: torch.device) -> None:
    runner = _llama(device, dtypes_of(device)[-1] if device.type == "cuda" else torch.float32)
    [attention] = runner._pool.backends
    assert isinstance(attention, TritonAttention)
    pools = [*attention.keys, *attention.values]
    # Falling, so that each step's padding lies where the one before had live rows.
    for rows in (256, 250, 17, 16, 5, 3, 1) if device.type == "cuda" else (3,):
        before = [pool.normal_().clone() for pool in pools]
        step = _decoding_step(np.arange(rows)[:, None], (np.arange(rows) + rows) % BLOCK_SIZE)
        _expect(bool(runner.graphs and runner.graphs.takes(step)), f"no graph takes {rows} rows")
        got = runner.logits(step).clone()
        for pool, old in zip(pools, before, strict=True):
            changed = (pool != old).flatten(2).any(2).flatten().nonzero()[:, 0]
            _expect(changed.tolist() == step.slots.tolist(), "a graph writes to other slots")
        errors = map(logit_error, got, Runner.logits(runner, step))
        _expect(all(error < 0.1 for error in errors), f"a graph of {rows} rows gives other logits")
    step = cascading_step()
    want = Runner.logits(runner, step)
    with patch.object(attention, "least_saved", 0):
        errors = map(logit_error, runner.logits(step), want)
    _expect(all(error < 0.1 for error in errors), "a graph with a common prefix gives other logits")


def overlap_changes_no_sample_and_never_waits_for_the_queue(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    runner = _llama(device, torch.float32)
    warm = Sampling(max_tokens=40 if on_gpu else 3, temperature=1, top_p=0.8, top_logprobs=2)
    adjusted = replace(warm, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={3: 2.0})
    settings = [replace(warm, top_k=20, min_p=0.01), replace(adjusted, temperature=0)]
    settings += [replace(warm, seed=1, min_tokens=2, stop_tokens=frozenset(range(10)))] * on_gpu
    results = []
    for kind in (PagedEngine, OverlappedEngine):
        pairs = zip(_prompts([5, 3, 60]), settings, strict=False)
        groups = [[Sequence(p, each, choice) for choice in range(1 + on_gpu)] for p, each in pairs]
        engine = kind(runner, Limits(step_tokens=32, sequences=8))
        # The first run has compiled whatever the second needs.
        with _forbid_waiting(on_gpu and kind is OverlappedEngine):
            _finish(engine, groups)
        results.append([each for group in groups for each in group])
    for plain, overlapped in zip(*results, strict=True):
        _expect(overlapped.tokens == plain.tokens, "overlap changes the tokens")
        got, want = ([s and s.logprob for s in each.scores] for each in (overlapped, plain))
        assert_close(got, want, atol=1e-3, rtol=0)


def dtypes_of(device: torch.device) -> list[torch.dtype]:
    bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return [torch.float32, torch.float16, *[torch.bfloat16] * bfloat16]


def _expect(holds: bool, otherwise: str) -> None:
    """Not an `assert`, which Python can be told to leave out."""
    if not holds:
        raise AssertionError(otherwise)


def _complete_runner(family: str, model: PreTrainedModel) -> CudaRunner:
    """A worker goes on without a part that fails at load, but these tests must not."""
    runner, fused = runner_for(model, _POOL_BYTES), FAMILIES[family][1]
    assert isinstance(runner, CudaRunner)
    _expect(runner.attention_kind is TritonAttention, f"{family} has lost its attention kernels")
    _expect(runner.fused_layers == fused, f"{family} has {runner.fused_layers} fused layers")
    has_full_layers = any(not call.scoring.reach.span for call in runner._layout.calls)
    _expect(bool(runner.least_saved) == has_full_layers, f"{family} has lost cascade attention")
    # In float32, its experts wait for the device.
    _expect(bool(runner.graphs) or family == "mixtral", f"{family} has lost its graphs")
    return runner


def _tiny_model(family: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    model = random_model(family, TINY | FAMILIES[family][0], device, dtype)
    model.set_attn_implementation("eager")  # The default one leaves soft caps out.
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms and biases start out as ones and zeros, which hide mistakes.
            weight.add_(torch.randn_like(weight) / 8)
    return model


@cache
def _llama(device: torch.device, dtype: torch.dtype) -> CudaRunner:
    return _complete_runner("llama", _tiny_model("llama", device, dtype))


def _prompts(lengths: list[int] | tuple[int, ...]) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(TINY["vocab_size"]), k=length) for length in lengths]


def _decoding_step(tables: Indices, positions: Indices) -> Step:
    rows = np.arange(len(tables))
    return Step(
        tokens=rows % TINY["vocab_size"],
        positions=positions,
        slots=tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=np.arange(len(tables) + 1),
        block_tables=tables,
        copies=np.empty((0, 2), np.int64),
        logit_rows=rows,
    )


def _finish(engine: PagedEngine, groups: list[list[Sequence]]) -> None:
    for group in groups:
        engine.add(group)
    while not engine.idle:
        engine.step()


@contextmanager
def _forbid_waiting(forbid: bool) -> Iterator[None]:
    """torch then raises at whatever waits for all the device's work. An event is allowed."""
    if forbid:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if forbid:
            torch.cuda.set_sync_debug_mode("default")
