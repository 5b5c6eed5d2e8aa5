"""Draws tokens by Gumbel-max, from noise that depends only on (seed, choice, position, token).

So a draw is the same whatever shares its step, on whichever worker and device. With a cumulative
sum, rounding that depends on the batch's shape would change the token far more often.
"""

import hashlib
import struct

import torch
from torch import Tensor

from worker.engine.sequence import Sequence

_WORD = 0xFFFFFFFF


def noise_key(sequence: Sequence) -> tuple[int, int]:
    """Two 32-bit words that stand for the sequence's next draw."""
    draw = struct.pack("<qqq", sequence.sampling.seed, sequence.choice, sequence.generated)
    return struct.unpack("<II", hashlib.blake2b(draw, digest_size=8).digest())


def draw(logits: Tensor, keys: Tensor) -> Tensor:
    """One token a row from softmax(logits). logits: [rows, vocabulary]; keys: [rows, 2]"""
    if not logits.is_cpu:
        return draw_with_torch(logits, keys)
    from worker.kernels import drawing  # A GPU machine need not have numba.

    tokens = torch.empty(len(logits), dtype=torch.int64)
    drawing.draw(tokens.numpy(), logits.contiguous().numpy(), keys.contiguous().numpy())
    return tokens


def draw_with_torch(logits: Tensor, keys: Tensor) -> Tensor:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    bits = _mix((_mix(tokens ^ keys[:, :1]) + keys[:, 1:]) & _WORD)
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return (logits - torch.log(-torch.log1p(-uniform))).argmax(-1)


def draw_from_nucleus(logits: Tensor, probabilities: Tensor, keys: Tensor, top_p: Tensor) -> Tensor:
    """Draw among the likeliest tokens that make up `top_p` [rows], with no sort.

    A winner outside the nucleus rules out itself and everything less likely. The same noise then
    picks again, which halves what is left on average and ends at the nucleus's own winner.
    """
    tokens = draw(logits, keys)
    rows = torch.arange(len(logits), device=logits.device)
    while True:
        likelier = logits > logits.gather(1, tokens[rows, None])
        mass = (probabilities * likelier).sum(-1)
        outside = (mass >= top_p[rows]) & (mass > 0) & (top_p[rows] < 1)
        if not outside.any():
            return tokens
        rows, probabilities = rows[outside], probabilities[outside]
        logits = logits[outside].masked_fill_(~likelier[outside], -torch.inf)
        tokens[rows] = draw(logits, keys[rows])


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words held in int64."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _WORD
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _WORD
    return bits ^ (bits >> 16)
