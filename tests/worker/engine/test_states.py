"""State slots and snapshots, against a simulated model that checks every state it starts from."""

import random
from collections import Counter
from itertools import pairwise

import pytest
import torch

from tests.worker.engines import drain
from worker.engine.engine import PagedEngine
from worker.engine.labels import LabelScoring, LabelTrie
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import PromptImages, Sampling, Sequence
from worker.model.runner import fill_placeholders
from worker.model.step import BLOCK_SIZE, ZERO_STATE, ImageRun, PromptImage

VOCABULARY = 4
TABLE = torch.randn(1009, VOCABULARY, generator=torch.Generator().manual_seed(0))


class Simulated:
    """A state and a token's KV are both the whole prefix that led to them, and so are logits."""

    recovers = True

    def __init__(self, blocks, state_slots, fails=lambda: False):
        self.blocks, self.state_slots, self.fails = blocks, state_slots, fails
        self.kv, self.states, self.steps = {}, {}, []

    @property
    def computed_tokens(self):
        return sum(len(step.tokens) for step in self.steps)

    def logits(self, step, sampled=None):
        if len(step.tokens) > 1 and self.fails():
            self.kv, self.states = {}, {}
            raise torch.OutOfMemoryError
        self.steps.append(step)
        tokens = torch.tensor(step.tokens)
        tokens = (tokens if sampled is None else fill_placeholders(tokens, sampled)).tolist()
        for image, _, rows in step.images:
            tokens[rows.start : rows.stop] = [image.key] * len(rows)
        prefixes, ends = [], []
        runs = zip(pairwise(step.starts.tolist()), step.states.tolist(), strict=True)
        for (start, end), (source, target) in runs:
            assert 0 <= target < self.state_slots and start < end
            state = (step.adapter,) if source == ZERO_STATE else self.states[source]
            assert len(state) - 1 == step.positions[start] and state[0] == step.adapter
            for row in range(start, end):
                state = self.kv[step.slots[row]] = (*state, tokens[row])
                prefixes.append(state)
            self.states[target] = state
            ends.append(state)
        for source, target in step.copies.tolist():
            self.kv[target] = self.kv[source]
        for state, table in zip(ends, step.block_tables.tolist(), strict=True):
            for at in range(len(state) - 1):
                slot = table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
                assert self.kv[slot] == state[: at + 2]
        return TABLE[[hash(prefixes[row]) % len(TABLE) for row in step.logit_rows]]

    run = logits


def start(blocks=200, slots=16, kind=PagedEngine, **limits):
    model = Simulated(blocks, slots)
    limits = {"step_tokens": 512, "sequences": 64, "step_overhead": 6} | limits
    return kind(model, Limits(**limits)), model


def add(engine, prompt, n=1, labels=None, urgent=False, adapter=0, images=None, **sampling):
    sampling = Sampling(**{"max_tokens": 1} | sampling)
    scoring = labels and LabelScoring(LabelTrie(labels, [0]))
    choices = [
        Sequence(list(prompt), sampling, i, urgent, adapter, labels=scoring, images=images)
        for i in range(n)
    ]
    engine.add(choices)
    return choices


def cached(engine, *prompts, **request):
    """Of prompts that arrive together."""
    sequences = [add(engine, prompt, **request)[0] for prompt in prompts]
    drain(engine)
    return [each.cached_tokens for each in sequences]


def random_request(rng, stems):
    def tokens(most):
        return [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, most))]

    prompt = rng.choice(stems)[: rng.choice([0, 12, 32, 33, 64, rng.randrange(70)])] + tokens(3)
    request = {"prompt": prompt, "urgent": rng.random() < 0.2, "adapter": int(rng.random() < 0.2)}
    kind = rng.choice(["plain", "plain", "choices", "scored", "labels", "beams"])
    if kind == "labels":
        return request | {"labels": [*map(list, sorted({tuple(tokens(6)) for _ in range(5)}))]}
    request |= {"max_tokens": rng.randint(1, 12), "temperature": 1, "seed": rng.randrange(99)}
    if kind == "beams":
        return request | {"num_beams": 3, "n": 2, "top_logprobs": rng.choice([None, 1])}
    if kind == "scored":
        return request | {"score_prompt": True, "top_logprobs": rng.choice([0, 2])}
    stops = frozenset([0] if rng.random() < 0.3 else [])
    return request | {"n": 5 if kind == "choices" else 1, "stop_tokens": stops}


