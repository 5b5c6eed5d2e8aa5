"""A linear layer's weights, in the layout and the narrowest type that the kernels can read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from worker.model.cpu.int8 import in_blocks, input_factors, round_weights
from worker.model.cpu.kernels import epilogue, integer_linear, linear
from worker.model.cpu.kernels.simd import Array, as_array, empty
from worker.model.cpu.kernels.tiles import MULTIPLIES_BFLOAT16, PANEL
from worker.model.cpu.smoothing import InputSquares
from worker.model.forms import Activation
from worker.model.load.devices import release_freed_ram

GATES: dict[Activation, int] = {
    "silu": epilogue.GATE,
    "gelu": epilogue.GELU_GATE,
    "gelu_tanh": epilogue.TANH_GELU_GATE,
}
"""The epilogue for weights that were packed as `gated`."""
_CHUNK_BYTES = 2**26
_LINE_BYTES = 64


@dataclass(frozen=True)
class PackedWeights:
    panels: Array
    columns: Array
    factors: Array | None
    """Only for weights in 8 bits, which are multiplied by states in 8 bits."""
    outputs: int
    threads: int = field(default_factory=lambda: torch.get_num_threads())

    def times(self, states: Array) -> Array:
        """[rows, inputs] to [rows, outputs], in float32."""
        out = empty((len(states), self.outputs), torch.float32)
        self.into(out, states, epilogue.STORE)
        return out

    def into(self, out: Array, states: Array, mode: int, threads: int | None = None) -> None:
        if not len(states):
            return
        own, threads = (self.panels, self.columns), threads or self.threads
        if self.factors is None:
            linear.multiply(out, states, *own, mode, threads)
        else:
            integer_linear.multiply(out, in_blocks(states), *own, self.factors, mode, threads)


@dataclass(frozen=True)
class PackedExperts:
    stack: PackedWeights
    """Its panels and columns have a first dimension more, for the experts."""

    def times(
        self, states: Array, starts: Array, mode: int, dtype: torch.dtype = torch.float32
    ) -> Array:
        """[rows, inputs] to [rows, outputs]. Expert e has the rows from `starts[e]` on."""
        stack = self.stack
        out = empty((len(states), stack.outputs), dtype)
        own, rest = (stack.panels, stack.columns), (mode, starts, stack.threads)
        if stack.factors is None:
            linear.multiply_groups(out, states, *own, *rest)
        else:
            integer_linear.multiply_groups(out, in_blocks(states), *own, stack.factors, *rest)
        return out


class Packer:
    """Lays one model's weights end to end, so that small matrices lie on huge pages too."""

    def __init__(self, dtype: torch.dtype, int8: bool, inputs: InputSquares | None = None) -> None:
        self.dtype = dtype
        self._int8, self._inputs = int8, inputs or {}
        self.operand = dtype if MULTIPLIES_BFLOAT16 and not int8 else torch.float32
        """The type in which the kernels take states. Results are always summed in 32 bits."""
        self._free: Array = np.empty(0, np.uint8)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        layer: nn.Module | None = None,
    ) -> PackedWeights:
        """weight: [outputs, inputs], with an even number of inputs

        If `gated`, the first half of the outputs gates the second. `layer` is a stock one that was
        given the same inputs.
        """
        biases = None if bias is None else bias[None]
        stack = self.pack_experts(weight[None], biases, gated, layer).stack
        return PackedWeights(stack.panels[0], stack.columns[0], stack.factors, stack.outputs)

    def pack_experts(
        self,
        weights: Tensor,
        biases: Tensor | None,
        gated: bool = False,
        layer: nn.Module | None = None,
    ) -> PackedExperts:
        """`pack` for a stack of weights [experts, outputs, inputs].

        It takes one matrix at a time, so that no more than one is ever copied on the way.
        """
        count, outputs, _ = weights.shape
        columns = torch.zeros(count, 2, -(-outputs // PANEL) * PANEL)
        columns[:, 0] = 1
        for index, bias in enumerate(() if biases is None else biases):
            columns[index, 1] = _in_panels(bias[:, None], gated)[:, 0]
        matrices = (_in_panels(matrix, gated) for matrix in weights)
        if self._int8:
            release_freed_ram()  # There may be room for little more than the rounded weights.
            factors = input_factors(weights, None if layer is None else self._inputs.get(layer))
            shape = (count, columns.shape[2] // PANEL, 1 + len(factors) // 4, 4 * PANEL)
            panels = self._allocate(shape, torch.int8).numpy()
            for index, matrix in enumerate(matrices):
                columns[index, 0] = round_weights(panels[index], matrix, factors)
        else:
            factors, panels = None, self._lay_out(matrices, weights)
        width = outputs // (1 + gated)
        return PackedExperts(PackedWeights(panels, columns.numpy(), factors, width))

    def _lay_out(self, matrices: Iterator[Tensor], weights: Tensor) -> Array:
        count, outputs, inputs = weights.shape
        # Most checkpoints are bfloat16, which gives float32's results from half the bytes.
        fits = weights.dtype is torch.bfloat16 or all(map(_fits_bfloat16, weights))
        panels, dtype = -(-outputs // PANEL), torch.bfloat16 if fits else weights.dtype
        packed = self._allocate((count, panels, inputs // 2, 2 * PANEL), dtype)
        for matrix, target in zip(matrices, packed, strict=True):
            # A word is a pair of terms in bfloat16, and one term in float32.
            words = torch.from_numpy(as_array(matrix.detach(), dtype).view(np.int32))
            target.view(torch.int32).view(panels, -1, PANEL).copy_(words.view(panels, PANEL, -1).mT)
        return as_array(packed, dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if len(self._free) < size + _LINE_BYTES:
            self._free = np.empty(max(size + _LINE_BYTES, _CHUNK_BYTES), np.uint8)
        start = -self._free.ctypes.data % _LINE_BYTES
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(taken).view(dtype).view(shape)


def _fits_bfloat16(matrix: Tensor) -> bool:
    """Whether the low half of every float32 is zero."""
    bits = matrix.detach().float().numpy().view(np.uint32)
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


def _in_panels(weight: Tensor, gated: bool) -> Tensor:
    """Its rows, padded to whole panels. Each half panel of gates is followed by what it gates."""
    parts = torch.unflatten(weight, 0, (1 + gated, -1))
    width = PANEL // len(parts)
    if spare := -parts.shape[1] % width:
        parts = pad(parts, (0, 0, 0, spare))
    return torch.unflatten(parts, 1, (-1, width)).transpose(0, 1).flatten(0, 2)
