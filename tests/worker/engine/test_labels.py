"""Labels have the probabilities of plain forward passes, on every engine and in any company."""

import random
from types import SimpleNamespace

import pytest
import torch

from inferq.protocol.worker_options import WorkerOptions
from tests.worker.engines import drain, load, stock_greedy
from tests.worker.stock import load_stock, stock_label_probs
from worker.engine.engine import PagedEngine
from worker.engine.generate.engine import GenerateEngine
from worker.engine.labels import LabelScoring, LabelTrie
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.model.preparation import prepare_runner

ENDS = [0, 9]
ROOMY = Limits(step_tokens=512, sequences=16, step_overhead=6)
PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def stock(tiny_llama):
    return load_stock(tiny_llama)


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return prepare_runner(load(tiny_llama), WorkerOptions(model="m", kv_cache_bytes=2**20))


def watched(runner, blocks=None, fails=lambda step: False):
    """The runner, with a list of the steps that it has run."""
    steps = []

    def logits(step, sampled=None):
        if fails(step):
            raise torch.OutOfMemoryError
        steps.append(step)
        return runner.logits(step, sampled)

    blocks = blocks or runner.blocks
    return SimpleNamespace(recovers=True, blocks=blocks, run=logits, logits=logits, steps=steps)


def add(engine, prompt, labels, **fields):
    scoring = LabelScoring(LabelTrie(labels, ENDS))
    sequence = Sequence(list(prompt), Sampling(max_tokens=1), labels=scoring, **fields)
    engine.add([sequence])
    return sequence


def assert_exact(sequence, stock):
    labels, prompt = sequence.labels.trie.labels, sequence.tokens[: sequence.prompt_length]
    expected = stock_label_probs(stock, prompt, labels, ENDS)
    # Relative, so that an unlikely label is held to it too.
    assert sequence.labels.probabilities == pytest.approx(expected, rel=5e-4, abs=0)
    assert sequence.labels.probabilities == pytest.approx(expected, abs=1e-4)
    assert sequence.tokens == prompt + labels[expected.index(max(expected))]


def random_tokens(rng, most):
    """Of three kinds, so that labels begin one another, and prompts share prefixes."""
    return [rng.randint(1, 3) for _ in range(rng.randint(1, most))]


@pytest.mark.parametrize(
    ("labels", "beyond_prompt"),
    [
        ([[1], [2], [3]], 0),
        ([[1, 2, 3], [4, 5], [6]], 3),
        ([[1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 3, 7]], 4),
        ([[1], [1, 2], [3]], 1),
        ([[1, 2]], 1),
    ],
)
def test_labels_take_one_step_and_each_prefix_is_computed_once(
    runner, stock, labels, beyond_prompt
):
    engine = PagedEngine(seen := watched(runner), ROOMY)
    sequence = add(engine, PROMPT, labels)
    assert engine.step() == [sequence] and engine.idle
    [step] = seen.steps
    assert len(step.tokens) == len(PROMPT) + beyond_prompt
    assert len(step.logit_rows) == 1 + beyond_prompt
    assert_exact(sequence, stock)


def test_a_thousand_labels_fit_a_small_pool_and_leave_the_cache_alone(runner, stock):
    limits = Limits(step_tokens=64, sequences=4, logit_rows=16)
    engine = PagedEngine(seen := watched(runner, blocks=24), limits)
    add(engine, range(100, 170), [[1]])
    labels = [[10 + n // 10, 20 + n % 10, 30] for n in range(1000)]
    sequence = add(engine, PROMPT, labels)
    drain(engine)
    assert max(len(step.logit_rows) for step in seen.steps) == 16
    assert sum(len(step.tokens) for step in seen.steps) == 70 + len(PROMPT) + 100 + 1000
    assert_exact(sequence, stock)
    again = add(engine, range(100, 170), [[1]])
    drain(engine)
    assert again.cached_tokens == 69


@pytest.mark.parametrize("kind", ["paged", "overlapped", "stages", "short of memory"])
def test_labels_among_other_sequences_with_evictions_and_aborts(runner, stock, kind):
    was_interrupted = False
    for seed in range(3):
        rng = random.Random(seed)
        limits = Limits(
            step_tokens=[9, 200, 40][seed],
            sequences=[6, 6, 1][seed],
            logit_rows=[3, 50, 3][seed],
            stages=3 if kind == "stages" else 1,
            step_overhead=6,
        )

        def fails(step, rng=rng):
            return kind == "short of memory" and len(step.tokens) > 4 and rng.random() < 0.1

        new = OverlappedEngine if kind == "overlapped" else PagedEngine
        engine = new(watched(runner, [5, 12, 6][seed], fails), limits)
        stem, labelled, plain, ended = random_tokens(rng, 60), [], [], []
        for number in range(4):
            prompt = stem + random_tokens(rng, 4)
            labels = {tuple(random_tokens(rng, rng.choice([2, 4, 40]))) for _ in range(8)}
            labelled.append(add(engine, prompt, [*map(list, labels)], urgent=number == 2))
            plain.append(Sequence(list(prompt), Sampling(max_tokens=6, top_logprobs=0)))
            engine.add(plain[-1:])
            for _ in range(rng.randint(1, 3)):
                ended += [each for each in engine.step() if each.labels]
                was_interrupted |= any(each.queued and each.labels.planned for each in labelled)
        aborted = add(engine, stem, [[5] * 30, [6] * 30, [7] * 30], urgent=True)
        while not aborted.labels.planned:
            ended += [each for each in engine.step() if each.labels]
        engine.remove(aborted)
        while not engine.idle:
            ended += [each for each in engine.step() if each.labels]

        assert sorted(ended, key=id) == sorted(labelled, key=id)
        for sequence in labelled:
            assert_exact(sequence, stock)
        prompt = plain[0].tokens[: plain[0].prompt_length]
        assert plain[0].tokens == prompt + stock_greedy(stock, prompt, 6)
        assert engine.scheduler.pool.available == engine.scheduler.pool.size
    assert was_interrupted


def test_the_generate_path_scores_a_path_a_step(stock):
    engine = GenerateEngine(stock, lambda number: None, "a test")
    sequence = add(engine, PROMPT, [[1], [1, 2, 3], [1, 4, 5], [6, 7], [8]])
    assert [engine.step() for _ in range(3)] == [[], [], [sequence]]
    assert engine.idle
    assert_exact(sequence, stock)


def test_logits_that_are_not_numbers_fail_the_sequence():
    broken = SimpleNamespace(blocks=4, run=lambda step: torch.full((1, 10), torch.nan))
    engine = PagedEngine(broken, ROOMY)
    sequence = add(engine, [1], [[1], [2]])
    assert engine.step() == [sequence]
    assert "no finite logits" in sequence.error
