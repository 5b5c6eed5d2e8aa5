"""Drafts and forced tokens save forward passes, and change no result."""

import random

import numpy as np
import pytest

from tests.worker.backends.direct import assignment, complete, make_backend
from tests.worker.engine import test_states, test_windows
from tests.worker.engine.test_states import VOCABULARY, outcome
from tests.worker.engines import drain
from worker.engine.drafts.drafter import Drafter
from worker.engine.drafts.guesses import longest_repeat
from worker.engine.drafts.step_cost import StepCost
from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.model.reach import Reach
from worker.model.runner import Runner
from worker.requests.constraints.grammar import Grammars


@pytest.mark.parametrize(
    ("text", "length", "following"),
    [
        ("abcd ab", 2, "c"),
        ("xabc abd xab", 3, "c"),  # The longest match, not the latest.
        ("abc abd ab", 3, "d"),
        ("aaa", 2, "a"),
        ("abc", 0, None),
        ("a", 0, None),
    ],
)
def test_the_longest_repeat_is_found(text, length, following):
    matched, end = longest_repeat(text)
    assert (matched, text[end] if matched else None) == (length, following)


class Pattern:
    """Allows only the token that the pattern has at each position, or any where it has None."""

    complete = False

    def __init__(self, pattern):
        self._pattern, self._at = pattern, 0

    def allowed(self):
        token = self._pattern[self._at % len(self._pattern)]
        return np.array([token in (None, each) for each in range(VOCABULARY)])

    def accept(self, token):
        self._at += 1

    def lookahead(self):
        return None


def add(engine, prompt, n=1, pattern=None, batch=None, adapter=0, **sampling):
    choices = [
        Sequence(list(prompt), Sampling(**sampling), i, adapter=adapter, batch=batch)
        for i in range(n)
    ]
    for each in choices:
        each.constraint = pattern and Pattern(pattern)
    engine.add(choices)
    return choices


ENGINES = {
    "plain": lambda **limits: test_windows.start(6, **limits),
    "windows": lambda **limits: test_windows.start(6, 2, [Reach(12)], **limits),
    "pipeline": lambda **limits: test_windows.start(6, stages=3, **limits),
    "overlap": lambda **limits: test_windows.start(6, kind=OverlappedEngine, **limits),
    "state": lambda **limits: test_states.start(4, 8, **limits),
}


def random_request(rng, prompts):
    return {
        "prompt": rng.choice(prompts),
        "max_tokens": rng.randint(1, 24),
        "min_tokens": rng.choice([0, 6]),
        "n": rng.choice([1, 1, 3]),
        "pattern": rng.choice([None, [rng.choice([None, None, 1, 2, 3]) for _ in range(7)]]),
        "batch": rng.choice([None, "a", "a"]),
        "temperature": rng.choice([0, 1]),
        "frequency_penalty": rng.choice([0, 0, 0.5]),
        "top_logprobs": rng.choice([None, None, 1]),
        "stop_tokens": frozenset(rng.choice([[], [], [3]])),
    }


@pytest.mark.parametrize("kind", ENGINES)
def test_every_request_gets_what_a_token_at_a_time_gives(kind, monkeypatch, seeds=range(5)):
    evictions = without_a_pass = 0
    for seed in seeds:
        rng = random.Random(f"{kind} {seed}")
        engine, model = ENGINES[kind](step_tokens=rng.choice([9, 64]), step_overhead=200)
        prompts = [[rng.randrange(VOCABULARY) for _ in range(rng.randint(20, 40))] for _ in "ab"]
        requests = []
        for _ in range(6):
            request = random_request(rng, prompts)
            requests.append((request, choices := add(engine, **request)))
            for _ in range(rng.choice([0, 1, 8])):
                before = model.computed_tokens
                without_a_pass += bool(engine.step()) and model.computed_tokens == before
            prompts.append([*choices[0].tokens[:60], 0])  # It may take the slots of a draft.
        drain(engine)
        assert engine.details()["kv_use"] == 0
        for request, choices in requests:
            with monkeypatch.context() as patch:
                patch.setattr(Sequence, "forced_token", lambda self: None)
                alone, _ = ENGINES[kind](step_overhead=0)
                expected = add(alone, **request)
                drain(alone)
            assert outcome(choices) == pytest.approx(outcome(expected), abs=1e-5), seed
        evictions += engine.scheduler.evictions
    assert evictions and (without_a_pass or kind == "overlap")


def test_a_later_step_of_a_pipeline_may_take_the_slots_of_a_draft_that_is_right():
    request = {"prompt": [1, 2] * 5, "pattern": [1, 2], "max_tokens": 9, "top_logprobs": 0}
    engine, _ = test_windows.start(stages=2, step_overhead=200)
    add(engine, [3] * 512, max_tokens=1)  # It fills the first step.
    [drafted] = add(engine, **request)
    engine.step()
    [other] = add(engine, [*request["prompt"], 3], max_tokens=1)
    drain(engine)  # The model checks every slot that it reads.
    assert other.cached_tokens == 10 and drafted.tokens == ([1, 2] * 10)[:19]


@pytest.mark.parametrize("stages", [1, 2])
def test_forced_tokens_are_one_chunk_with_no_logits(stages):
    engine, model = test_states.start(step_overhead=0, stages=stages)
    [sequence] = add(engine, [0, 0], pattern=[None, 1, 2, 3], max_tokens=8)
    drain(engine)
    assert sequence.tokens[3:6] == sequence.tokens[7:] == [1, 2, 3]
    assert [(len(each.tokens), len(each.logit_rows)) for each in model.steps] == [(2, 1), (4, 1)]


