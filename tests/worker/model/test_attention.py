from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from worker.engine.block_pool import BlockPool
from worker.engine.scheduler import Limits, Scheduler
from worker.engine.sequence import Sampling, Sequence
from worker.model.attention.interface import LayerShape, Scoring
from worker.model.attention.reference import ReferenceAttention
from worker.model.cpu.attention import CpuAttention
from worker.model.cpu.kernels.attention import plan_reads
from worker.model.step import BLOCK_SIZE, blank_step, order_by_prefix

CPU = torch.device("cpu")
BLOCKS = 24


@pytest.fixture(autouse=True)
def three_shares(monkeypatch):
    """The kernels split their work as if for three threads, however many the suite runs on."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def steps(prompts, step_tokens):
    """Chunked prefills, decodes and copied blocks, as the scheduler really mixes them."""
    scheduler = Scheduler(BlockPool(BLOCKS), Limits(step_tokens=step_tokens, sequences=8))
    for prompt in prompts:
        scheduler.add(Sequence(list(prompt), Sampling(max_tokens=99)))
    for _ in range(8):
        plan = scheduler.schedule()
        yield plan.close()
        for sequence in plan.sampled:
            sequence.append(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "shape"),
    [(9, LayerShape(3, 64, 64)), (4, LayerShape(4, 11, 10)), (28, LayerShape(1, 48, 80))],
)
@pytest.mark.parametrize(
    "scoring", [Scoring(0.2), Scoring(0.3, window=37), Scoring(1, 5, 3.0), Scoring(0.3, chunk=45)]
)
def test_the_cpu_kernels_match_the_reference(dtype, heads, shape, scoring):
    torch.manual_seed(0)
    if scoring.reach.span in (5, 45):  # From none at all to one that takes everything.
        sinks = [-torch.inf, 200, *torch.linspace(-2, 6, heads - 2)]
        scoring = scoring._replace(sinks=torch.tensor(sinks).to(dtype))
    backends = [kind([shape], BLOCKS, dtype, CPU) for kind in (ReferenceAttention, CpuAttention)]
    for pool in (*backends[1]._keys, *backends[1]._values):
        pool.view("uint8").fill(0xFF)  # NaN, as an unused slot may be.
    for step in steps([range(100), [*range(45), 0, 0], [7], range(200, 233)], step_tokens=70):
        sizes = [(heads, shape.key_size), shape[:2], (shape.kv_heads, shape.value_size)]
        states = [torch.randn(len(step.tokens), *size).to(dtype) for size in sizes]
        for backend in backends:
            backend.begin(step)
        expected, actual = (backend.attend(0, *states, scoring) for backend in backends)
        tolerance = 1e-5 if dtype is torch.float32 else 1e-2
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_a_bfloat16_pool_rounds_keys_and_values_and_nothing_else(monkeypatch):
    monkeypatch.setattr("worker.model.cpu.attention.MULTIPLIES_BFLOAT16", False)
    torch.manual_seed(0)
    kinds, shape = (ReferenceAttention, CpuAttention), LayerShape(2, 24, 24)
    backends = [kind([shape], BLOCKS, torch.bfloat16, CPU) for kind in kinds]
    for step in steps([range(100), [*range(45), 0, 0]], step_tokens=70):
        states = [torch.randn(len(step.tokens), heads, 24) for heads in (4, 2, 2)]
        for backend in backends:
            backend.begin(step)
        expected, actual = (backend.attend(0, *states, Scoring(0.2)) for backend in backends)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def branches():
    """Tables in no order, which share 33, 17, 3 or none of their 36 blocks with the first."""
    shared = np.array([36, 0, 17, 33, 3, 17, 33])[:, None]
    tables = np.arange(7 * 36).reshape(7, 36)
    return np.random.default_rng(0).permutation(7 * 36)[
        np.where(tables[0] < shared, tables[0], tables)
    ]


def filled(kind, shape, dtype):
    """With the same keys and values in every slot of `branches`, whatever the kind."""
    backend, generator = kind([shape], 7 * 36, dtype, CPU), torch.Generator().manual_seed(0)
    step = blank_step([range(36 * BLOCK_SIZE)] * 7, np.arange(7 * 36).reshape(7, 36))
    backend.begin(step)
    sizes = [(len(step.tokens), shape.kv_heads, size) for size in shape[1:]]
    backend.store(0, *(torch.randn(size, generator=generator).to(dtype) for size in sizes))
    return backend


SPANS = [(1100, 1101), (490, 550), (1020, 1027), (1151, 1152), (512, 513), (600, 602), (1060, 1061)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "scoring",
    [Scoring(0.5), Scoring(0.5, 530, 4.0, sinks=torch.arange(6.0)), Scoring(0.5, chunk=520)],
)
def test_a_long_context_gives_the_same_bits_in_any_company(dtype, scoring, monkeypatch):
    shape, tables = LayerShape(2, 20, 40), branches()
    step = blank_step([range(*span) for span in SPANS], tables)
    query = torch.randn(len(step.tokens), 6, 20, generator=torch.Generator().manual_seed(1))
    reference, ours = (filled(kind, shape, dtype) for kind in (ReferenceAttention, CpuAttention))
    for backend in (reference, ours):
        backend.begin(step)
    expected, together = (each.read(0, query.to(dtype), scoring) for each in (reference, ours))
    tolerance = 1e-5 if dtype is torch.float32 else 1e-2
    torch.testing.assert_close(together, expected, atol=tolerance, rtol=tolerance)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for table, (start, end) in zip(tables, pairwise(step.starts), strict=True):
        for row in range(start, end):
            position = step.positions[row]
            ours.begin(blank_step([range(position, position + 1)], table[None]))
            assert torch.equal(ours.read(0, query[row, None].to(dtype), scoring)[0], together[row])


def test_a_shared_block_is_read_once_wherever_its_rows_lie_in_the_step():
    step = blank_step([range(1149, 1152)] * 7, branches())
    layout = step.starts, step.positions * 0, step.positions, step.block_tables
    _, reads, _, _ = plan_reads(order_by_prefix(step.block_tables), *layout, 3, 1)
    assert sorted(reads[:, 0]) == np.unique(step.block_tables).tolist()


def test_the_reference_matches_torch():
    torch.manual_seed(0)
    query, key, value = torch.randn(50, 6, 8), torch.randn(50, 2, 8), torch.randn(50, 2, 8)
    reference = ReferenceAttention([LayerShape(2, 8, 8)], BLOCKS, torch.float32, CPU)
    reference.begin(next(steps([range(50)], step_tokens=64)))
    by_head = (states.transpose(0, 1) for states in (query, key, value))
    expected = scaled_dot_product_attention(*by_head, is_causal=True, scale=0.4, enable_gqa=True)
    actual = reference.attend(0, query, key, value, Scoring(0.4))
    torch.testing.assert_close(actual, expected.transpose(0, 1))
