"""A gated decoder layer as a handful of kernel calls, in place of some sixty tensor operations."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from worker.model.attention.interface import Attend
from worker.model.attention.pool import PoolPass
from worker.model.cpu.attention import CpuAttention
from worker.model.cpu.kernels.epilogue import ADD, STORE
from worker.model.cpu.kernels.rows import add_normalised, normalise, split_and_rotate
from worker.model.cpu.kernels.simd import Array, aligned, as_array, as_tensor, empty
from worker.model.cpu.parts import PackedMlp
from worker.model.cpu.weights import PackedWeights, Packer
from worker.model.forms import GatedMlp, Norm
from worker.model.fusion import LayerParts, joined, update_of
from worker.model.step import Indices


class _Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head: int
    inner: int


class _Buffers:
    """What a layer computes on the way, for so many tokens."""

    def __init__(
        self, shape: tuple[int, ...], sizes: _Sizes, dtypes: tuple[torch.dtype, torch.dtype]
    ) -> None:
        (tokens, hidden), (heads, kv_heads, size, inner), (dtype, operand) = shape, sizes, dtypes
        self.normalised = aligned((tokens, hidden), operand)
        self.projected = aligned((tokens, (heads + 2 * kv_heads) * size), torch.float32)
        self.query, self.key, self.value, self.by_head = (
            aligned((tokens, count, size), dtype) for count in (heads, kv_heads, kv_heads, heads)
        )
        self.attended = self.by_head.reshape(tokens, heads * size)
        self.inner = aligned((tokens, inner), operand)


class _Workspace:
    """The float32 residual stream of one pass, and the arrays that its fused layers all use.

    Each product pushes the interpreter out of the caches. Making or converting an array then takes
    so long that, for one token, it would cost as much as the products themselves.
    """

    def __init__(self, states: Array) -> None:
        self.stream = aligned(states.shape, torch.float32)
        self.stream[:] = states
        self.buffers: dict[_Sizes, _Buffers] = {}
        self.rotary: tuple[object, list[Array]] = (None, [])
        """The last layer's cosines and sines, as they were given and as arrays."""


class CpuFusedLayer(nn.Module):
    def __init__(self, parts: LayerParts, packer: Packer) -> None:
        super().__init__()
        self._dtype, self._operand = packer.dtype, packer.operand
        self._scoring, self._scale = parts.scoring, parts.scale
        self._norms = [_as_arrays(norm) for norm in (parts.attention_norm, parts.mlp_norm)]
        self._update_norms = [_as_arrays(norm) for norm in parts.update_norms]
        head_norms = [_as_arrays(norm) for norm in parts.head_norms] or [(np.empty(0), 0.0)] * 2
        self._head_norms = np.array([weight for weight, _ in head_norms], np.float32)
        self._head_epsilon = head_norms[0][1]
        self._qkv = packer.pack(*joined(parts.qkv), layer=parts.qkv[0])
        self._output = packer.pack(parts.output.weight, parts.output.bias, layer=parts.output)
        self.mlp = PackedMlp(parts.mlp, packer) if isinstance(parts.mlp, GatedMlp) else parts.mlp
        inner = self.mlp.gate_up.outputs if isinstance(self.mlp, PackedMlp) else 0
        self._sizes = _Sizes(parts.heads, parts.kv_heads, parts.head_size, inner)
        # An MLP of another form is given all the tokens, as it would be by the stock layer.
        self._drops_rows = parts.is_last and isinstance(self.mlp, PackedMlp)
        self.passes_workspace = False
        """Whether the next layer is fused too, and takes over the stream as it is."""

    def forward(
        self,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *_: Any,
        position_embeddings: tuple[Tensor, Tensor],
        paged_attend: Attend,
        logit_rows: Indices | None = None,
        **__: Any,
    ) -> Tensor:
        # It goes with the tensor, so that it is left behind if the model makes another of that.
        work = getattr(hidden_states, "workspace", None)
        if work is None:
            work = _Workspace(as_array(hidden_states, torch.float32)[0])
            hidden_states = as_tensor(work.stream[None])
            vars(hidden_states)["workspace"] = work
        stream, buffers = work.stream, work.buffers.get(self._sizes)
        if buffers is None:
            buffers = work.buffers[self._sizes] = self._buffers_for(stream)
        if work.rotary[0] is not position_embeddings:
            arrays = [as_array(each, self._dtype) for each in position_embeddings]
            work.rotary = position_embeddings, arrays
        attended = self._attend(stream, buffers, work.rotary[1], paged_attend)
        if self._drops_rows and logit_rows is not None and len(logit_rows) < len(stream):
            # The other tokens have left their keys and values, and nothing more reads them.
            kept = stream[logit_rows]
            self._finish(kept, self._buffers_for(kept), attended[logit_rows])
            stream[logit_rows] = kept
        else:
            self._finish(stream, buffers, attended)
        return hidden_states if self.passes_workspace else as_tensor(stream[None]).to(self._dtype)

    def _buffers_for(self, stream: Array) -> _Buffers:
        return _Buffers(stream.shape, self._sizes, (self._dtype, self._operand))

    def _attend(
        self, stream: Array, buffers: _Buffers, rotary: list[Array], attend: Attend
    ) -> Array:
        heads = query, key, value = buffers.query, buffers.key, buffers.value
        normalise(buffers.normalised, stream, *self._norms[0])
        self._qkv.into(buffers.projected, buffers.normalised, STORE)
        split_and_rotate(*heads, buffers.projected, *rotary, self._head_norms, self._head_epsilon)
        if not isinstance(attend, PoolPass):  # Another may keep what it is given.
            copies = [as_tensor(each.copy()) for each in heads]
            attended = attend(copies[0], copies[1], copies[2], self._scoring)
            return as_array(attended, self._operand).reshape(len(stream), -1)
        backend, layer, _ = next(attend.calls)
        assert type(backend) is CpuAttention
        backend.store_arrays(layer, key, value)
        backend.read_into(buffers.by_head, layer, query, self._scoring)
        if self._operand is self._dtype:
            return buffers.attended
        return as_array(as_tensor(buffers.attended), self._operand)

    def _finish(self, stream: Array, buffers: _Buffers, attended: Array) -> None:
        """Add both of the layer's updates to the residual stream."""
        self._add_product(stream, self._output, attended, 0)
        if isinstance(mlp := self.mlp, PackedMlp):
            normalise(buffers.normalised, stream, *self._norms[1])
            mlp.gate_up.into(buffers.inner, buffers.normalised, mlp.mode)
            self._add_product(stream, mlp.down, buffers.inner, 1)
        else:
            states = empty(stream.shape, self._dtype)
            normalise(states, stream, *self._norms[1])
            update = update_of(mlp(as_tensor(states[None])))
            rows = as_array(update, torch.float32).reshape(stream.shape)
            if self._update_norms:
                add_normalised(stream, rows, *self._update_norms[1])
            else:
                stream += rows
        if self._scale != 1:
            stream *= self._scale

    def _add_product(self, stream: Array, weights: PackedWeights, states: Array, half: int) -> None:
        if self._update_norms:
            add_normalised(stream, weights.times(states), *self._update_norms[half])
        else:
            weights.into(stream, states, ADD)


def _as_arrays(norm: Norm) -> tuple[Array, float]:
    return as_array(norm.weight, torch.float32), norm.epsilon