def outcome(choices):
    """As one flat list of numbers."""
    numbers = []
    for each in choices:
        assert each.finish_reason and not each.error
        numbers += [*each.tokens, *(score.logprob for score in each.scores)]
        numbers += each.labels.probabilities if each.labels else []
    return numbers


def run_interleaved(engine, rng, requests, check):
    """Add requests between steps, and cancel a few. Gives the others, each with its choices."""
    kept = []
    for request in requests:
        kept.append((request, add(engine, **request)))
        for _ in range(rng.choice([0, 0, 1, 6])):
            engine.step()
            check(engine.scheduler)
        if rng.random() < 0.1:
            for sequence in kept.pop(rng.randrange(len(kept)))[1]:
                engine.remove(sequence)
    for _ in range(5000):
        engine.step()
        check(engine.scheduler)
        if engine.idle:
            break
    return kept


def check_references(scheduler):
    states = scheduler.states
    assert set(states._running) == set(scheduler.running)
    held = Counter(s for each in states._running.values() for s in (each.state, each.after_prompt))
    del held[None]
    assert all(state.ref_count == count for state, count in held.items())
    assert states.pool.available == states.pool.size - len(held)
    slots = [state.slot for state in {*held, *states.pool._snapshots}] + states.pool._free
    assert sorted(slots) == list(range(states.pool.size))
    assert set(states._claims) <= set(scheduler.waiting)


@pytest.mark.parametrize("kind", [PagedEngine, OverlappedEngine])
def test_every_request_gets_the_answer_that_it_would_get_alone(kind, seeds=range(25)):
    evictions = hits = 0
    for seed in seeds:
        rng = random.Random(seed)
        engine, model = start(
            rng.choice([4, 7, 40]),
            rng.choice([2, 3, 6, 20]),
            kind,
            step_tokens=rng.choice([7, 40, 200]),
            sequences=rng.choice([2, 10]),
            logit_rows=rng.choice([3, 50]),
        )
        model.fails = lambda rng=rng: rng.random() < 0.01
        stems = [[rng.randrange(VOCABULARY) for _ in range(70)] for _ in range(2)]
        requests = (random_request(rng, stems) for _ in range(10))
        kept = run_interleaved(engine, rng, requests, check_references)
        assert engine.idle and engine.scheduler.pool.available == model.blocks
        for request, choices in kept:
            alone, _ = start(step_overhead=0)
            expected = add(alone, **request)
            drain(alone)
            assert outcome(choices) == pytest.approx(outcome(expected), abs=1e-5), seed
            hits += bool(choices[0].cached_tokens)
        evictions += engine.scheduler.evictions
    assert evictions > 20 and hits > 20


@pytest.mark.parametrize("step_tokens", [512, 16])
@pytest.mark.parametrize("shared", [8, 31, 32, 33, 100])
def test_prompts_that_arrive_together_share_their_prefix_to_the_token(shared, step_tokens):
    engine, model = start(step_tokens=step_tokens)
    prompts = [[*range(shared), *[1000 + row] * 5] for row in range(4)]
    assert cached(engine, *prompts) == [0, shared, shared, shared]
    assert model.computed_tokens == shared + 4 * 5
    assert cached(engine, [*range(shared), 2000]) == [shared]


def test_a_snapshot_is_taken_at_each_depth_at_which_prompts_branch():
    engine, _ = start()
    prompts = [[*range(shared), 1000 + row] for row, shared in enumerate([90, 20, 90, 45])]
    assert cached(engine, *prompts) == [0, 20, 90, 45]


