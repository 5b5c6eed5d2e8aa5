"""Rounds a linear layer's weights to 8 bits, with a scale for each output."""

import numpy as np
import torch
from torch import Tensor

from worker.model.cpu.kernels.integer_linear import round_rows
from worker.model.cpu.kernels.rounding import BLOCK
from worker.model.cpu.kernels.simd import Array, as_array
from worker.model.cpu.kernels.tiles import PANEL
from worker.model.cpu.smoothing import smoothing_factors

_OUTPUTS_AT_ONCE = 8 * PANEL
"""So few that their copies on the way stay in the cache."""


def input_factors(weights: Tensor, input_squares: Tensor | None) -> Array:
    """For weights [matrices, outputs, inputs], in whole blocks. With no measurement they are 1."""
    inputs = weights.shape[2]
    factors = torch.ones(inputs + -inputs % BLOCK)
    if input_squares is not None and len(input_squares) == inputs:
        parts = (part for matrix in weights for part in matrix.split(_OUTPUTS_AT_ONCE))
        factors[:inputs] = smoothing_factors(parts, input_squares)
    return factors.numpy()


def round_weights(panels: Array, weight: Tensor, factors: Array) -> Tensor:
    """Fill `panels` from weight [outputs in whole panels, inputs], and give the outputs' scales."""
    depth, scales = len(factors), []
    inverse = 1 / (factors * BLOCK)  # States and weights are each multiplied by a Hadamard matrix.
    # A word holds four terms of an output's sum.
    targets = torch.from_numpy(panels.view(np.int32)).split(_OUTPUTS_AT_ONCE // PANEL)
    for part, target in zip(weight.split(_OUTPUTS_AT_ONCE), targets, strict=True):
        rounded = np.empty((len(part), depth + BLOCK), np.uint8)
        round_rows(rounded, in_blocks(as_array(part, torch.float32)), inverse, (0, len(part)), True)
        scales.append(rounded.view(np.float32)[:, depth // 4].copy())
        signed = (rounded[:, :depth] ^ 128).view(np.int8)
        words = np.hstack([-128 * signed.sum(1, np.int32, keepdims=True), signed.view(np.int32)])
        target.copy_(torch.from_numpy(words).view(len(target), PANEL, -1).mT)
    return torch.from_numpy(np.concatenate(scales))


def in_blocks(rows: Array) -> Array:
    """Padded with zeros, which few models need."""
    spare = -rows.shape[1] % BLOCK
    return np.pad(rows, ((0, 0), (0, spare))) if spare else rows
