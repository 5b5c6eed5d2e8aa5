"""Models with state give transformers' answers from snapshots and forks, in any company."""

import pytest
import torch

from inferq.protocol.worker_options import Stage, WorkerOptions
from tests import tiny_vision
from tests.tiny_models import save_tiny_model
from tests.worker.backends.direct import assignment, complete, make_backend
from tests.worker.backends.test_recovery import REQUESTS, SAMPLED, assert_alike, finish, interrupt
from tests.worker.doctor.test_model import check
from tests.worker.engine.test_states import add
from tests.worker.engines import drain, load, stock_beams
from tests.worker.model.test_adapters import assert_equals_peft, options_for, save_adapters
from tests.worker.stock import load_stock, stock_label_probs
from worker.engine.engine import PagedEngine
from worker.engine.overlap import OverlappedEngine
from worker.engine.scheduler import Limits
from worker.model.errors import LoadError
from worker.model.preparation import prepare_runner

FAMILIES = {
    "qwen3_5_text": {},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 24},
}
STEM = [(7 * at) % 300 + 1 for at in range(45)]
LABELS = [[5, 6, 7], [5], [5, 8], [8, 9], [10]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        family: save_tiny_model(family, tmp_path_factory.mktemp(family), **settings)
        for family, settings in FAMILIES.items()
    }


@pytest.fixture(scope="module", params=FAMILIES)
def models(request, folders):
    folder, options = folders[request.param], WorkerOptions(model="m", kv_cache_bytes=2**22)
    return prepare_runner(load(folder), options), load_stock(folder)


@torch.inference_mode()
def assert_exact(sequence, stock):
    tokens = torch.tensor(sequence.tokens)
    if sequence.labels:
        prompt = sequence.tokens[: sequence.prompt_length]
        expected = stock_label_probs(stock, prompt, LABELS, [0])
        assert sequence.labels.probabilities == pytest.approx(expected, rel=2e-3, abs=0)
        return
    logprobs = stock(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, tokens[1:, None])[sequence.first_scored - 1 :, 0].tolist()
    assert [each.logprob for each in sequence.scores] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "blocks", "slots", "step_tokens"),
    [
        (PagedEngine, 64, 32, 512),
        (PagedEngine, 64, 3, 11),
        (PagedEngine, 5, 32, 64),
        (OverlappedEngine, 6, 6, 24),
    ],
)
def test_snapshots_forks_and_evictions_change_no_logprob(models, kind, blocks, slots, step_tokens):
    runner, stock = models
    runner.allocate(blocks, slots)
    engine = kind(runner, Limits(step_tokens=step_tokens, sequences=16, step_overhead=6))
    sampled = {"max_tokens": 20, "temperature": 1, "top_logprobs": 0}
    groups = [
        add(engine, [*STEM, 1, 2], **sampled),
        add(engine, [*STEM, 3], n=4, **sampled),
        add(engine, [*STEM[:21], 4], labels=LABELS),
        add(engine, [*STEM, 5, 6], score_prompt=True, **sampled),
        add(engine, [*STEM, 7, 8], score_prompt=True, **sampled),
    ]
    drain(engine)
    groups.append(add(engine, [*groups[-1][0].tokens, 9], **sampled))
    drain(engine)
    for group in groups:
        for sequence in group:
            assert_exact(sequence, stock)
    roomy = (blocks, slots) == (64, 32)
    assert (engine.scheduler.evictions == 0) == roomy
    if roomy:
        assert [group[0].cached_tokens for group in groups] == [0, 45, 21, 0, 44, 66]


def test_beams_equal_transformers(folders):
    folder, options = folders["qwen3_5_text"], WorkerOptions(model="m", kv_cache_bytes=2**22)
    engine = PagedEngine(prepare_runner(load(folder), options), Limits(step_tokens=32, sequences=8))
    choices = add(engine, STEM, n=3, num_beams=3, max_tokens=6)
    drain(engine)
    expected = stock_beams(load_stock(folder), STEM, choices[0].sampling)
    assert [each.tokens[len(STEM) :] for each in choices] == expected


def test_a_job_resumes_from_its_checkpoint_on_another_worker(folders):
    first, second = (make_backend(folders["qwen3_5_text"]) for _ in range(2))
    job = assignment(**SAMPLED | {"max_tokens": 12}, **REQUESTS["chat"])
    [undisturbed], _ = finish(first, job)
    [resumed], _ = finish(second, job.model_copy(update={"checkpoint": interrupt(first, job, 6)}))
    assert_alike(resumed.result["choices"], undisturbed.result["choices"])


@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters_on_layers_with_state_equal_peft(folders, tmp_path):
    base = folders["qwen3_5_text"]
    adapters = save_adapters(base, tmp_path, {"target_modules": "all-linear"})
    runner = prepare_runner(load(base), options_for(base, *adapters, kv_cache_bytes=2**22))
    assert_equals_peft(runner, base, adapters)


def test_questions_about_one_image_share_its_state(tmp_path, monkeypatch):
    def with_convolutions(tokenizer, build=tiny_vision._FAMILIES["idefics3"]):
        *parts, _, config = build(tokenizer)
        return *parts, {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, config

    monkeypatch.setitem(tiny_vision._FAMILIES, "idefics3", with_convolutions)
    tiny, backend = tiny_vision.TinyVisionModel("idefics3", tmp_path), make_backend(tmp_path)
    assert backend.details()["image_path"] == "paged" and backend.details()["state_slots"]
    asked = [(tiny_vision.picture(seed), text) for seed, text in [(0, "A?"), (1, "A?"), (0, "B?")]]
    body = {"max_tokens": 4, "logprobs": True, "ignore_eos": True}
    jobs = [assignment(messages=tiny_vision.question(*parts), **body) for parts in asked]
    replies = [outcome.result for outcome in finish(backend, *jobs)[0]]
    for parts, reply in zip(asked, replies, strict=True):
        inputs = tiny_vision.stock_inputs(tiny.processor, parts)
        _, logprobs = tiny_vision.stock_generate(tiny.model, inputs, 4)
        found = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
        assert found == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)
    _, other, same = (each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies)
    assert other < 16 and same > int((inputs["input_ids"] == tiny.placeholder).sum())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_doctor_divides_the_pool_as_the_worker_does(folders, family):
    facts = check("path", folder := folders[family]).facts
    sizes = facts["block_bytes"], facts["state_bytes"]
    result = check("context", folder, *sizes, kv_cache_bytes=2**22)
    backend = make_backend(folder, kv_cache_bytes=2**22)
    assert f"and {backend.details()['state_slots']} states" in result.summary
    assert result.facts["context_length"] == backend.details()["context_length"]
    usages = [complete(backend, prompt=STEM, max_tokens=1)["usage"] for _ in range(2)]
    assert [each["prompt_tokens_details"]["cached_tokens"] for each in usages] == [0, 44]


@pytest.mark.parametrize(
    "options", [{"world_size": 2}, {"stage": Stage(1, 2)}, {"serve_layers": True}]
)
def test_splitting_a_model_with_state_is_refused_by_name(folders, options):
    flag = "--" + next(iter(options)).replace("_", "-")
    with pytest.raises(LoadError, match=f"{flag} cannot be used with .* layers with state"):
        make_backend(folders["qwen3_5_text"], **options)
    result = check("path", folders["qwen3_5_text"], **options)
    assert result.status == "failed" and flag in result.summary
