"""Beam search gives transformers' own texts, whatever it shares the engine with."""

import random

import pytest
import torch

from inferq.protocol.capabilities import Capability
from inferq.protocol.errors import InvalidRequest
from inferq.protocol.worker_options import WorkerOptions
from tests.tiny_models import save_tiny_model
from tests.worker.backends.direct import complete, make_backend, stream
from tests.worker.engines import drain, load, stock_beams, stock_greedy
from tests.worker.stock import load_stock
from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.model.preparation import prepare_runner

PROMPT = list(range(5, 45))


@pytest.fixture(scope="module")
def stock(tiny_llama):
    return load_stock(tiny_llama)


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return prepare_runner(load(tiny_llama), WorkerOptions(model="m", kv_cache_bytes=2**20))


@pytest.fixture(scope="module")
def backend(tiny_llama):
    return make_backend(tiny_llama)


@pytest.fixture(scope="module")
def cases(stock):
    """Prompts, each with its sampling and transformers' texts. One beam is greedy."""
    rng, made = random.Random(0), []
    for _ in range(14):
        prompt = [*PROMPT[: rng.choice([0, 20, 31, 40])], rng.randrange(300)]
        sampling = Sampling(
            max_tokens=rng.choice([1, 6, 24]),
            min_tokens=rng.choice([0, 1]),
            stop_tokens=frozenset(rng.sample(range(300), rng.choice([1, 30]))),
            num_beams=rng.choice([2, 3, 5]),
            length_penalty=rng.choice([-1, 0, 1, 2]),
            repetition_penalty=rng.choice([1.0, 1.3]),
        )
        made.append((prompt, sampling, stock_beams(stock, prompt, sampling)))
    assert len({len(text) for *_, texts in made for text in texts}) > 5
    return [*made, (PROMPT, Sampling(max_tokens=30), [stock_greedy(stock, PROMPT, 30)])]


def add(engine, prompt, sampling):
    choices = [Sequence(list(prompt), sampling, i) for i in range(sampling.num_beams)]
    engine.add(choices)
    return choices


def texts(choices):
    return [each.tokens[each.prompt_length :] for each in choices]


@pytest.mark.parametrize(
    ("kind", "blocks", "limits"),
    [
        (PagedEngine, 64, Limits(step_tokens=64, sequences=32, step_overhead=64)),
        (PagedEngine, 64, Limits(step_tokens=3, sequences=2)),
        (PagedEngine, 4, Limits(step_tokens=64, sequences=32)),
        (PagedEngine, 9, Limits(step_tokens=16, sequences=12, stages=3)),
        (OverlappedEngine, 9, Limits(step_tokens=64, sequences=32)),
    ],
)
def test_texts_equal_transformers(runner, cases, kind, blocks, limits):
    runner.allocate(blocks)
    engine, told = kind(runner, limits), set()
    added = [add(engine, prompt, sampling) for prompt, sampling, _ in cases]
    dropped = add(engine, PROMPT, Sampling(max_tokens=50, num_beams=4))
    for _ in range(9000):
        told.update(each for each in engine.step() if each.finish_reason)
        if len(told) == sum(map(len, added)):
            break
    assert [texts(choices) for choices in added] == [expected for *_, expected in cases]
    engine.remove(dropped[0])
    for _ in range(limits.stages + 1):
        engine.step()
    assert engine.idle
    assert engine.scheduler.pool.available == blocks


def test_beams_share_their_blocks_and_compute_each_token_once(runner, monkeypatch):
    runner.allocate(64)
    engine, sizes, run = PagedEngine(runner, Limits(step_tokens=512, sequences=8)), [], runner.run

    def note(step):
        sizes.append((len(step.tokens), 64 - engine.scheduler.pool.available))
        return run(step)

    monkeypatch.setattr(runner, "run", note)
    add(engine, range(10 * 32), Sampling(max_tokens=5, num_beams=4))
    drain(engine)
    assert sizes == [(320, 10), *[(4, 14)] * 4]


def test_running_out_of_memory_changes_no_text(runner, cases, monkeypatch):
    runner.allocate(64)
    engine, topk, calls = PagedEngine(runner, Limits(step_tokens=256, sequences=32)), torch.topk, []

    def sometimes(*args):
        calls.append(None)
        if len(calls) in (2, 5):
            raise torch.OutOfMemoryError
        return topk(*args)

    monkeypatch.setattr(torch.Tensor, "topk", sometimes)
    added = [add(engine, prompt, sampling) for prompt, sampling, _ in cases]
    drain(engine)
    assert len(calls) > 5
    assert [texts(choices) for choices in added] == [expected for *_, expected in cases]


def test_a_reply_has_the_best_texts_with_their_scores(backend, stock):
    body = {"prompt": PROMPT, "max_tokens": 6, "num_beams": 4, "n": 2, "length_penalty": 0.5}
    reply = complete(backend, **body, logprobs=1, echo=True, ignore_eos=True)
    best = stock_beams(stock, PROMPT, Sampling(max_tokens=6, num_beams=4, length_penalty=0.5))
    for choice, text in zip(reply["choices"], best[:2], strict=True):
        tokens = PROMPT + text
        assert choice["logprobs"]["tokens"] == [*map(backend._model.vocabulary.label, tokens)]
        logprobs = stock(torch.tensor([tokens])).logits[0].log_softmax(-1)
        expected = logprobs[range(len(tokens) - 1), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)
    assert reply["usage"]["completion_tokens"] == 12
    chunks, whole = stream(backend, **body)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == [
        choice["text"] for choice in whole["choices"]
    ]


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("n", {"n": 3}),
        ("best_of", {"best_of": 2}),
        ("temperature", {"temperature": 0.7}),
        ("top_p", {"top_p": 0.9}),
        ("stop", {"stop": "."}),
        ("guided_regex", {"guided_regex": "a+"}),
        ("num_beams", {"num_beams": 65}),
        ("length_penalty", {"num_beams": 1, "length_penalty": 2}),
    ],
)
def test_what_a_search_cannot_honour_is_refused_by_name(backend, param, body):
    with pytest.raises(InvalidRequest) as refusal:
        complete(backend, **{"prompt": "a", "num_beams": 2, **body})
    assert refusal.value.param == param


def test_only_the_paged_engine_offers_it(backend, tmp_path):
    unpaged = make_backend(save_tiny_model("bloom", tmp_path))
    assert backend.capabilities - unpaged.capabilities == {Capability.BEAM_SEARCH}
