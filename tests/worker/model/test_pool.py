"""The KV pool's layout, and real models whose sequences outgrow a pool that kept every token."""

import pytest
import torch

from inferq.protocol.worker_options import WorkerOptions
from tests.tiny_models import save_tiny_model
from tests.worker.engines import drain, load
from tests.worker.model.test_families import PAGED
from tests.worker.stock import load_stock
from worker.engine.engine import PagedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.model.attention.interface import LayerShape, Scoring
from worker.model.attention.pool import KvLayout, LayerCall
from worker.model.attention.reference import ReferenceAttention
from worker.model.preparation import prepare_runner
from worker.model.runner import Runner
from worker.model.step import BLOCK_SIZE

SHAPE = LayerShape(1, 256, 256)


def calls_of(layers, period, window=1024, full_shape=SHAPE):
    sliding, full = (SHAPE, Scoring(1, window)), (full_shape, Scoring(1))
    return [LayerCall(8, *(sliding if (i + 1) % period else full), i) for i in range(layers)]


@pytest.mark.parametrize(
    ("calls", "groups", "page_layers"),
    [
        pytest.param(calls_of(34, 6), 7, 5, id="Gemma 3 4B"),
        pytest.param(calls_of(62, 6), 6, 11, id="Gemma 3 27B"),
        pytest.param(calls_of(15, 5, full_shape=LayerShape(1, 512, 512)), 3, 6, id="Gemma 4 E2B"),
        pytest.param(calls_of(24, 2), 2, 12, id="gpt-oss"),
        pytest.param(calls_of(32, 99), 8, 4, id="all sliding"),
        pytest.param(calls_of(32, 1), 1, 32, id="none sliding"),
        pytest.param(calls_of(24, 2, window=8192), 1, 24, id="a window as long as the context"),
    ],
)
def test_layers_are_dealt_into_pages_with_little_room_left(calls, groups, page_layers):
    layout = KvLayout(calls, context=8192)
    assert len(layout.groups) == groups
    assert layout.block_size == groups * page_layers * 512 * BLOCK_SIZE
    assert sorted(layer for group in layout.groups for layer in group) == list(range(len(calls)))
    assert all(calls[layer].scoring.window for group in layout.groups[1:] for layer in group)


def test_keys_that_a_full_layer_shares_are_kept_though_their_own_layer_has_a_window():
    calls = [*calls_of(2, 99), LayerCall(8, SHAPE, Scoring(1), 1)]
    assert KvLayout(calls, context=8192).groups == [[1], [0]]


def test_shared_keys_and_values_are_stored_once(tmp_path):
    loaded = load(save_tiny_model("gemma4_text", tmp_path))
    runner = prepare_runner(
        loaded, WorkerOptions(model="m", max_model_len=12, kv_cache_bytes=2**18)
    )
    # Of four layers, one with two heads of 16 and one with two of 32, in float32.
    assert runner.block_bytes == BLOCK_SIZE * 2 * 2 * (16 + 32) * 4


@pytest.mark.parametrize(
    ("family", "settings", "in_torch"),
    [
        ("gpt_oss", {}, False),
        ("llama4_text", PAGED["llama4_text"], False),
        ("gemma4_text", {"num_hidden_layers": 8, "layer_types": None}, False),
        ("gemma4_text", {"num_hidden_layers": 8, "layer_types": None}, True),
    ],
)
def test_sequences_whose_pages_are_reused_equal_transformers(
    family, settings, in_torch, tmp_path, monkeypatch
):
    if in_torch:
        monkeypatch.setattr(Runner, "_choose_attention", lambda _: ReferenceAttention)
    loaded = load(save_tiny_model(family, tmp_path, **settings))
    runner = prepare_runner(loaded, WorkerOptions(model="m", kv_cache_bytes=2**20))
    runner.allocate(9)
    engine = PagedEngine(runner, Limits(step_tokens=50, sequences=8, step_overhead=6))
    tokens = torch.randint(300, (2, 310), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [tokens[0][:70], tokens[0], tokens[0][:45] + tokens[1][:90]]
    assert len(tokens[0]) > runner.blocks * BLOCK_SIZE
    sampling = Sampling(max_tokens=6, temperature=1, top_logprobs=0)
    groups = [[Sequence(list(each), sampling, choice) for choice in range(2)] for each in prompts]
    for group in groups:
        engine.add(group)
    drain(engine)
    assert groups[1][0].cached_tokens == 70
    stock = load_stock(tmp_path)
    for each in (sequence for group in groups for sequence in group):
        with torch.inference_mode():
            logprobs = stock(torch.tensor([each.tokens])).logits[0, -7:-1].log_softmax(-1)
        expected = logprobs[range(6), each.tokens[-6:]].tolist()
        assert [score.logprob for score in each.scores] == pytest.approx(expected, abs=2e-3)
