"""Changes to a sequence's logits that come before temperature: penalties, bias and bans."""

from collections import Counter

import torch
from torch import Tensor

from worker.engine.sampling import cpu
from worker.engine.sequence import ConstraintError, Sequence
from worker.model.load.devices import takes_cuda_path
from worker.model.transfer import to_device

_LARGEST = 1e30
"""An extreme penalty leaves logits finite, so that only a ban is ever minus infinity."""


def needs_adjusting(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    return bool(
        sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.logit_bias
        or sequence.generated < sampling.min_tokens
        or sequence.constraint
    )


def adjust(logits: Tensor, sequence: Sequence) -> None:
    """logits: [vocabulary], changed in place."""
    sampling, device = sequence.sampling, logits.device
    if sampling.repetition_penalty != 1:
        # As in transformers, it covers the prompt too.
        seen = to_device(list(set(sequence.tokens)), device)
        penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
        old = logits[seen]
        logits[seen] = torch.where(old < 0, old * penalty, old / penalty).clamp(-_LARGEST, _LARGEST)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = Counter(sequence.tokens[sequence.prompt_length :])
        seen = to_device(list(counts), device, torch.int64)
        times = to_device(list(counts.values()), device, logits.dtype)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * times
    if sampling.logit_bias:
        biases = to_device(list(sampling.logit_bias.values()), device, logits.dtype)
        logits[to_device(list(sampling.logit_bias), device)] += biases
    too_early = list(sampling.stop_tokens) if sequence.generated < sampling.min_tokens else []
    if sequence.constraint:
        _constrain(logits, sequence, too_early)
    elif too_early:
        logits.index_fill_(0, to_device(too_early, device), -torch.inf)


def _constrain(logits: Tensor, sequence: Sequence, too_early: list[int]) -> None:
    assert sequence.constraint
    try:
        allowed = sequence.constraint.allowed()
    except ConstraintError as error:
        sequence.fail(str(error))
        return
    banned = ~allowed
    banned[too_early] = True
    # Where only a stop token may follow, the constraint outranks `min_tokens`.
    banned = ~allowed if banned.all() else banned
    if not banned.any():  # A thought with a budget has a constraint that mostly bans nothing.
        return
    if takes_cuda_path(logits.device):
        logits.masked_fill_(to_device(banned, logits.device), -torch.inf)
    else:
        cpu.ban(logits, banned)
