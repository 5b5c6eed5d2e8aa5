"""Picks each sequence's next token from its logits."""

import torch
from torch import Tensor

from worker.engine.adjustments import adjust
from worker.engine.drawing import draw, draw_from_nucleus, noise_key
from worker.engine.scoring import fill_scores
from worker.engine.sequence import Sequence

_COLDEST = 1e-6
"""Below this temperature a draw is greedy to within float32's rounding."""


def extend(sequences: list[Sequence], logits: Tensor) -> None:
    """Give each sequence its next token, and that token's score if it wants one.

    All that needs memory comes first, so that running out of it changes no sequence.
    """
    scored = [row for row, each in enumerate(sequences) if each.sampling.top_logprobs is not None]
    unchanged = logits[scored]  # A copy, since sampling overwrites the logits.
    tokens = sample(logits, sequences)
    scores = [sequences[row].new_score(tokens[row]) for row in scored]
    if scores:
        fill_scores(unchanged, scores)
    for row, score in zip(scored, scores, strict=True):
        sequences[row].scores.append(score)
    for sequence, token in zip(sequences, tokens, strict=True):
        sequence.append(token)


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """logits: [sequences, vocabulary] in float32, which this overwrites."""
    for row, sequence in zip(logits, sequences, strict=True):
        adjust(row, sequence)
    rows = [row for row, each in enumerate(sequences) if each.sampling.temperature >= _COLDEST]
    if len(rows) == len(sequences):
        return _draw(logits, sequences)
    # numpy's argmax is vectorised, and torch's is not on a CPU.
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    if rows:
        drawn = _draw(logits[rows], [sequences[row] for row in rows])
        for row, token in zip(rows, drawn, strict=True):
            tokens[row] = token
    return tokens


def _draw(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    settings = [sequence.sampling for sequence in sequences]
    logits -= logits.amax(-1, keepdim=True)
    logits /= logits.new_tensor([[each.temperature] for each in settings])
    _keep_top_k(logits, [each.top_k for each in settings])
    keys = torch.tensor([noise_key(sequence) for sequence in sequences], device=logits.device)
    probabilities = logits.softmax(-1) if any(each.top_p < 1 for each in settings) else None
    if any(each.min_p for each in settings):
        least = logits.new_tensor([[each.min_p] for each in settings]).log()
        logits.masked_fill_(logits < least, -torch.inf)
    if probabilities is None:
        return draw(logits, keys).tolist()
    # As in transformers, the nucleus is measured after `top_k` and before `min_p`.
    top_p = logits.new_tensor([each.top_p for each in settings])
    return draw_from_nucleus(logits, probabilities, keys, top_p).tolist()


def _keep_top_k(logits: Tensor, top_k: list[int]) -> None:
    for k in {k for k in top_k if 0 < k < logits.shape[1]}:
        rows = [row for row, wanted in enumerate(top_k) if wanted == k]
        part = logits[rows]
        least = part.topk(k, sorted=False).values.amin(-1, keepdim=True)
        logits[rows] = part.masked_fill_(part < least, -torch.inf)
