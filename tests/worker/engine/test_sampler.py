import random

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from worker.engine.sampling import adjustments, gumbel, sampler
from worker.engine.sampling.gumbel import sample_tokens, sample_with_torch
from worker.engine.sampling.sampler import fill_scores, sample
from worker.engine.score import Score
from worker.engine.sequence import Sampling, Sequence

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, 1.9, -0.4, 0.8])


def samples(count, **settings):
    sequences = [Sequence([0], Sampling(max_tokens=1, **settings), i) for i in range(count)]
    return sample(LOGITS.repeat(count, 1), sequences)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0.0),
        (0.5, 0, 1.0, 0.0),
        (2.0, 3, 1.0, 0.0),
        (1.0, 0, 0.7, 0.0),
        (1.5, 5, 0.8, 0.0),
        (1.0, 99, 0.0, 0.0),
        (1.0, 0, 1.0, 0.2),
        (1.0, 0, 0.8, 0.25),
        (2.0, 0, 1.0, 1.0),
    ],
)
def test_samples_follow_the_distribution_that_transformers_uses(temperature, top_k, top_p, min_p):
    scores = TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, scores))
    expected = MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0]
    tokens = samples(20_000, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    seen = tokens.bincount(minlength=len(LOGITS)) / len(tokens)
    assert torch.equal(seen > 0, expected > 0)
    torch.testing.assert_close(seen, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": t} for t in (0, 1e-300, 1e-6)] + [{"temperature": 2, "top_k": 1}],
)
def test_the_lowest_temperatures_are_greedy(settings):
    assert set(samples(50, **settings).tolist()) == {1}


def test_a_step_mixes_greedy_and_sampled_rows():
    sequences = [Sequence([0], Sampling(max_tokens=1, temperature=i % 2), i) for i in range(40)]
    tokens = sample(LOGITS.repeat(40, 1), sequences).tolist()
    assert set(tokens[::2]) == {1}
    assert tokens[1::2] == samples(40, temperature=1.0)[1::2].tolist()


def test_the_cpu_kernel_samples_what_torch_samples():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 5000, generator=generator) * 3
    logits[:, ::3] = -torch.inf
    keys = torch.randint(2**32, (200, 2), generator=generator)
    assert torch.equal(sample_tokens(logits, keys), sample_with_torch(logits, keys))


def sample_as_a_gpu_without_triton(monkeypatch):
    for module in (adjustments, gumbel, sampler):
        monkeypatch.setattr(module, "takes_cuda_path", lambda _: True)
    monkeypatch.setattr(gumbel, "device_kernel", lambda _: None)


def awkward_logits(rows, vocabulary):
    """Flat and steep rows, with ties as bfloat16 makes them, and with few or most tokens banned."""
    generator = torch.Generator().manual_seed(vocabulary)
    logits = torch.randn(rows, vocabulary, generator=generator)
    logits = logits * torch.rand(rows, 1, generator=generator) * 8 + 20
    logits[::2] = logits[::2].bfloat16().float()
    kept = torch.rand(rows, 1, generator=generator) ** 4 * 3
    banned = torch.rand(rows, vocabulary, generator=generator) > kept
    banned[:, vocabulary // 2] = False
    return logits.masked_fill(banned, -torch.inf)


@pytest.mark.parametrize("vocabulary", [1, 127, 128, 3001])
def test_a_seed_gives_the_same_token_on_a_cpu_as_in_torch(vocabulary, monkeypatch):
    pick = random.Random(0).choice
    settings = {
        "temperature": [0, 1e-5, 0.3, 0.8, 1, 2],
        "top_k": [-1, 0, 0, 1, 5, 24, 40, 3000, 10**400],
        "top_p": [1, 1, 0.95, 0.51, 0],
        "min_p": [0, 0, 0.02, 1],
    }
    chosen = [{name: pick(values) for name, values in settings.items()} for _ in range(600)]
    sequences = [Sequence([0], Sampling(max_tokens=1, **each), i) for i, each in enumerate(chosen)]
    logits = awkward_logits(len(sequences), vocabulary)
    tokens = sample(logits.clone(), sequences)
    sample_as_a_gpu_without_triton(monkeypatch)
    assert tokens.tolist() == sample(logits, sequences).tolist()


@pytest.mark.parametrize(("vocabulary", "width"), [(3, 20), (128, 1), (3001, 0), (3001, 20)])
def test_scores_are_those_of_log_softmax(vocabulary, width):
    logits = awkward_logits(40, vocabulary)
    scores = [Score(token=vocabulary // 2, width=width) for _ in logits]
    fill_scores(logits, scores)
    for score, expected in zip(scores, logits.double().log_softmax(-1), strict=True):
        assert score.logprob == pytest.approx(expected[score.token].item(), rel=1e-6, abs=1e-6)
        largest = pytest.approx(expected.topk(min(width, vocabulary)).values.tolist(), abs=1e-5)
        assert [logprob for _, logprob in score.top] == largest
        assert [expected[token].item() for token in dict(score.top)] == largest
        # An eval tells whether a token is the greedy one by this equality.
        assert dict(score.top).get(score.token, score.logprob) == score.logprob


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_have_overflowed_still_give_a_token(value):
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    logits[0], logits[1, ::2], logits[2, :128], logits[3, -1] = value, value, value, value
    for settings in {}, {"top_k": 2}, {"top_p": 0.1}, {"top_k": 200, "top_p": 0.5, "min_p": 0.1}:
        sampling = Sampling(max_tokens=1, temperature=1, **settings)
        tokens = sample(logits.clone(), [Sequence([0], sampling) for _ in logits]).tolist()
        scores = [Score(token, width=3) for token in tokens]
        fill_scores(logits, scores)
        assert {*tokens, *(token for each in scores for token, _ in each.top)} <= set(range(300))
