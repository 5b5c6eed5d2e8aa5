"""A linear layer in 8-bit integers: it rounds its float32 states, and multiplies them exactly.

weights: [panels, 1 + depth / 4, 4 * PANEL], with a depth that is a multiple of BLOCK
factors: [depth], by which the states are multiplied before they are rounded
rounded states: [rows, depth + BLOCK]. The last cache line of a row has its scale, and keeps rows
from lying a power of two apart, where they would evict each other.
"""

import numba
import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.epilogue import GATE, finish_panel
from worker.model.cpu.kernels.integer_tiles import PANELS, ROWS, multiply_bytes
from worker.model.cpu.kernels.linear import even_span, expert_shares, thread_share
from worker.model.cpu.kernels.rounding import BLOCK, round_row
from worker.model.cpu.kernels.simd import TOKENS_WORTH_THREADS, Array
from worker.model.cpu.kernels.tiles import PANEL, STREAM_AHEAD, STREAMS, prefetch_panel

_BLOCK_BYTES = 2**18
"""Rows of the input go over all the weights in blocks that stay in the second-level cache."""
_FEWEST_ROWS = 144
"""But with fewer rows to a block, reading the weights again would cost more than it saves."""
_LINE_BYTES = 64


@kernel()
def _aligned(size: int) -> Array:
    """Bytes from the start of a cache line."""
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    start = -np.int64(memory.ctypes.data) & _LINE_BYTES - 1
    return memory[start : start + size]


@kernel()
def round_rows(
    out: Array, states: Array, factors: Array, rows: tuple[int, int], pairs: bool
) -> None:
    """rows: (first, end). With `pairs` they are rounded as weights must be."""
    depth, block, zero = len(factors), np.int64(BLOCK), np.int64(0)
    scratch = (_aligned(4 * depth).view(np.float32), zero, block)
    for row in range(rows[0], rows[1]):
        source, target = (states, row * depth, block), (out, row * out.shape[1], block)
        round_row(target, source, (factors, zero, block), scratch, depth // BLOCK, pairs)


@kernel(parallel=True)
def _rounded(states: Array, factors: Array, threads: int) -> Array:
    (rows, depth), pairs = states.shape, np.bool_(False)
    out: Array = _aligned(rows * (depth + BLOCK)).reshape(rows, depth + BLOCK)
    if rows < TOKENS_WORTH_THREADS:
        round_rows(out, states, factors, (np.int64(0), rows), pairs)
    else:
        for thread in numba.prange(threads):
            index = np.int64(thread)
            own = (rows * index // threads, rows * (index + 1) // threads)
            round_rows(out, states, factors, own, pairs)
    return out


@kernel(error_model="numpy")
def _multiply_panels(
    out: Array, rounded: Array, weights: Array, columns: Array, mode: int, panels: tuple[int, int]
) -> None:
    rows, stride = rounded.shape
    depth, panel_size = stride - BLOCK, weights.shape[1] * weights.shape[2]
    tile = _aligned(4 * ROWS * PANELS * PANEL).view(np.float32)
    all_tiles, blocks = -(-rows // ROWS), max(1, rows // max(_FEWEST_ROWS, _BLOCK_BYTES // stride))
    most = max(PANELS, min(STREAMS, ROWS * PANELS // max(rows, 1)))
    for block in range(blocks if rows else 0):
        block_start = all_tiles * block // blocks * ROWS
        block_rows = min(rows, all_tiles * (block + 1) // blocks * ROWS) - block_start
        tiles, panel = -(-block_rows // ROWS), panels[0]
        # Each tile prefetches a part of the next panels. One that is alone reads on in its own.
        pace = -(-4 * PANEL // tiles)
        while panel < panels[1]:
            span = even_span(panels[1] - panel, most)
            sums, right = (
                (tile, np.int64(0), span * PANEL),
                (weights, panel * panel_size, panel_size),
            )
            for number in range(tiles):
                first_row = block_start + number * ROWS
                count = min(ROWS, block_start + block_rows - first_row)
                ahead = (
                    span * panel_size + number * pace * depth // 4 if tiles > 1 else STREAM_AHEAD
                )
                if mode < GATE and tiles > 1:  # So many rows of `out` may not be in the cache.
                    for row in range(first_row, first_row + count):
                        for part in range(panel, panel + span):
                            prefetch_panel(out, row * out.shape[1] + part * PANEL)
                left = (rounded, first_row * stride, stride)
                multiply_bytes(sums, left, right, (count, span, depth), (ahead, pace))
                for part in range(span):
                    place = (panel + part, part * PANEL, span * PANEL)
                    finish_panel(out, tile, columns, mode, (first_row, count), place)
            panel += span


@kernel(parallel=True)
def multiply(
    out: Array,
    states: Array,
    weights: Array,
    columns: Array,
    factors: Array,
    mode: int,
    threads: int,
) -> None:
    """out: [rows, outputs]; states: [rows, depth]; both contiguous, in float32"""
    rounded, panels = _rounded(states, factors, threads), len(weights)
    for thread in numba.prange(threads):
        rows, own = thread_share(
            len(out), panels, np.int64(_FEWEST_ROWS), np.int64(thread), threads
        )
        _multiply_panels(out[rows], rounded[rows], weights, columns, mode, own)


@kernel(parallel=True)
def multiply_groups(
    out: Array,
    states: Array,
    weights: Array,
    columns: Array,
    factors: Array,
    mode: int,
    starts: Array,
    threads: int,
) -> None:
    """`multiply` for rows that are sorted by expert. Expert e has those from `starts[e]` on.

    `weights` and `columns` have a first dimension more, for the experts.
    """
    rounded = _rounded(states, factors, threads)
    for thread in numba.prange(threads):
        shares = expert_shares(starts, weights.shape[1], np.int64(thread), threads)
        for expert in range(len(weights)):
            rows, (first, end) = slice(starts[expert], starts[expert + 1]), shares[expert]
            if first < end:
                matrix, scales = weights[expert], columns[expert]
                _multiply_panels(out[rows], rounded[rows], matrix, scales, mode, (first, end))
