"""An encoder layer as seven kernel calls, on sequences that lie end to end."""

from dataclasses import dataclass

import torch
from torch import nn

from worker.model.cpu.kernels.encoder import attend, layer_norm
from worker.model.cpu.kernels.epilogue import ADD, GELU, STORE
from worker.model.cpu.kernels.simd import Array, aligned, as_array, as_tensor
from worker.model.cpu.weights import Packer
from worker.model.fusion import joined


@dataclass(frozen=True, kw_only=True)
class EncoderLayerParts:
    qkv: list[nn.Linear]
    heads: int
    scale: float
    output: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    mlp_norm: nn.LayerNorm


class CpuEncoderLayer:
    def __init__(self, parts: EncoderLayerParts, packer: Packer) -> None:
        self._operand, self._heads, self._scale = packer.operand, parts.heads, float(parts.scale)
        self._qkv = packer.pack(*joined(parts.qkv))
        self._output, self._up, self._down = (
            packer.pack(each.weight, each.bias) for each in (parts.output, parts.up, parts.down)
        )
        self._norms = [_as_arrays(norm) for norm in (parts.attention_norm, parts.mlp_norm)]
        self._inner_size = parts.up.out_features

    def as_operand(self, stream: Array) -> Array:
        """In the type in which it is multiplied. In float32 that is the stream itself."""
        return as_array(as_tensor(stream), self._operand)

    def run(
        self, stream: Array, operand: Array, starts: Array, first_only: bool
    ) -> tuple[Array, Array]:
        """Give the next `stream` [tokens, hidden] and its operand, overwriting the last ones.

        With `first_only` they have a row for each sequence's first token alone.
        """
        threads, (tokens, hidden) = torch.get_num_threads(), stream.shape
        qkv = aligned((tokens, 3 * hidden), torch.float32)
        self._qkv.into(qkv, operand, STORE, threads)
        if first_only:
            stream = stream[starts[:-1]]
            operand = self.as_operand(stream)
        attended = aligned(stream.shape, self._operand)
        by_head = qkv.reshape(tokens, 3, self._heads, -1)
        attend(attended, by_head, starts, self._scale, first_only, threads)
        self._output.into(stream, attended, ADD, threads)
        layer_norm(stream, operand, *self._norms[0])
        inner = aligned((len(stream), self._inner_size), self._operand)
        self._up.into(inner, operand, GELU, threads)
        self._down.into(stream, inner, ADD, threads)
        layer_norm(stream, operand, *self._norms[1])
        return stream, operand


def _as_arrays(norm: nn.LayerNorm) -> tuple[Array, float]:
    bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    return as_array(torch.stack([norm.weight, bias]), torch.float32), norm.eps
