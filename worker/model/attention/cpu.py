"""Paged attention on the compiled CPU kernels, in float32 or bfloat16."""

import torch
from torch import Tensor

from worker.kernels.attention import attend, split_into_tasks, write_pool
from worker.kernels.simd import PANEL, Array, as_array
from worker.model.attention.interface import LayerShape, PagedAttention, Scoring
from worker.model.step import BLOCK_SIZE, Step

assert BLOCK_SIZE == PANEL, "the kernels score a block as one panel"

_NO_WINDOW = 2**40


class CpuAttention(PagedAttention):
    def __init__(
        self, shapes: list[LayerShape], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def pool(*shape: int) -> Array:
            # Left untouched, so that a block takes memory only once it is used.
            return as_array(torch.empty(blocks, *shape, dtype=dtype))

        self._dtype = dtype
        self._keys = [pool(shape.kv_heads, shape.key_size, BLOCK_SIZE) for shape in shapes]
        self._values = [
            pool(shape.kv_heads, BLOCK_SIZE, -(-shape.value_size // PANEL) * PANEL)
            for shape in shapes
        ]

    def begin(self, step: Step) -> None:
        self._step = step
        self._tasks_by_group: dict[int, Array] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        step, keys, values = self._step, self._keys[layer], self._values[layer]
        tokens, heads, _ = query.shape
        group = heads // key.shape[1]
        if group not in self._tasks_by_group:
            self._tasks_by_group[group] = split_into_tasks(step.starts, group)
        write_pool(keys, values, self._array(key), self._array(value), step.slots, step.copies)
        out = torch.empty(tokens, heads, value.shape[2], dtype=self._dtype)
        attend(
            as_array(out),
            self._array(query),
            keys,
            values,
            self._tasks_by_group[group],
            step.positions,
            step.block_tables,
            float(scoring.scale),
            scoring.window or _NO_WINDOW,
            float(scoring.softcap or 0),
            torch.get_num_threads(),
        )
        return out

    def _array(self, states: Tensor) -> Array:
        return as_array(states.to(self._dtype).contiguous())
