"""The CUDA back end: on a GPU if there is one, and as far as a CPU can tell in any case."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gpu.checks import CHECKS
from inferq.protocol.worker_options import WorkerOptions
from tests import ROOT
from tests.worker.engines import CPU, generate, load, stock_greedy
from worker.engine.block_pool import BlockPool
from worker.engine.plan import Plan
from worker.engine.sampling import gumbel, sampler
from worker.engine.sequence import Sampling, Sequence
from worker.engine.startup import start_engine
from worker.model import preparation
from worker.model.attention.reference import ReferenceAttention
from worker.model.cuda import attention_check, graphs, layer
from worker.model.cuda.attention import TritonAttention
from worker.model.cuda.cascade import MOST_MEMBERS, find_prefixes
from worker.model.cuda.graphs import DecodeGraphs
from worker.model.step import BLOCK_SIZE, blank_step

SMALLEST_SHARED_MEMORY = 99 * 1024
WITHOUT_OTHER_PACKAGES = """
import runpy, sys
absent = "coordinator pydantic loguru numba pytest hypothesis fastapi llguidance peft accelerate"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_gpu(check):
    check(torch.device("cuda", 0))


def test_the_gpu_command_passes_in_the_interpreter_with_only_torch_and_transformers():
    printed = python("-c", WITHOUT_OTHER_PACKAGES, "--tiny", "--runs", "1")
    assert printed.count("passed") == len(CHECKS)
    for words in ("TritonAttention, 1 fused layers, with graphs", "against continuous batching"):
        assert words in printed


def test_the_kernels_compile_for_ampere_and_hopper():
    printed = python("-m", "tests.worker.model.compile_kernels", "80", "90", TRITON_INTERPRET="0")
    kernels = [json.loads(line) for line in printed.splitlines()]
    names = {"store_rows", "attend_tiles", "join_splits", "normalise", "rotate", "gate", "_sample"}
    names |= {"add_normalised"}
    for capability in (80, 90):
        assert {each["name"] for each in kernels if each["capability"] == capability} == names
    assert all(each["bytes"] and each["shared"] <= SMALLEST_SHARED_MEMORY for each in kernels)
    assert all(each["tensor_cores"] for each in kernels if each["name"] == "attend_tiles")


def serve_on_the_cuda_path(folder, monkeypatch):
    """On a CPU, outside the interpreter, no Triton kernel can start."""
    for module in (preparation, gumbel, sampler):
        monkeypatch.setattr(module, "takes_cuda_path", lambda device: True)
    monkeypatch.setattr(gumbel, "device_kernel", gumbel.device_kernel.__wrapped__)
    runner = preparation.prepare_runner(
        load(folder), WorkerOptions(model="m", kv_cache_bytes=2**18)
    )
    prompt = list(range(1, 40))
    [tokens] = generate(start_engine(runner, CPU), [prompt], max_tokens=5, temperature=1, top_k=1)
    assert tokens == stock_greedy(load(folder).model, prompt, 5)
    return runner


@pytest.mark.parametrize("installed", [True, False])
def test_kernels_that_cannot_run_fall_back_to_torch(tiny_llama, monkeypatch, caplog, installed):
    if not installed:
        for name in ("cuda.attention", "cuda.layer", "cuda.gumbel"):
            monkeypatch.setitem(sys.modules, f"worker.model.{name}", None)
    runner = serve_on_the_cuda_path(tiny_llama, monkeypatch)
    assert (runner.attention_kind, runner.fused_layers) == (ReferenceAttention, 0)
    for words in ("Attention runs in plain torch", "left unfused", "drawn in plain torch"):
        assert words in caplog.text
    assert ("ModuleNotFoundError" in caplog.text) != installed


