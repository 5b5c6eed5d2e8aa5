"""Paged attention on the compiled CPU kernels, in float32 or bfloat16.

The pool's dtype need not be that of the queries, which the result takes.
"""

import math

import numpy as np
import torch
from torch import Tensor

from worker.model.attention.interface import LayerShape, PagedAttention, Scoring
from worker.model.cpu.kernels import attention as kernels
from worker.model.cpu.kernels import kv_pool
from worker.model.cpu.kernels.simd import Array, aligned, as_array, as_tensor, empty
from worker.model.cpu.kernels.tiles import MULTIPLIES_BFLOAT16
from worker.model.reach import Reach
from worker.model.step import BLOCK_SIZE, Step, order_by_prefix

assert BLOCK_SIZE == kv_pool.BLOCK_SIZE

_NO_SINKS = np.empty(0, np.float32)


class CpuAttention(PagedAttention):
    @staticmethod
    def block_sizes(shape: LayerShape) -> tuple[int, int]:
        key, value = kv_pool.head_blocks.py_func(shape.key_size, shape.value_size)
        return shape.kv_heads * key, shape.kv_heads * value

    @staticmethod
    def empty(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return as_tensor(aligned((rows, size), dtype))

    def _use_pools(
        self, shapes: list[LayerShape], keys: list[Tensor], values: list[Tensor]
    ) -> None:
        self._shapes = shapes
        self._keys = [as_array(pool, self._dtype) for pool in keys]
        self._values = [as_array(pool, self._dtype) for pool in values]
        self._scratches: dict[tuple[int, ...], tuple[Array, Array, int]] = {}

    def begin(self, step: Step) -> None:
        self._step, self._threads = step, torch.get_num_threads()
        self._order = order_by_prefix(step.block_tables)
        self._plans: dict[object, tuple[Array | int, ...]] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.store_arrays(layer, as_array(key, key.dtype), as_array(value, value.dtype))

    def read(self, layer: int, query: Tensor, scoring: Scoring) -> Tensor:
        out = empty((len(query), query.shape[1], self._shapes[layer].value_size), query.dtype)
        self.read_into(out, layer, as_array(query, query.dtype), scoring)
        return as_tensor(out)

    def store_arrays(self, layer: int, key: Array, value: Array) -> None:
        step, keys, values = self._step, self._keys[layer], self._values[layer]
        kv_pool.write_pool(keys, values, key, value, step.slots, step.copies, self._threads)

    def read_into(self, out: Array, layer: int, query: Array, scoring: Scoring) -> None:
        heads, shape = query.shape[1], self._shapes[layer]
        kind = heads, shape, scoring.window, scoring.chunk
        if (plan := self._plans.get(kind)) is None:
            plan = self._plans[kind] = self._plan(heads, shape, scoring.reach)
        kernels.attend(
            out,
            query,
            self._keys[layer],
            self._values[layer],
            shape.kv_heads,
            *plan,
            float(scoring.scale),
            float(scoring.softcap or 0),
            _NO_SINKS if scoring.sinks is None else as_array(scoring.sinks, torch.float32),
        )

    def _plan(self, heads: int, shape: LayerShape, reach: Reach) -> tuple[Array | int, ...]:
        step, threads, group = self._step, self._threads, heads // shape.kv_heads
        # The fewest parts of a head that can be dealt out evenly.
        parts = threads // math.gcd(threads, shape.kv_heads)
        layout = step.starts, reach.first_seen(step.positions), step.positions, step.block_tables
        rows, stride = kernels.scratch_shape(group, shape.key_size, shape.value_size)
        if (threads, rows, stride) not in self._scratches:
            spaces = aligned((threads, rows * stride), torch.float32)
            is_narrow = MULTIPLIES_BFLOAT16 and self._dtype is torch.bfloat16
            operands = spaces.view(np.uint16) if is_narrow else spaces
            self._scratches[threads, rows, stride] = spaces, operands, stride
        plan = kernels.plan_reads(self._order, *layout, group, parts)
        return *plan, *self._scratches[threads, rows, stride]
