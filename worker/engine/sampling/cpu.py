"""Sampling and scoring on a CPU, where a kernel reads each row and torch would write it often."""

from functools import cache
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Settings = tuple[float, int, float, float]
"""A row's temperature, top_k, top_p and min_p."""


@cache
def _kernels() -> ModuleType:
    from worker.model.cpu.kernels import sampling, simd  # A GPU machine need not have numba.

    simd.share_torch_threads()
    return sampling


def sample(logits: Tensor, settings: list[Settings], keys: Tensor) -> Tensor:
    """One token a row. logits: [rows, vocabulary] in float32; keys: [rows, 2]"""
    tokens, table = np.empty(len(logits), np.int64), np.array(settings, np.float32)
    _kernels().sample_tokens(tokens, logits.contiguous().numpy(), table, keys.contiguous().numpy())
    return torch.from_numpy(tokens)


def logprobs_at(
    logits: Tensor, rows: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the `tokens` in `rows`, each row's `width` likeliest tokens, and theirs."""
    values = logits.contiguous().numpy()
    offsets, top = np.empty((len(values), 2), np.float32), np.empty((len(values), width), np.int64)
    _kernels().score_rows(offsets, top, values)

    @np.errstate(invalid="ignore")  # Logits that have overflowed give NaN, as they do in torch.
    def at(rows: NDArray[np.int64], tokens: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(values[rows, tokens] - offsets[rows, 0] - offsets[rows, 1])

    every_row = np.arange(len(values))[:, None]
    top = top[every_row, np.lexsort((top, -values[every_row, top]))]
    return at(rows.numpy(), tokens.numpy()), torch.from_numpy(top), at(every_row, top)


def ban(logits: Tensor, banned: NDArray[np.bool_]) -> None:
    """logits: [vocabulary] in float32, changed in place."""
    _kernels().ban(logits.numpy(), banned)
