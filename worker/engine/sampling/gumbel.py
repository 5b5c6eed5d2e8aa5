"""Gumbel-max sampling, with noise that depends only on (seed, choice, position, token).

So a sample is the same whatever else is in its step, on any worker and device. With a cumulative
sum, rounding that depends on the batch's shape would change the token far more often.
"""

import hashlib
import struct
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from worker.engine.sampling import cpu
from worker.engine.sequence import Sequence
from worker.model.cuda.runner import works
from worker.model.load.devices import takes_cuda_path

_WORD = 0xFFFFFFFF


def noise_key(sequence: Sequence) -> tuple[int, int]:
    """Two 32-bit words that seed the noise for the sequence's next token."""
    packed = struct.pack("<qqq", sequence.sampling.seed, sequence.choice, sequence.generated)
    return struct.unpack("<II", hashlib.blake2b(packed, digest_size=8).digest())


def sample_tokens(logits: Tensor, keys: Tensor) -> Tensor:
    """One token a row from softmax(logits). logits: [rows, vocabulary]; keys: [rows, 2]"""
    if takes_cuda_path(logits.device):
        return (device_kernel(logits.device) or sample_with_torch)(logits, keys)
    return cpu.sample(logits, [(1, 0, 1, 0)] * len(logits), keys)


def sample_with_torch(logits: Tensor, keys: Tensor) -> Tensor:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    bits = _mix((_mix(tokens ^ keys[:, :1]) + keys[:, 1:]) & _WORD)
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return (logits - torch.log(-torch.log1p(-uniform))).argmax(-1)


def sample_nucleus(logits: Tensor, probabilities: Tensor, keys: Tensor, top_p: Tensor) -> Tensor:
    """Sample among the likeliest tokens that make up `top_p` [rows], with no sort.

    A winner outside the nucleus rules out itself and everything less likely. The same noise then
    picks again, which halves what is left on average and ends at the nucleus's own winner.
    """
    if kernel := device_kernel(logits.device):
        return kernel(logits, keys, probabilities, top_p)
    return _narrow_to_nucleus(logits, probabilities, keys, top_p)


@cache
def device_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """The Triton kernel, if on this device it samples the tokens that torch samples."""
    if not works(partial(_check_kernel, device), "Tokens are drawn in plain torch"):
        return None
    from worker.model.cuda.gumbel import sample_tokens as kernel

    return kernel


def _check_kernel(device: torch.device) -> None:
    from worker.model.cuda.gumbel import sample_tokens as kernel  # Not every torch has Triton.

    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 5000, generator=generator).to(device)
    keys = torch.randint(2**32, (4, 2), generator=generator).to(device)
    probabilities, top_p = logits.softmax(-1), torch.tensor([0.05, 0.3, 0.9, 1], device=device)
    got = [kernel(logits, keys), kernel(logits, keys, probabilities, top_p)]
    narrowed = _narrow_to_nucleus(logits, probabilities, keys, top_p)
    if not all(map(torch.equal, got, [sample_with_torch(logits, keys), narrowed])):
        raise ArithmeticError("the kernel samples other tokens")


def _narrow_to_nucleus(
    logits: Tensor, probabilities: Tensor, keys: Tensor, top_p: Tensor
) -> Tensor:
    tokens = sample_with_torch(logits, keys)
    rows = torch.arange(len(logits), device=logits.device)
    while True:
        likelier = logits > logits.gather(1, tokens[rows, None])
        mass = (probabilities * likelier).sum(-1)
        outside = (mass >= top_p[rows]) & (mass > 0) & (top_p[rows] < 1)
        if not outside.any():
            return tokens
        rows, probabilities = rows[outside], probabilities[outside]
        logits = logits[outside].masked_fill_(~likelier[outside], -torch.inf)
        tokens[rows] = sample_with_torch(logits, keys[rows])


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words held in int64."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _WORD
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _WORD
    return bits ^ (bits >> 16)
