"""Samples each sequence's next token from its logits, and computes tokens' logprobs."""

from collections.abc import Container
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from worker.engine.labels import Node
from worker.engine.sampling import cpu
from worker.engine.sampling.adjustments import adjust, needs_adjusting
from worker.engine.sampling.gumbel import noise_key, sample_nucleus, sample_tokens
from worker.engine.score import Score
from worker.engine.sequence import Sampling, Sequence
from worker.model.load.devices import takes_cuda_path
from worker.model.transfer import Download, to_device

_MIN_TEMPERATURE = 1e-6
"""Below this temperature sampling is greedy to within float32's rounding."""


def compile_kernels(device: torch.device) -> None:
    """So that no request waits for a compiler."""
    logits = torch.zeros(1, 2, device=device)
    sample_tokens(logits, keys=logits.long())
    if not takes_cuda_path(device):
        fill_scores(logits, [Score(token=0, width=1)])
        cpu.ban(logits[0], logits[0].bool().numpy())


def extend(sequences: list[Sequence], logits: Tensor) -> None:
    """Give each sequence its next token, and that token's score if it wants one."""
    PendingTokens(sequences, logits).deliver()


class PendingTokens:
    """The next tokens of some sequences. Making one never waits for the device.

    All that needs memory comes before `deliver`, so that running out of it changes no sequence.
    """

    def __init__(self, sequences: list[Sequence], logits: Tensor) -> None:
        self.sequences = sequences
        rows = [row for row, each in enumerate(sequences) if each.sampling.top_logprobs is not None]
        self.scores = {sequences[row]: sequences[row].new_score(0) for row in rows}
        if rows:
            scored = to_device(rows, logits.device)
            is_written = takes_cuda_path(logits.device) or any(map(needs_adjusting, sequences))
            unchanged = logits[scored] if is_written or len(rows) < len(logits) else logits
        self.tokens = sample(logits, sequences)
        if rows:
            self._scoring = _start_scores(unchanged, self.tokens[scored], [*self.scores.values()])
        self._download = Download(self.tokens)

    def deliver(self, wanted: Container[Sequence] | None = None) -> None:
        """Wait for the tokens, and append them to all the sequences or to the `wanted` ones."""
        [tokens] = self._download.lists()
        if self.scores:
            _finish_scores(self._scoring, [*self.scores.values()])
        for sequence, token in zip(self.sequences, tokens, strict=True):
            if wanted is None or sequence in wanted:
                if sequence in self.scores:
                    sequence.scores.append(self.scores[sequence])
                sequence.append(token)


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: [sequences, vocabulary] in float32, which a GPU or an adjustment overwrites."""
    for row, sequence in enumerate(sequences):
        if needs_adjusting(sequence):
            adjust(logits[row], sequence)
    rows = [
        row for row, each in enumerate(sequences) if each.sampling.temperature >= _MIN_TEMPERATURE
    ]
    if not takes_cuda_path(logits.device):
        if not rows:  # numpy's argmax is vectorised, and torch's is not on a CPU.
            return torch.from_numpy(logits.numpy().argmax(-1))
        settings = [_cpu_settings(each.sampling, logits.shape[1]) for each in sequences]
        return cpu.sample(logits, settings, torch.tensor(list(map(noise_key, sequences))))
    if len(rows) == len(sequences):
        return _sample_with_temperature(logits, sequences)
    tokens = logits.argmax(-1)
    if rows:
        random_rows = to_device(rows, logits.device)
        tokens[random_rows] = _sample_with_temperature(
            logits[random_rows], [sequences[row] for row in rows]
        )
    return tokens


def _cpu_settings(sampling: Sampling, vocabulary: int) -> cpu.Settings:
    temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
    return temperature, min(sampling.top_k, vocabulary), sampling.top_p, sampling.min_p


def _sample_with_temperature(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    settings = [sequence.sampling for sequence in sequences]
    floats = partial(to_device, device=logits.device, dtype=logits.dtype)
    logits -= logits.amax(-1, keepdim=True)
    logits /= floats([[each.temperature] for each in settings])
    _keep_top_k(logits, [each.top_k for each in settings])
    keys = to_device([noise_key(sequence) for sequence in sequences], logits.device)
    probabilities = logits.softmax(-1) if any(each.top_p < 1 for each in settings) else None
    if any(each.min_p for each in settings):
        least = floats([[each.min_p] for each in settings]).log()
        logits.masked_fill_(logits < least, -torch.inf)
    if probabilities is None:
        return sample_tokens(logits, keys)
    # As in transformers, the nucleus is measured after `top_k` and before `min_p`.
    top_p = floats([each.top_p for each in settings])
    return sample_nucleus(logits, probabilities, keys, top_p)


def _keep_top_k(logits: Tensor, top_k: list[int]) -> None:
    for k in {k for k in top_k if 0 < k < logits.shape[1]}:
        rows = to_device([row for row, wanted in enumerate(top_k) if wanted == k], logits.device)
        part = logits[rows]
        least = part.topk(k, sorted=False).values.amin(-1, keepdim=True)
        logits[rows] = part.masked_fill_(part < least, -torch.inf)


def fill_scores(logits: Tensor, scores: list[Score]) -> None:
    """logits: [scores, vocabulary], as the model gave them."""
    tokens = to_device([score.token for score in scores], logits.device)
    _finish_scores(_start_scores(logits, tokens, scores), scores)


def label_logprobs(logits: Tensor, nodes: list[Node]) -> list[list[float]]:
    """Those of each node's tokens. logits: [nodes, vocabulary], as the model gave them."""
    pairs = [(row, token) for row, node in enumerate(nodes) for token in node.tokens]
    rows, tokens = to_device(pairs, logits.device).T
    values = iter(_logprobs_at(logits, rows, tokens, 0)[0].tolist())
    return [list(islice(values, len(node.tokens))) for node in nodes]


def _start_scores(logits: Tensor, tokens: Tensor, scores: list[Score]) -> Download:
    """Queue the logprobs of `tokens` [scores] on the device, and do not wait for them."""
    width = min(max(score.width for score in scores), logits.shape[1])
    rows = torch.arange(len(scores), device=logits.device)
    return Download(tokens, *_logprobs_at(logits, rows, tokens, width))


def _logprobs_at(
    logits: Tensor, rows: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the `tokens` in `rows`, each row's `width` likeliest tokens, and theirs."""
    if not takes_cuda_path(logits.device):
        return cpu.logprobs_at(logits, rows, tokens, width)
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(width)
    return logprobs[rows, tokens], top.indices, top.values


def _finish_scores(started: Download, scores: list[Score]) -> None:
    for score, token, logprob, top_tokens, top_logprobs in zip(
        scores, *started.lists(), strict=True
    ):
        score.token, score.logprob = token, logprob
        score.top = list(zip(top_tokens, top_logprobs, strict=True))[: score.width]
