import pytest

from coordinator.protocol.errors import InvalidRequest
from tests.tiny_models import CONTEXT_LENGTH
from tests.worker.backends import assignment, complete, make_backend
from tests.worker.engines import SMOLLM, load, stock_greedy


@pytest.fixture(scope="module")
def backend(tiny_llama):
    return make_backend(tiny_llama)


def test_text_and_usage_are_those_of_transformers(backend, tiny_llama):
    stock = load(tiny_llama)
    prompt = stock.tokenizer.encode("The river")
    text = stock.tokenizer.decode(stock_greedy(stock.model, prompt, 40), skip_special_tokens=True)
    reply = complete(backend, prompt="The river", max_tokens=40, n=2, ignore_eos=True)
    assert [(each["index"], each["text"], each["finish_reason"]) for each in reply["choices"]] == [
        (0, text, "length"),
        (1, text, "length"),
    ]
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["completion_tokens"] == 80


def test_eos_stops_a_real_model_unless_it_is_ignored():
    backend = make_backend(SMOLLM)
    prompt = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 = 4"
    stopped = complete(backend, prompt=prompt, max_tokens=5)
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert "<|" not in stopped["choices"][0]["text"]
    for override in ({"ignore_eos": True}, {"min_tokens": 5}):
        reply = complete(backend, prompt=prompt, max_tokens=5, **override)
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] == 5


def test_a_prompt_may_fill_the_context_but_is_never_cut(backend):
    reply = complete(backend, prompt="~" * (CONTEXT_LENGTH - 1), max_tokens=1)
    assert reply["usage"]["total_tokens"] == CONTEXT_LENGTH
    for length in (CONTEXT_LENGTH, 3 * CONTEXT_LENGTH):
        with pytest.raises(InvalidRequest, match=f"{CONTEXT_LENGTH} tokens.* {length} in the"):
            complete(backend, prompt="~" * length, max_tokens=1)


def test_an_aborted_job_frees_its_memory(backend):
    job = assignment(prompt="~" * 300, max_tokens=200, n=4, ignore_eos=True)
    backend.add(job)
    assert backend.events() == []
    assert backend.details()["kv_use"] > 0
    backend.abort(job.lease)
    assert backend.idle
    assert backend.details()["kv_use"] == 0