def test_a_model_with_state_is_spared_steps_too():
    engine, model = test_states.start(step_overhead=200)
    add(engine, [1, 2, 3], pattern=[1, 2, 3], max_tokens=24, top_logprobs=0)
    drain(engine)
    assert len(model.steps) < 8


ANSWER = list(range(100, 140))


def answer(drafter, tokens=ANSWER, step_tokens=1, **identity):
    """The drafts that a sequence gets on its way through these tokens."""
    sequence = Sequence([1, 2], Sampling(max_tokens=999), **identity)
    drafts = []
    while sequence.generated < len(tokens):
        draft = drafter.draft({sequence: 31}, step_tokens, 99).get(sequence, [])
        drafts += draft
        for token, guess in zip(tokens[sequence.generated :], [*draft, None], strict=False):
            sequence.append(token)
            if token != guess:
                break
    drafter.forget(sequence)
    return drafts


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({"batch": "a"}, {"batch": "a"}, True),
        ({"batch": "a"}, {"batch": "b"}, False),
        ({"batch": "a"}, {"batch": "a", "adapter": 1}, False),
        ({"batch": "a"}, {}, False),
        ({}, {}, False),
    ],
)
def test_an_answer_is_a_draft_only_for_its_own_batch_and_adapter(first, second, shared):
    drafter = Drafter(16, recomputes=False)
    assert answer(drafter, **first) == []
    drafts = answer(drafter, **second)
    assert len(drafts) > 30 if shared else drafts == []


def test_a_large_step_takes_drafts_only_where_they_have_been_right():
    rng, drafter = random.Random(0), Drafter(16, recomputes=False)
    for _ in range(20):
        noise = [rng.randrange(3) for _ in range(40)]
        wasted = answer(drafter, noise, 64, batch="noise")
        useful = answer(drafter, ANSWER, 64, batch="alike")
    assert wasted == [] and len(useful) > 30
    assert len(answer(drafter, noise, 1, batch="noise")) > 10


@pytest.mark.parametrize("free_tokens", [1, 16, 256])
def test_the_cost_of_a_token_is_learned_from_noisy_steps(free_tokens):
    rng, cost = random.Random(0), StepCost(16)
    for step in range(600):
        tokens = rng.choice([2, 4, 8, 32, 64, 128])
        disturbance = rng.lognormvariate(0, 0.1) * (1 + step / 300) * (1 if step % 50 else 30)
        cost.record(tokens, max(tokens, free_tokens) * disturbance)
    for tokens in (2, 5, 40, 100):
        assert cost.growth(tokens) * tokens == pytest.approx(int(tokens >= free_tokens), abs=0.2)


def test_drafts_stop_on_a_device_where_they_cost_what_they_save():
    def tokens_computed(seconds):
        model, now = test_windows.Simulated(20, None), [0.0]

        def run(step):
            now[0] += seconds(len(step.tokens))
            return model.logits(step)

        model.run = run
        limits = Limits(step_tokens=64, sequences=1, step_overhead=16)
        engine = PagedEngine(model, limits, clock=lambda: now[0])
        add(engine, [0], max_tokens=200, temperature=1)
        drain(engine)
        return model.computed_tokens

    assert tokens_computed(lambda tokens: tokens) < 240
    assert tokens_computed(lambda tokens: 1) > 320


SCHEMA = {
    "type": "object",
    "properties": {"weather": {"enum": ["sunny", "raining"]}, "temperature": {"type": "boolean"}},
    "required": ["weather", "temperature"],
    "additionalProperties": False,
}
STRUCTURED = [
    {"guided_json": SCHEMA, "temperature": 1, "n": 2, "stream": True},
    {"guided_json": SCHEMA, "logprobs": 2, "stream": True},
    {"guided_json": SCHEMA, "stop": "temp"},
    {"guided_json": SCHEMA, "max_tokens": 5, "ignore_eos": True},
    {"guided_regex": r"\d#\^#\^#\d", "temperature": 1, "stop": "^#^"},
    {"guided_choice": ["the first of them", "another one"], "temperature": 1, "min_tokens": 30},
]


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(rounded, value)]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def backend(tiny_llama):
    return make_backend(tiny_llama)


def test_structured_replies_are_those_of_a_token_at_a_time(backend, monkeypatch):
    steps, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: steps.append(step) or run(self, step))

    def replies():
        steps.clear()
        for body in STRUCTURED:
            backend.add(assignment(**{"prompt": "a", "max_tokens": 60} | body))
            while not backend.idle:
                events = backend.events()
            result, chunks = events[-1].result, events[-1].chunks or []
            yield result["choices"], result["usage"]["completion_tokens"]
            yield sorted((chunk["choices"] for chunk in chunks), key=lambda each: each[0]["index"])

    fast, fast_steps = [*map(list, replies())], len(steps)
    monkeypatch.setattr(Sequence, "forced_token", lambda self: None)
    monkeypatch.setattr(backend._engine.scheduler, "drafter", None)
    assert [*map(list, replies())] == rounded(fast)
    assert fast_steps < len(steps) / 2


def test_fixed_text_too_long_to_look_through_does_not_fail_its_request(backend):
    reply = complete(backend, prompt="b", guided_regex="a{60000}", max_tokens=8, logprobs=0)
    assert set(reply["choices"][0]["text"]) == {"a"}


def test_a_draft_follows_the_grammar(backend):
    vocabulary = backend._model.vocabulary
    prompt = vocabulary.encode("x=1, x=2, x=", "")
    sequence = Sequence(prompt, Sampling(max_tokens=99))
    sequence.constraint = Grammars(vocabulary).compile_lark('start: "3; done" /./', "")()
    drafts = Drafter(999, recomputes=False).draft({sequence: 31}, 1, 99)
    assert vocabulary.decode(drafts[sequence]).startswith("3; done")
