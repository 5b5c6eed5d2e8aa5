"""Causal attention that reads the KV pool in place, for prefill and decode alike.

keys:   [blocks, kv_heads, key_size, BLOCK_SIZE], so that one panel scores a whole block
values: [blocks, kv_heads, BLOCK_SIZE, value_size rounded up to whole panels]
"""

import math

import numba
import numpy as np

from worker.kernels.simd import PANEL, TILE_ROWS, Array, exp, load, maximum, multiply_panel, store

BLOCK_SIZE = PANEL

_ROWS_A_TASK = 24
"""Query rows (tokens times the heads of a group) that go over the context together."""
_REORDER = {"reassoc", "contract", "nsz", "arcp"}


@numba.njit(cache=True, nogil=True)
def split_into_tasks(starts: Array, group: int) -> Array:
    """[tasks, 3] of (sequence, first token, end token)."""
    width = max(1, _ROWS_A_TASK // group)
    tasks = np.empty((starts[-1], 3), np.int64)
    count = 0
    for sequence in range(len(starts) - 1):
        for first in range(starts[sequence], starts[sequence + 1], width):
            tasks[count, 0] = sequence
            tasks[count, 1] = first
            tasks[count, 2] = min(first + width, starts[sequence + 1])
            count += 1
    return tasks[:count]


@numba.njit(cache=True, nogil=True)
def write_pool(
    keys: Array, values: Array, key: Array, value: Array, slots: Array, copies: Array
) -> None:
    """key, value: [tokens, kv_heads, size]"""
    heads, key_size, value_size = key.shape[1], key.shape[2], value.shape[2]
    for token in range(len(slots)):
        block, offset = divmod(slots[token], BLOCK_SIZE)
        for head in range(heads):
            for i in range(key_size):
                keys[block, head, i, offset] = key[token, head, i]
            for i in range(value_size):
                values[block, head, offset, i] = value[token, head, i]
    for copy in range(len(copies)):
        source, source_offset = divmod(copies[copy, 0], BLOCK_SIZE)
        block, offset = divmod(copies[copy, 1], BLOCK_SIZE)
        for head in range(heads):
            for i in range(key_size):
                keys[block, head, i, offset] = keys[source, head, i, source_offset]
            for i in range(value_size):
                values[block, head, offset, i] = values[source, head, source_offset, i]


@numba.njit(cache=True, nogil=True, fastmath=_REORDER, error_model="numpy")
def _exponentiate(scores: Array, row: int, first: int, end: int, softcap: float) -> float:
    """Turn `scores[row, first:end]` into softmax's numerators, and give their sum."""
    start = row * scores.shape[1]
    if softcap:
        for i in range(start + first, start + end):
            store(scores, i, softcap * math.tanh(load(scores, i) / softcap))
    top = np.float32(-3e38)
    for i in range(start + first, start + end):
        top = maximum(top, load(scores, i))
    total = np.float32(0)
    for i in range(start + first, start + end):
        weight = exp(load(scores, i) - top)
        store(scores, i, weight)
        total += weight
    return float(total)


@numba.njit(cache=True, nogil=True, fastmath=_REORDER, error_model="numpy")
def _attend_share(
    out: Array,
    query: Array,
    pool: tuple[Array, Array],
    layout: tuple[Array, Array, Array],
    options: tuple[float, int, float],
    thread: int,
    threads: int,
) -> None:
    keys, values = pool
    tasks, positions, block_tables = layout
    scale, window, softcap = options
    heads, key_size, value_size = query.shape[1], query.shape[2], out.shape[2]
    kv_heads, padded_size = keys.shape[1], values.shape[3]
    group = heads // kv_heads
    most_rows = max(_ROWS_A_TASK, group)
    # One panel more than the context: a stride that is a power of two would thrash the cache.
    stride = (block_tables.shape[1] | 1) * BLOCK_SIZE
    queries = np.empty((most_rows, key_size), np.float32)
    scores = np.empty((most_rows, stride), np.float32)
    mixed = np.empty((most_rows, padded_size), np.float32)
    totals = np.empty(most_rows, np.float32)

    # Neighbouring tasks cost about the same, so taking turns balances the threads.
    for turn in range(thread, len(tasks) * kv_heads, threads):
        task, kv_head = divmod(turn, kv_heads)
        sequence, first_token = tasks[task, 0], tasks[task, 1]
        rows = (tasks[task, 2] - first_token) * group
        first_position = positions[first_token]
        end = first_position + rows // group
        first_block = max(0, first_position + 1 - window) // BLOCK_SIZE
        end_block = (end + BLOCK_SIZE - 1) // BLOCK_SIZE

        for row in range(rows):
            at = ((first_token + row // group) * heads + kv_head * group + row % group) * key_size
            for i in range(key_size):
                store(queries, row * key_size + i, load(query, at + i) * np.float32(scale))

        for block in range(first_block, end_block):
            at = (block_tables[sequence, block] * kv_heads + kv_head) * key_size * BLOCK_SIZE
            for row in range(0, rows, TILE_ROWS):
                multiply_panel(
                    (scores, row * stride + block * BLOCK_SIZE, stride),
                    (queries, row * key_size, key_size),
                    (keys, at, np.int64(BLOCK_SIZE)),
                    (min(TILE_ROWS, rows - row), key_size),
                    False,
                )

        for row in range(rows):
            seen_end = first_position + row // group + 1
            seen_first = max(0, seen_end - window)
            for i in range(first_block * BLOCK_SIZE, seen_first):
                store(scores, row * stride + i, 0)
            for i in range(seen_end, end):
                store(scores, row * stride + i, 0)
            totals[row] = _exponentiate(scores, row, seen_first, seen_end, softcap)

        for block in range(first_block, end_block):
            at = (block_tables[sequence, block] * kv_heads + kv_head) * BLOCK_SIZE * padded_size
            # Slots past the end may hold anything, and zero times NaN is not zero.
            depth = min(BLOCK_SIZE, end - block * BLOCK_SIZE)
            for row in range(0, rows, TILE_ROWS):
                for column in range(0, padded_size, PANEL):
                    multiply_panel(
                        (mixed, row * padded_size + column, padded_size),
                        (scores, row * stride + block * BLOCK_SIZE, stride),
                        (values, at + column, padded_size),
                        (min(TILE_ROWS, rows - row), depth),
                        block > first_block,
                    )

        for row in range(rows):
            at = ((first_token + row // group) * heads + kv_head * group + row % group) * value_size
            share = np.float32(1) / totals[row]
            for i in range(value_size):
                store(out, at + i, load(mixed, row * padded_size + i) * share)


@numba.njit(cache=True, nogil=True, parallel=True)
def attend(
    out: Array,
    query: Array,
    keys: Array,
    values: Array,
    tasks: Array,
    positions: Array,
    block_tables: Array,
    scale: float,
    window: int,
    softcap: float,
    threads: int,
) -> None:
    """out, query: [tokens, heads, size], contiguous. A `softcap` of 0 is none."""
    for thread in numba.prange(threads):
        layout = (tasks, positions, block_tables)
        options = (scale, window, softcap)
        _attend_share(out, query, (keys, values), layout, options, np.int64(thread), threads)