def test_a_prompt_that_arrives_during_a_long_prefill_shares_it():
    engine, _ = start(step_tokens=50)
    add(engine, [*range(153), *[1000] * 9])
    engine.step()
    assert cached(engine, [*range(153), 2000]) == [153]


def test_prompts_that_arrive_one_by_one_share_from_the_third_on():
    engine, _ = start()
    found = [cached(engine, [*range(45), *[1000 + row] * 9]) for row in range(4)]
    assert found == [[0], [0], [45], [45]]


def test_the_same_prompt_and_the_next_turn_start_where_the_last_one_ended():
    engine, _ = start()
    [first] = add(engine, range(40), max_tokens=10)
    drain(engine)
    assert cached(engine, range(40), [*first.tokens, 1, 2]) == [39, 49]


def test_a_shuffled_batch_computes_each_prefix_once_in_few_slots():
    engine, model = start(slots=12)
    rows = [[*[100 + row % 4] * 150, *[1000 + row] * 10] for row in range(96)]
    random.Random(0).shuffle(rows)
    while rows or not engine.idle:
        while rows and len(engine.scheduler.waiting) < 32:
            add(engine, rows.pop(), max_tokens=3)
        engine.step()
    assert model.computed_tokens == 4 * 150 + 96 * (10 + 2)


def test_snapshots_that_nobody_waits_for_give_way_to_sequences():
    engine, model = start(slots=9)
    cached(engine, *([row // 2] * 20 + [100 + row] for row in range(20)))
    cached(engine, *([200 + row] for row in range(20)), max_tokens=5)
    assert max(len(step.states) for step in model.steps[-15:]) == 8


def test_the_snapshot_that_was_used_longest_ago_goes_first():
    engine, _ = start(slots=3)
    for prompt in ([1] * 8, [2] * 8, [3] * 8, [1] * 8 + [0], [4] * 8):
        cached(engine, prompt)
    assert cached(engine, [1] * 8 + [5]) == [8]
    assert cached(engine, [2] * 8 + [5]) == [0]


def test_choices_beams_and_labels_compute_their_prompt_once():
    for request, beyond_prompt in [
        ({"n": 8, "max_tokens": 3, "temperature": 1}, 8 * 2),
        ({"num_beams": 3, "max_tokens": 3}, 3 * 2),
        ({"labels": [[1, 2, 3], [2, 1], [3]]}, 3),
    ]:
        engine, model = start()
        cached(engine, range(50), **request)
        assert model.computed_tokens == 50 + beyond_prompt
    assert len(model.steps) == 1


def test_answers_that_share_a_context_score_it_once():
    engine, model = start()
    context = [1, 2] * 35
    cached(engine, *([*context, n, 1, 2] for n in range(4)), top_logprobs=1, score_prompt=True)
    # Each later answer needs the logits of the context's last token too.
    assert model.computed_tokens == 73 + 3 * 4


def test_a_sequence_that_made_way_for_an_urgent_one_goes_on_from_its_state():
    engine, model = start(slots=9)
    for token in range(8):
        add(engine, [token] * 20, max_tokens=10)
    engine.step()
    cached(engine, [99], urgent=True)
    assert engine.scheduler.evictions == 1 and model.computed_tokens == 8 * (20 + 9) + 1


def test_another_adapter_or_image_has_other_snapshots():
    def showing(key):
        image = PromptImage(key, "", 10, 0, lambda: None)
        return PromptImages("", [image], [ImageRun(image, 0, range(20, 30))])

    engine, _ = start()
    variants = [(0, 501), (0, 502), (0, 501), (1, 501)]
    sequences = [add(engine, [1] * 50, adapter=a, images=showing(key))[0] for a, key in variants]
    drain(engine)
    assert [each.cached_tokens for each in sequences] == [0, 20, 49, 0]
