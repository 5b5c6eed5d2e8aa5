"""Going on from a checkpoint, and after memory has run out."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.tiny_models import tiny_tokenizer
from tests.worker.backends.direct import assignment, complete, make_backend
from worker.engine.engine import PagedEngine
from worker.engine.startup import LIMITS
from worker.model.runner import Runner

SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 40}
SCHEMA = {"type": "array", "items": {"enum": ["yes", "no", 7]}, "minItems": 4, "maxItems": 9}
REQUESTS = {
    "choices": {"prompt": ["The river", "A student"], "n": 3, "frequency_penalty": 1},
    "stops": {"prompt": "The river", "n": 6, "stop": ["e", "in"]},
    "scores": {"prompt": "The river", "n": 4, "echo": True, "logprobs": 2, "stop": "e"},
    "best_of": {"prompt": "The river", "n": 2, "best_of": 5},
    "schema": {"prompt": "The river", "n": 3, "guided_json": SCHEMA},
    "chat": {"messages": [{"role": "user", "content": "Hello"}], "n": 2, "logprobs": True},
}


def without_drafts(model):
    """So that a job's steps do not depend on what earlier jobs have taught the back end."""
    with patch.dict(LIMITS, cpu=replace(LIMITS["cpu"], step_overhead=0)):
        return make_backend(model)


@pytest.fixture(scope="module")
def first(tiny_llama):
    return without_drafts(tiny_llama)


@pytest.fixture
def second(tiny_llama):
    return without_drafts(tiny_llama)


def finish(backend, *jobs):
    """The outcomes in the order of the jobs, and how many steps they took."""
    for job in jobs:
        backend.add(job)
    outcomes, steps = {}, 0
    while not backend.idle:
        outcomes |= {outcome.lease: outcome for outcome in backend.events()}
        steps += 1
    return [outcomes[job.lease] for job in jobs], steps


def interrupt(backend, job, steps):
    backend.add(job)
    for _ in range(steps):
        assert backend.events() == []
    [checkpoint] = backend.checkpoints()
    assert backend.checkpoints() == []
    backend.abort(job.lease)
    return checkpoint


def assert_alike(actual, expected):
    """Equal but for the rounding of scores."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_alike([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    else:
        assert actual == (
            pytest.approx(expected, abs=1e-3) if type(expected) is float else expected
        )


@pytest.mark.parametrize("name", REQUESTS)
def test_a_resumed_job_gives_what_it_would_have_given_undisturbed(first, second, name):
    job = assignment(**SAMPLED, **REQUESTS[name])
    [undisturbed], steps = finish(first, job)
    for done in (1, steps // 2, steps - 1):
        resumed = job.model_copy(update={"checkpoint": interrupt(first, job, done)})
        [outcome], remaining = finish(second, resumed)
        assert remaining == steps - done
        assert_alike(outcome.result["choices"], undisturbed.result["choices"])
        assert (
            outcome.result["usage"]["total_tokens"] == undisturbed.result["usage"]["total_tokens"]
        )


def test_a_job_resumes_from_between_drafts(first, tiny_llama, monkeypatch):
    job = assignment(prompt="The river", max_tokens=80, logit_bias={"70": 100}, logprobs=1)
    [undrafted], _ = finish(first, job)
    drafting, passes, run = make_backend(tiny_llama), [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: passes.append(step) or run(self, step))
    resumed = job.model_copy(update={"checkpoint": interrupt(drafting, job, 25)})
    assert len(passes) < 25
    [outcome], _ = finish(drafting, resumed)
    assert_alike(outcome.result["choices"], undrafted.result["choices"])


@pytest.mark.parametrize(
    ("endings", "computed"), [([[0], [], [0]], 1), ([[], [0], []], 2), ([[0], [0], [0]], 1)]
)
def test_choices_that_had_ended_are_not_computed_again(first, monkeypatch, endings, computed):
    job = assignment(prompt="The river", n=3, **SAMPLED)
    tokens = [[70 + choice, *ending] for choice, ending in enumerate(endings)]
    checkpoint = interrupt(first, job, 1).model_copy(update={"tokens": tokens})
    added, add = [], PagedEngine.add
    monkeypatch.setattr(
        PagedEngine, "add", lambda engine, choices: (added.extend(choices), add(engine, choices))
    )
    [outcome], _ = finish(first, job.model_copy(update={"checkpoint": checkpoint}))
    assert len(added) == computed
    assert outcome.result["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    for choice, each in zip(outcome.result["choices"], tokens, strict=True):
        if each[-1] == 0:
            text = tiny_tokenizer().decode(each[:-1])
            assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_the_checkpoint_of_another_model_is_not_used(first):
    job = assignment(prompt="The river", **SAMPLED)
    [undisturbed], _ = finish(first, job)
    foreign = interrupt(first, job, 3).model_copy(update={"fingerprint": "x", "tokens": [[9, 9]]})
    [outcome], _ = finish(first, job.model_copy(update={"checkpoint": foreign}))
    assert outcome.result["choices"] == undisturbed.result["choices"]


def run_out_of_memory(monkeypatch, too_much):
    run = Runner.run

    def scarce(runner, step):
        if too_much(step):
            torch.empty(2**60)
        return run(runner, step)

    monkeypatch.setattr(Runner, "run", scarce)


def test_running_out_of_memory_shrinks_the_step_and_fails_nobody(first, second, monkeypatch):
    bodies = [{**SAMPLED, **body} for body in REQUESTS.values()]
    bodies.append({"prompt": "~" * 200, "echo": True, "logprobs": 1, "max_tokens": 0})
    expected = [complete(first, **body)["choices"] for body in bodies]
    run_out_of_memory(monkeypatch, lambda step: len(step.tokens) > 6)
    outcomes, _ = finish(second, *(assignment(**body) for body in bodies))
    assert_alike([outcome.result["choices"] for outcome in outcomes], expected)


def test_a_job_that_cannot_fit_in_memory_fails_alone(second, monkeypatch):
    run_out_of_memory(monkeypatch, lambda step: step.positions.max() > 100)
    jobs = [assignment(prompt=prompt, n=2) for prompt in ("The", "~" * 200, "A student")]
    outcomes, _ = finish(second, *jobs)
    assert [outcome.status_code for outcome in outcomes] == [200, 400, 200]
    assert "too little memory" in outcomes[1].error.message
    assert second.details()["kv_use"] == 0
