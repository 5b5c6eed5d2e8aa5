"""Fills scores from logits."""

import torch
from torch import Tensor

from worker.engine.score import Score


def fill_scores(logits: Tensor, scores: list[Score]) -> None:
    """logits: [scores, vocabulary], as the model gave them."""
    logprobs = logits.log_softmax(-1)
    tokens = torch.tensor([[score.token] for score in scores], device=logits.device)
    chosen = logprobs.gather(1, tokens)[:, 0].tolist()
    top = logprobs.topk(min(max(score.width for score in scores), logits.shape[1]))
    rows = zip(scores, chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    for score, logprob, top_tokens, top_logprobs in rows:
        score.logprob = logprob
        score.top = list(zip(top_tokens, top_logprobs, strict=True))[: score.width]