def test_layers_that_fail_the_probe_fall_back_to_the_stock_ones(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr("worker.model.fusion._LayerTrace.agrees_with", lambda *_: True)
    monkeypatch.setattr(layer.CudaFusedLayer, "forward", lambda _, states, **__: states)
    assert serve_on_the_cuda_path(tiny_llama, monkeypatch).fused_layers == 0
    assert "without its Triton kernels: NotPaged: its packed logits are off" in caplog.text


def test_attention_that_disagrees_falls_back_to_the_reference(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(TritonAttention, "attend", lambda _, layer, query, *__: query)
    assert serve_on_the_cuda_path(tiny_llama, monkeypatch).attention_kind is ReferenceAttention
    assert "the kernels' attention is off" in caplog.text


def test_graphs_that_disagree_are_dropped(tiny_llama, monkeypatch, caplog):
    class Sound(ReferenceAttention):
        pass

    class Stuck(DecodeGraphs):
        def __init__(self, *_):
            self._sizes = [8]

        def logits(self, step, sampled):
            return torch.arange(352.0).expand(len(step.tokens), -1)

    monkeypatch.setattr("worker.model.cuda.attention.TritonAttention", Sound)
    monkeypatch.setattr(attention_check, "TritonAttention", Sound)
    monkeypatch.setattr(graphs, "DecodeGraphs", Stuck)
    runner = serve_on_the_cuda_path(tiny_llama, monkeypatch)
    assert (runner.attention_kind, runner.graphs) == (Sound, None)
    assert "without CUDA graphs: NotPaged: its decoded logits are off" in caplog.text


def test_a_cascade_that_disagrees_is_left_out_alone(tiny_llama, monkeypatch, caplog):
    class Wrong(ReferenceAttention):
        least_saved, prefixes = None, ()

        def read(self, *arguments):
            return super().read(*arguments) * (1 if self.least_saved is None else 1.01)

    monkeypatch.setattr("worker.model.cuda.attention.TritonAttention", Wrong)
    monkeypatch.setattr(attention_check, "TritonAttention", Wrong)
    runner = serve_on_the_cuda_path(tiny_llama, monkeypatch)
    assert (runner.attention_kind, runner.least_saved) == (Wrong, None)
    assert "for itself: ArithmeticError: the kernels' attention is off by 1.0%" in caplog.text


def tables_sharing(*blocks, width=20):
    """Each has that many blocks in common with a table that is not among them."""
    tables = np.arange((len(blocks) + 1) * width).reshape(-1, width)
    return np.where(tables[0] < np.array(blocks)[:, None], tables[0], tables[1:])


@pytest.mark.parametrize(
    ("shared", "least_saved", "lengths"),
    [
        ([18, 0, 18, 18, 18], 0, [18, 0, 18, 18, 18]),
        ([18] * 4 + [8], 0, [18] * 4 + [0]),  # Taking the last in would save less.
        ([18] * 4 + [17], 0, [17] * 5),
        ([20] * 4, 3 * 19 * BLOCK_SIZE, [19] * 4),  # Never the block that is being written.
        ([20] * 4, 3 * 19 * BLOCK_SIZE + 1, None),
        ([18] * 3, 0, None),
        ([18] * 4 + [0] * 2, 0, None),  # Under half of what the step reads.
    ],
)
def test_a_step_cascades_only_if_that_saves_much(shared, least_saved, lengths):
    positions = np.full(len(shared), 19 * BLOCK_SIZE)
    found = find_prefixes(tables_sharing(*shared), positions, least_saved)
    assert (found and (found.lengths // BLOCK_SIZE).tolist()) == lengths


def test_a_team_has_only_blocks_that_all_its_members_see():
    rng, cascades = np.random.default_rng(0), 0
    for _ in range(100):
        tables = tables_sharing(*rng.choice([0, 9, 17, 20, 20, 20, 20], rng.integers(1, 60)))
        positions = rng.integers(15 * BLOCK_SIZE, 20 * BLOCK_SIZE, len(tables))
        if not (found := find_prefixes(tables, positions, 0)):
            continue
        cascades += 1
        assert sorted(found.teams[found.teams >= 0]) == found.lengths.nonzero()[0].tolist()
        assert (found.lengths <= positions).all()
        assert len(found.teams) <= len(tables) // 4
        for members in (team[team >= 0] for team in found.teams):
            [length] = set(found.lengths[members])
            assert len(np.unique(tables[members, : length // BLOCK_SIZE], axis=0)) == 1
    assert cascades > 30


class Echo:
    """In place of a model and its attention: keeps what a graph's kernels would read."""

    least_saved = None

    def begin_decoding(self, slots, tiles, tables, prefixes):
        self.slots, self.tiles, self.tables, self.prefixes = slots, tiles, tables, prefixes

    def forward(self, tokens, positions):
        return torch.stack([tokens, positions], 1)


def step_of(lengths, count=1, adapter=0):
    """The last `count` tokens of sequences whose tokens are all their own length."""
    pool = BlockPool(200)
    sequences = [Sequence([length] * length, Sampling(max_tokens=9)) for length in lengths]
    before, plan = Plan(pool, adapter), Plan(pool, adapter)
    for sequence in sequences:
        before.add(sequence, len(sequence.tokens) - count)
        plan.add(sequence, count)
    return plan.close()


def test_a_step_is_padded_to_the_next_size_with_rows_that_touch_no_slot():
    echo = Echo()
    captured = DecodeGraphs(echo.forward, [echo], CPU, largest=35)
    for rows, size in [(35, 35), (33, 35), (17, 32), (16, 16), (5, 8), (3, 4), (1, 1)]:
        lengths = [20 + 3 * row + rows for row in range(rows)]
        step = step_of(lengths)
        assert captured.takes(step)
        assert captured.logits(step, None).tolist() == [[each, each - 1] for each in lengths]
        assert echo.slots.tolist() == [*step.slots, *[-1] * (size - rows)]
        assert echo.tiles[:, 3].tolist() == [*lengths, *[0] * (size - rows)]
        for table, start in zip(step.block_tables, echo.tiles[:, 2], strict=False):
            assert echo.tables[start : start + len(table)].tolist() == table.tolist()


def test_each_group_of_layers_reads_its_own_pages_in_a_graph():
    groups = [Echo(), Echo(), Echo()]
    captured = DecodeGraphs(groups[0].forward, groups, CPU, largest=4)
    step = step_of([70, 5, 40])
    blocks = np.unique(step.block_tables)
    captured.logits(replace(step, pages=blocks[:, None] + [0, 200, 100]), None)
    for echo, shift in zip(groups, [0, 200, 100], strict=True):
        assert echo.slots.tolist() == [*step.slots + shift * BLOCK_SIZE, -1]
        for table, start in zip(step.block_tables, echo.tiles[:, 2], strict=False):
            assert echo.tables[start : start + len(table)].tolist() == (table + shift).tolist()


def test_a_step_with_a_common_prefix_takes_a_graph_of_its_own():
    echo = Echo()
    echo.least_saved = 0
    captured = DecodeGraphs(echo.forward, [echo], CPU, largest=8)

    def run(*shared):
        captured.logits(blank_step([range(620, 621)] * len(shared), tables_sharing(*shared)), None)
        return echo.prefixes and [each.tolist() for each in echo.prefixes]

    assert run(*[19] * 8)[0] == [608] * 8
    teams = [[0, 1, 3, 4, *[-1] * (MOST_MEMBERS - 4)], [-1] * MOST_MEMBERS]
    assert run(18, 18, 0, 18, 18) == [[576, 576, 0, 576, 576, 0, 0, 0], teams]
    assert run(0, 0, 0, 0, 0) is None


def test_only_plain_decoding_of_the_base_model_takes_a_graph():
    echo = Echo()
    captured = DecodeGraphs(echo.forward, [echo], CPU, largest=2)
    plain = step_of([5, 6])
    others = [step_of([5, 6, 7]), step_of([5], count=2), step_of([5], adapter=1)]
    others += [replace(plain, copies=plain.slots[None])]
    others += [replace(plain, logit_rows=plain.logit_rows[:1])]
    assert captured.takes(plain)
    assert not any(map(captured.takes, others))
