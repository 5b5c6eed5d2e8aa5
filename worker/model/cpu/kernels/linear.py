"""A linear layer over packed weights, for any number of rows, with what follows it fused in.

weights: [panels, inputs / 2, 2 * PANEL]: PANEL outputs a panel, and two inputs a row
columns: [2, panels * PANEL] in float32, each output's scale and then its bias
"""

import numba
import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.epilogue import GATE, finish_panel
from worker.model.cpu.kernels.simd import Array, is_float32
from worker.model.cpu.kernels.tiles import (
    HAS_WIDE_TILES,
    PANEL,
    STREAMS,
    TILE_ROWS,
    multiply_pairs,
    multiply_streams,
    multiply_wide,
    prefetch_panel,
    widen_pairs,
)

_BLOCK_BYTES = 2**18
"""Rows of the input go over all the weights in blocks that stay in the second-level cache."""
_FEWEST_ROWS = 72
"""But with fewer rows to a block, reading the weights again would cost more than it saves."""
_TILES_WORTH_WIDENING = 11 if HAS_WIDE_TILES else 3
"""From this many tiles on, a panel of narrow weights is copied as float32 before it is used."""
_ROWS_PER_READ = 6
"""Reading an expert's weights from memory takes about as long as multiplying this many rows."""
_TILE_SIZE = TILE_ROWS * PANEL


