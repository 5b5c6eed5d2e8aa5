"""A gated decoder layer as a handful of kernel calls, in place of some sixty tensor operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worker.model.attention.interface import Attend
from worker.model.cpu.kernels.epilogue import ADD
from worker.model.cpu.kernels.rows import add_normalised, normalise, split_and_rotate
from worker.model.cpu.kernels.simd import Array, as_array, as_tensor, empty
from worker.model.cpu.parts import PackedMlp
from worker.model.cpu.weights import PackedWeights, Packer
from worker.model.forms import GatedMlp, Norm
from worker.model.fusion import LayerParts, joined, update_of
from worker.model.step import Indices


class CpuFusedLayer(nn.Module):
    def __init__(self, parts: LayerParts, packer: Packer) -> None:
        super().__init__()
        self._dtype, self._operand = packer.dtype, packer.operand
        self._heads, self._kv_heads, self._size = parts.heads, parts.kv_heads, parts.head_size
        self._scoring, self._scale = parts.scoring, parts.scale
        self._norms = [_as_arrays(norm) for norm in (parts.attention_norm, parts.mlp_norm)]
        self._update_norms = [_as_arrays(norm) for norm in parts.update_norms]
        head_norms = [_as_arrays(norm) for norm in parts.head_norms] or [(np.empty(0), 0.0)] * 2
        self._head_norms = np.array([weight for weight, _ in head_norms], np.float32)
        self._head_epsilon = head_norms[0][1]
        self._qkv = packer.pack(*joined(parts.qkv), layer=parts.qkv[0])
        self._output = packer.pack(parts.output.weight, parts.output.bias, layer=parts.output)
        self.mlp = PackedMlp(parts.mlp, packer) if isinstance(parts.mlp, GatedMlp) else parts.mlp
        # An MLP of another form is given all the tokens, as it would be by the stock layer.
        self._drops_rows = parts.is_last and isinstance(self.mlp, PackedMlp)
        self._owns_input = self._passes_residual = False

    def pass_residual_to(self, following: "CpuFusedLayer") -> None:
        """Let the next layer take over the float32 residual stream, with no rounding or copy."""
        self._passes_residual = following._owns_input = True

    def forward(
        self,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *_: Any,
        position_embeddings: tuple[Tensor, Tensor],
        paged_attend: Attend,
        logit_rows: Indices | None = None,
        **__: Any,
    ) -> Tensor:
        stream = as_array(hidden_states, torch.float32)[0]
        stream = stream if self._owns_input else stream.copy()
        attended = self._attend(stream, position_embeddings, paged_attend)
        if self._drops_rows and logit_rows is not None and len(logit_rows) < len(stream):
            # The other tokens have left their keys and values, and nothing more reads them.
            stream[logit_rows] = self._finish(stream[logit_rows], attended[logit_rows])
        else:
            self._finish(stream, attended)
        out = as_tensor(stream[None])
        return out if self._passes_residual else out.to(self._dtype)

    def _attend(self, stream: Array, rotary: tuple[Tensor, Tensor], attend: Attend) -> Array:
        tokens = len(stream)
        counts = (self._heads, self._kv_heads, self._kv_heads)
        query, key, value = (empty((tokens, heads, self._size), self._dtype) for heads in counts)
        cos, sin = (as_array(each, self._dtype) for each in rotary)
        projected = self._qkv.times(_normalised(stream, *self._norms[0], self._operand))
        split_and_rotate(
            query, key, value, projected, cos, sin, self._head_norms, self._head_epsilon
        )
        attended = attend(as_tensor(query), as_tensor(key), as_tensor(value), self._scoring)
        return as_array(attended, self._operand).reshape(tokens, -1)

    def _finish(self, stream: Array, attended: Array) -> Array:
        """Add both of the layer's updates to the residual stream."""
        self._add_product(stream, self._output, attended, 0)
        if isinstance(self.mlp, PackedMlp):
            inner = self.mlp.gated(_normalised(stream, *self._norms[1], self._operand))
            self._add_product(stream, self.mlp.down, inner, 1)
        else:
            states = as_tensor(_normalised(stream, *self._norms[1], self._dtype)[None])
            update = as_array(update_of(self.mlp(states)), torch.float32).reshape(stream.shape)
            if self._update_norms:
                add_normalised(stream, update, *self._update_norms[1])
            else:
                stream += update
        if self._scale != 1:
            stream *= self._scale
        return stream

    def _add_product(self, stream: Array, weights: PackedWeights, states: Array, half: int) -> None:
        if self._update_norms:
            add_normalised(stream, weights.times(states), *self._update_norms[half])
        else:
            weights.into(stream, states, ADD)


def _normalised(stream: Array, weight: Array, epsilon: float, dtype: torch.dtype) -> Array:
    out = empty(stream.shape, dtype)
    normalise(out, stream, weight, epsilon)
    return out


def _as_arrays(norm: Norm) -> tuple[Array, float]:
    return as_array(norm.weight, torch.float32), norm.epsilon
