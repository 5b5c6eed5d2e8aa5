"""Window pages, against a simulated model that checks each slot that any layer reads."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from inferq.protocol.bodies.labels import MAX_LABEL_CHARACTERS
from tests.worker.engine.test_states import TABLE, VOCABULARY, add, cached, outcome, run_interleaved
from tests.worker.engines import drain
from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.model.attention.pool import by_group
from worker.model.reach import Reach, WindowLayout
from worker.model.runner import fill_placeholders
from worker.model.step import BLOCK_SIZE

LABEL_TOKENS = 40
REACHES = [[Reach(1)], [Reach(12)], [Reach(33)], [Reach(chunk=50)], [Reach(20), Reach(chunk=64)]]


class Simulated:
    """A slot holds a hash of its group and of the whole prefix that ends at its token."""

    recovers = True

    def __init__(self, blocks, windows, fails=lambda: False):
        self.blocks, self.windows, self.fails = blocks, windows, fails
        self.groups = windows.groups if windows else 1
        self.prefixes, self.tokens, self.owners = np.full(
            (3, blocks * self.groups * BLOCK_SIZE), -1
        )
        self.computed_tokens = 0

    def logits(self, step, sampled=None):
        if len(step.tokens) > 1 and self.fails():
            self.owners[:] = -1
            raise torch.OutOfMemoryError
        self.computed_tokens += len(step.tokens)
        tokens = torch.tensor(step.tokens)
        tokens = (tokens if sampled is None else fill_placeholders(tokens, sampled)).numpy()
        steps = by_group(step, self.groups)
        assert len({slot for own in steps for slot in own.slots}) == self.groups * len(tokens)
        # The first group has every token, from which the other groups' contents follow.
        self._store(self.tokens, step, tokens)
        runs = [
            (step.positions[a], self._hashes(step, table, step.positions[b - 1] + 1))
            for table, (a, b) in zip(step.block_tables, pairwise(step.starts), strict=True)
        ]
        new = np.concatenate([hashes[start:] for start, hashes in runs])
        for group, own in enumerate(steps):
            self._store(self.prefixes, own, new)
            self._store(self.owners, own, group)
        for group, own in enumerate(steps):
            reaches = self.windows.reaches if group else [Reach()]
            for table, (start, hashes) in zip(own.block_tables, runs, strict=True):
                first = min(reach.first_seen(start) for reach in reaches)
                seen = slots_of(table)[first : len(hashes)]
                assert (self.prefixes[seen] == hashes[first:]).all()
                assert (self.owners[seen] == group).all()
        return TABLE[new[step.logit_rows] % len(TABLE)]

    run = logits

    def _store(self, pool, step, values):
        pool[step.slots] = values
        pool[step.copies[:, 1]] = pool[step.copies[:, 0]]

    def _hashes(self, step, table, length):
        return (
            np.cumsum((self.tokens[slots_of(table)[:length]] + 1) * WEIGHTS[:length]) + step.adapter
        )


WEIGHTS = np.random.default_rng(0).integers(2**30, size=20_000)


def slots_of(table):
    return (table[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()


def start(blocks=200, groups=1, reaches=(), kind=PagedEngine, **limits):
    model = Simulated(
        blocks, WindowLayout(groups, frozenset(reaches), LABEL_TOKENS) if reaches else None
    )
    limits = Limits(**{"step_tokens": 512, "sequences": 64, "step_overhead": 6} | limits)
    model.recovers = limits.stages == 1
    return kind(model, limits), model


def random_request(rng, stems, longest):
    def tokens(most):
        return [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, most))]

    room = longest - LABEL_TOKENS - 3
    prompt = rng.choice(stems)[: min(room, rng.choice([0, 64, 100, 100, rng.randrange(400), 400]))]
    prompt += tokens(max(3, min(rng.choice([3, 90]), room - len(prompt))))
    request = {"prompt": prompt, "urgent": rng.random() < 0.2, "adapter": int(rng.random() < 0.2)}
    kind = rng.choice(["plain", "plain", "choices", "scored", "labels", "beams"])
    if kind == "labels":
        labels = sorted({tuple(tokens(LABEL_TOKENS)) for _ in range(4)})
        return request | {"labels": [*map(list, labels)]}
    request |= {"max_tokens": rng.choice([1, 5, 5, 36]), "seed": rng.randrange(99)}
    if kind == "beams":
        return request | {
            "num_beams": 3,
            "n": 2,
            "max_tokens": 4,
            "top_logprobs": rng.choice([None, 1]),
        }
    if kind == "scored":
        return request | {"score_prompt": True, "top_logprobs": rng.choice([0, 2])}
    return request | ({"n": 3, "temperature": 1} if kind == "choices" else {})


def check_references(scheduler):
    windows = scheduler.windows
    assert set(windows._held) <= set(scheduler.running) >= set(windows._branches)
    for each in scheduler.running:  # Labels may go back to the end of their prompt.
        earliest = min(each.computed, each.prompt_length) if each.labels else each.computed
        needed = each.blocks[windows.layout.first_block(earliest) :]
        assert set(needed) <= set(windows._held.get(each, []))
    held = Counter(block for each in scheduler.running for block in each.blocks)
    held += Counter(page for each in windows._held.values() for b in each for page in b.window)
    assert all(page.ref_count == count for page, count in held.items())
    assert len({page.number for page in held}) == len(held)
    assert scheduler.pool.available == scheduler.pool.size - len(held)


@pytest.mark.parametrize(
    ("kind", "stages"), [(PagedEngine, 1), (PagedEngine, 3), (OverlappedEngine, 1)]
)
def test_every_request_gets_the_answer_that_it_would_get_alone(kind, stages, seeds=range(10)):
    evictions = hits = 0
    for seed in seeds:
        rng = random.Random(f"{seed} {stages} {kind.__name__}")
        engine, model = start(
            rng.choice([5, 9, 10, 16]),
            rng.choice([2, 4]),
            rng.choice(REACHES),
            kind,
            step_tokens=rng.choice([40, 500]),
            sequences=rng.choice([3, 10]),
            logit_rows=rng.choice([20, 500]),
            stages=stages,
        )
        failures = [rng.random() < 0.02 for _ in range(100 * model.recovers)]
        model.fails = lambda failures=failures: bool(failures) and failures.pop()
        stems = [[rng.randrange(VOCABULARY) for _ in range(400)] for _ in range(2)]
        requests = (random_request(rng, stems, engine.longest_sequence) for _ in range(8))
        kept = run_interleaved(engine, rng, requests, check_references)
        assert engine.idle and engine.details()["kv_use"] == 0, seed
        for request, choices in kept:
            alone, _ = start(blocks=40, step_overhead=0)
            expected = add(alone, **request)
            drain(alone)
            assert outcome(choices) == pytest.approx(outcome(expected), abs=1e-5), seed
            hits += bool(choices[0].cached_tokens)
        evictions += engine.scheduler.evictions
    assert evictions > 5 and hits > 10


def test_a_long_sequence_holds_a_fraction_of_its_blocks():
    """Gemma 3's five sliding layers to each full one, and its window."""
    engine, _ = start(blocks=600, groups=6, reaches=[Reach(1024)])
    [sequence] = add(engine, [1] * 16_384, max_tokens=9)
    while not sequence.generated:
        engine.step()
    pool = engine.scheduler.pool
    assert pool.size - pool.available == 512 + 5 * 32  # Of 6 * 512 pages: 22%.