@numba.njit(forceinline=True, error_model="numpy")
def even_span(panels: int, most: int) -> int:
    """How many of so many panels to take next, so that no turn has far fewer than another."""
    return -(-panels // -(-panels // most))


@kernel(fastmath={"contract"}, error_model="numpy", _nrt=False)
def _multiply_panels(
    out: Array,
    states: Array,
    weights: Array,
    columns: Array,
    mode: int,
    scratch: Array,
    panels: tuple[int, int],
) -> None:
    rows, depth = states.shape
    pairs, pair_size = weights.shape[1], np.int64(2 * PANEL)
    panel_size = pairs * pair_size
    all_tiles = -(-rows // TILE_ROWS)
    widens = is_float32(states) and not is_float32(weights) and all_tiles >= _TILES_WORTH_WIDENING
    is_wide = HAS_WIDE_TILES and is_float32(states) and rows > TILE_ROWS
    # From the start of a cache line, the scratch space has a tile of sums and then widened panels.
    tile = -np.int64(scratch.ctypes.data) % 64 // 4
    widened = (scratch, tile + _TILE_SIZE, pair_size)
    blocks = max(1, rows // max(_FEWEST_ROWS, _BLOCK_BYTES // (depth * states.itemsize)))

    (first, end), zero = panels, np.int64(0)
    while 0 < rows <= TILE_ROWS // 2 and end - first > 1:
        span = even_span(end - first, min(STREAMS, TILE_ROWS // rows))
        sums, packed = (scratch, tile, span * PANEL), (weights, first * panel_size, pair_size)
        multiply_streams(sums, (states, zero, depth), packed, (rows, span, pairs))
        for part in range(span):
            place = (first + part, tile + part * PANEL, span * PANEL)
            finish_panel(out, scratch, columns, mode, (zero, rows), place)
        first += span

    for block in range(blocks):
        block_start = all_tiles * block // blocks * TILE_ROWS
        block_rows = min(rows, all_tiles * (block + 1) // blocks * TILE_ROWS) - block_start
        for panel in range(first, end, 1 + is_wide):
            span = min(1 + is_wide, end - panel)
            tiles = -(-block_rows * span // TILE_ROWS)
            packed, sums = (weights, panel * panel_size, pair_size), (scratch, tile, span * PANEL)
            # The tiles of these panels each prefetch a part of the next ones.
            stride = -(-span * PANEL // tiles)
            if widens and span == 1 + HAS_WIDE_TILES:
                widen_pairs(widened, packed, span * pairs)
            for number in range(tiles):
                # Equal tiles: one of a row or two has too few sums to hide the FMA's latency.
                first_row = block_start + block_rows * number // tiles
                count = block_start + block_rows * (number + 1) // tiles - first_row
                prefetch = (weights, (panel + span) * panel_size + number * stride * depth, stride)
                left, shape = (states, first_row * depth, depth), (count, pairs)
                if span == 2 and mode < GATE:  # So many rows of `out` may not be in the cache.
                    for row in range(first_row, first_row + count):
                        prefetch_panel(out, row * out.shape[1] + panel * PANEL)
                        prefetch_panel(out, row * out.shape[1] + (panel + 1) * PANEL)
                if is_wide and span == 2 and widens:
                    multiply_wide(sums, left, widened, shape, prefetch)
                elif is_wide and span == 2:
                    multiply_wide(sums, left, packed, shape, prefetch)
                elif widens and not HAS_WIDE_TILES:
                    multiply_pairs(sums, left, widened, shape, prefetch, False)
                else:
                    multiply_pairs(sums, left, packed, shape, prefetch, False)
                for part in range(span):
                    place = (panel + part, tile + part * PANEL, span * PANEL)
                    finish_panel(out, scratch, columns, mode, (first_row, count), place)


@numba.njit(inline="always")
def _scratch(depth: int) -> Array:
    return np.empty(_TILE_SIZE + (2 * depth + 1) * PANEL, np.float32)


@kernel(error_model="numpy", _nrt=False)
def thread_share(
    rows: int, panels: int, fewest_rows: int, thread: int, threads: int
) -> tuple[slice, tuple[int, int]]:
    """Its rows, and the first and the end of its panels.

    Threads that divide the rows each read all the weights, but keep their tokens in their own
    caches from one kernel to the next.
    """
    if rows >= threads * fewest_rows:
        return slice(rows * thread // threads, rows * (thread + 1) // threads), (0, panels)
    return slice(0, rows), (panels * thread // threads, panels * (thread + 1) // threads)


@kernel(parallel=True)
def multiply(
    out: Array, states: Array, weights: Array, columns: Array, mode: int, threads: int
) -> None:
    """out: [rows, outputs]; states: [rows, inputs]; both contiguous.

    With one thread it leaves numba's threads alone, so that several callers may run it at once.
    """
    depth, panels = states.shape[1], len(weights)
    if threads == 1:
        whole = (np.int64(0), panels)
        _multiply_panels(out, states, weights, columns, mode, _scratch(depth), whole)
        return
    for thread in numba.prange(threads):
        rows, own = thread_share(
            len(out), panels, np.int64(_FEWEST_ROWS), np.int64(thread), threads
        )
        _multiply_panels(out[rows], states[rows], weights, columns, mode, _scratch(depth), own)


@kernel()
def expert_shares(starts: Array, panels: int, thread: int, threads: int) -> Array:
    """[experts, 2]: the first and the end of each expert's panels that this thread multiplies.

    The threads divide all the experts' panels, end to end, by cost.
    """
    shares, total = np.zeros((len(starts) - 1, 2), np.int64), starts[-1]
    for expert in range(len(shares)):
        total += _ROWS_PER_READ * (starts[expert + 1] > starts[expert])
    # In panels times rows, from the start of the expert at hand.
    low, high = total * panels * thread // threads, total * panels * (thread + 1) // threads
    for expert in range(len(shares)):
        if starts[expert + 1] > starts[expert]:
            cost = starts[expert + 1] - starts[expert] + _ROWS_PER_READ
            shares[expert, 0], shares[expert, 1] = max(0, low // cost), min(panels, high // cost)
            low, high = low - cost * panels, high - cost * panels
    return shares


@kernel(parallel=True)
def multiply_groups(
    out: Array,
    states: Array,
    weights: Array,
    columns: Array,
    mode: int,
    starts: Array,
    threads: int,
) -> None:
    """`multiply` for rows that are sorted by expert. Expert e has those from `starts[e]` on.

    `weights` and `columns` have a first dimension more, for the experts.
    """
    for thread in numba.prange(threads):
        shares = expert_shares(starts, weights.shape[1], np.int64(thread), threads)
        scratch = _scratch(states.shape[1])
        for expert in range(len(weights)):
            rows, (first, end) = slice(starts[expert], starts[expert + 1]), shares[expert]
            if first < end:
                matrix, scales, own = weights[expert], columns[expert], (first, end)
                _multiply_panels(out[rows], states[rows], matrix, scales, mode, scratch, own)
