"""Layers with state on the compiled CPU kernels."""

import numpy as np
import torch
from torch import Tensor

from worker.model.cpu.kernels import state as kernels
from worker.model.cpu.kernels.simd import aligned, as_array, as_tensor, empty
from worker.model.cpu.kernels.tiles import PANEL
from worker.model.state.interface import Gates, PagedState, StateShape
from worker.model.step import Step


class CpuState(PagedState):
    def __init__(self, shapes: list[StateShape], slots: int, device: torch.device) -> None:
        self._slots = slots
        self._pools = [aligned((slots, *_layout(shape)), torch.float32) for shape in shapes]

    @classmethod
    def slot_bytes(cls, shapes: list[StateShape]) -> int:
        return super().slot_bytes([_layout(shape) for shape in shapes])

    def begin(self, step: Step) -> None:
        # The kernels check no bounds.
        assert len(step.states) == len(step.starts) - 1
        assert step.states[:, 1].min() >= 0 and step.states.max() < self._slots
        self._layers = iter(self._pools)
        self._runs = step.starts, step.states

    def convolve(self, rows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        out = empty(rows.shape, torch.float32)
        bias = torch.zeros(rows.shape[1]) if bias is None else bias
        taps = (as_array(each, torch.float32) for each in (weight, bias))
        kernels.convolve(out, *_strided(rows), *taps, silu, next(self._layers), *self._runs)
        return as_tensor(out)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, gates: Gates) -> Tensor:
        out = empty(value.shape, torch.float32)
        inputs, strides = zip(*map(_strided, (query, key, value)), strict=True)
        erase = [] if gates.erase is None else [gates.erase]
        stacked = as_array(
            torch.stack([gates.log_decay, gates.write, gates.read, *erase]), torch.float32
        )
        group, pool = value.shape[1] // key.shape[1], next(self._layers)
        kernels.recur(out, *inputs, np.array(strides), stacked, group, pool, *self._runs)
        return as_tensor(out)


def _layout(shape: StateShape) -> StateShape:
    """A recurrence's state is cut into panels of columns, each of which is contiguous."""
    if len(shape) == 2:
        return shape
    heads, key_size, value_size = shape
    return heads, -(-value_size // PANEL), key_size, PANEL


def _strided(rows: Tensor) -> kernels.Rows:
    """With no copy for some columns of a wider matrix, which is what the layers hand over."""
    rows = rows.float()
    if not rows[0].is_contiguous():
        rows = rows.contiguous()
    extent = (len(rows) - 1) * rows.stride(0) + rows[0].numel()
    return rows.as_strided((extent,), (1,)).numpy(), rows.stride(0)
