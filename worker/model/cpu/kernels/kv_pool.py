"""How keys and values lie in the KV pool, and writing them there.

A layer's keys have a row for each block, which begins with [kv_heads, key_size * BLOCK_SIZE], with
key_size rounded up to even. A row of its values begins with [kv_heads, BLOCK_SIZE * value_size],
with value_size rounded up to whole panels. The rest of a row may belong to other layers.

In a block, each head's keys [key_size, BLOCK_SIZE] and values [BLOCK_SIZE, value_size] are stored
packed, in panels of PANEL columns and pairs of rows, so that a product reads them with no copy.
"""

import numba
import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.simd import TOKENS_WORTH_THREADS, Array, is_float32, load, store
from worker.model.cpu.kernels.tiles import PANEL, packed_index

BLOCK_SIZE = 32  # Not imported: the kernels' cache would miss a change outside this package.


@numba.njit(forceinline=True)
def head_blocks(key_size: int, value_size: int) -> tuple[int, int]:
    """How many numbers one head's keys take in a block, and how many its values."""
    return (key_size + key_size % 2) * BLOCK_SIZE, -(-value_size // PANEL) * PANEL * BLOCK_SIZE


@kernel(error_model="numpy", _nrt=False)
def _write_share(
    pool: tuple[Array, Array],
    new: tuple[Array, Array],
    slots: Array,
    copies: Array,
    share: tuple[int, int],
) -> None:
    """share: (this thread, threads). They divide each head's size, so none waits for another."""
    (keys, values), (key, value) = pool, new
    heads, key_size, value_size = key.shape[1], key.shape[2], value.shape[2]
    key_block, value_block = head_blocks(key_size, value_size)
    panels = -(-max(key_size, value_size) // PANEL)
    units = heads * panels
    # As `packed_index` has them: from a pair's first term to its second, and to the next column.
    second, apart = (PANEL, 1) if is_float32(keys) else (1, 2)
    for unit in range(units * share[0] // share[1], units * (share[0] + 1) // share[1]):
        head, first = unit // panels, unit % panels * PANEL
        terms, columns = min(PANEL, key_size - first), min(PANEL, value_size - first)
        key_start = head * key_block + first * PANEL
        value_start = head * value_block + first * BLOCK_SIZE
        for token in range(len(slots)):
            key_at, value_at = _places(pool, key_block, slots[token])
            key_at, value_at = key_at + key_start, value_at + value_start
            source = (token * heads + head) * key_size + first
            for i in range(0, terms, 2):
                store(keys, key_at + i * PANEL, load(key, source + i))
                odd = load(key, source + i + 1) if i + 1 < terms else np.float32(0)
                store(keys, key_at + i * PANEL + second, odd)
            source = (token * heads + head) * value_size + first
            if slots[token] % 2 == 0:
                # Slots are read in pairs, and the next may hold NaN, which no weight would hide.
                for i in range(columns):
                    store(values, value_at + i * apart + second, 0)
            for i in range(columns):
                store(values, value_at + i * apart, load(value, source + i))
        for copy in range(len(copies)):
            old_key, old_value = _places(pool, key_block, copies[copy, 0])
            new_key, new_value = _places(pool, key_block, copies[copy, 1])
            for i in range(key_start, key_start + terms * PANEL, 2 * PANEL):
                store(keys, new_key + i, load(keys, old_key + i))
                store(keys, new_key + i + second, load(keys, old_key + i + second))
            for i in range(value_start, value_start + columns * apart, apart):
                store(values, new_value + i, load(values, old_value + i))


@numba.njit(forceinline=True)
def _places(pool: tuple[Array, Array], key_block: int, slot: int) -> tuple[int, int]:
    """Where the first numbers of a slot's key and value lie."""
    (keys, values), block, offset = pool, slot // BLOCK_SIZE, slot % BLOCK_SIZE
    return (
        block * keys.shape[1] + packed_index(keys, key_block // BLOCK_SIZE, 0, offset),
        block * values.shape[1] + packed_index(values, BLOCK_SIZE, offset, 0),
    )


@kernel(parallel=True)
def write_pool(
    keys: Array, values: Array, key: Array, value: Array, slots: Array, copies: Array, threads: int
) -> None:
    """key, value: [tokens, kv_heads, size]; slots: [tokens]; copies: [copies, 2] of slots"""
    if len(slots) + len(copies) < TOKENS_WORTH_THREADS:
        _write_share((keys, values), (key, value), slots, copies, (np.int64(0), np.int64(1)))
        return
    for thread in numba.prange(threads):
        _write_share((keys, values), (key, value), slots, copies, (np.int64(thread), threads))