@pytest.mark.parametrize("reaches", REACHES)
@pytest.mark.parametrize("labels", [None, [[1] * LABEL_TOKENS, [1, 2]]])
def test_the_longest_sequence_finishes(reaches, labels):
    engine, model = start(blocks=20, groups=4, reaches=reaches, step_tokens=4096)
    assert engine.longest_sequence > 2 * model.blocks * BLOCK_SIZE
    assert model.windows.least_blocks(engine.longest_sequence // BLOCK_SIZE) == model.blocks - 1
    cached(engine, [0] * 300)  # So that the next holds the window before this position too.
    prompt = [0] * 290 + [3] * (engine.longest_sequence - 290 - LABEL_TOKENS)
    [sequence] = add(engine, prompt, labels=labels, max_tokens=LABEL_TOKENS)
    for _ in range(500):
        engine.step()
    assert engine.idle and not sequence.error and not engine.scheduler.evictions


def test_no_label_is_longer_than_the_pool_allows_for():
    assert WindowLayout(2, frozenset()).label_tokens > 4 * MAX_LABEL_CHARACTERS


def test_a_prefix_is_resumed_only_where_its_window_is_still_cached():
    prompt = [index % 3 for index in range(640)]
    for blocks, expected in [(40, [639, 200]), (14, [639, 0])]:
        engine, _ = start(blocks, groups=2, reaches=[Reach(40)], step_tokens=64)
        cached(engine, prompt)
        assert cached(engine, prompt) + cached(engine, [*prompt[:200], 3]) == expected


def test_a_shared_prefix_stays_cached_however_far_its_sequences_go_beyond_it():
    engine, _ = start(blocks=24, groups=4, reaches=[Reach(40)], step_tokens=64)
    rng = random.Random(0)
    prompts = [[0] * 200 + [1 + n % 3, 1 + n // 3] + rng.choices(range(3), k=400) for n in range(9)]
    assert min(cached(engine, *prompts, max_tokens=30)[1:]) >= 200
