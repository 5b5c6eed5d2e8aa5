"""Causal attention that reads the KV pool in place, for prefill and decode alike.

A step's tokens come in an order in which those with a common prefix are neighbours. A task is a
run of them. Those among them that attend to the same block, be they of one prompt or of several
sequences, are multiplied together in one read of that block.

The softmax is online, over segments of the context that begin at fixed positions. So the scores
stay in the cache at any length, and a token's result does not depend on the others in its task.
"""

import math

import numba
import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.kv_pool import BLOCK_SIZE, head_blocks
from worker.model.cpu.kernels.simd import Array, is_float32, store
from worker.model.cpu.kernels.tiles import PANEL, TILE_ROWS, multiply_pairs
from worker.model.cpu.kernels.vectors import (
    exp2,
    filled,
    larger,
    largest_of,
    load_vector,
    store_vector,
    sum_of,
)

_ROWS_A_TASK = 96
"""The most query rows (tokens times the heads of a group) that go over the context together."""
_ROWS_PER_READ = 24
"""Fetching a block from memory takes about as long as multiplying this many rows by it."""
_TURNS_AHEAD = 2
"""How many products ahead of its own a block is prefetched."""
_SEGMENT = 16 * BLOCK_SIZE
_LOG2_E = 1.4426950408889634

_Scratch = tuple[Array, Array, int]
"""A thread's space in float32, the same memory in the operands' dtype, and its rows' stride."""
_TOP, _TOTALS, _WEIGHTED = (_SEGMENT + vectors * PANEL for vectors in (1, 2, 3))
"""A row begins with its scores, which become weights in place, and a vector's room to spare.

Then come its top score so far, a vector of its weights' sums, its weighted values and its query.
"""
_ROW, _SEQUENCE, _FIRST, _END, _SHARED, _COST = range(6)
"""Of a token: where it is in the step, and the positions that it sees. Then, for planning, how many
blocks it shares with the token before it, and the cost of all those before it.
"""
_BLOCK, _POSITION, _FROM, _TO, _SLOTS = range(5)
"""Of a read: the block, its first position, the task's tokens that see it, and how much of it."""


def scratch_shape(group: int, key_size: int, value_size: int) -> tuple[int, int]:
    """Of one thread's scratch space."""
    size = _WEIGHTED + sum(-(-each // PANEL) * PANEL for each in (key_size, value_size))
    # An odd number of cache lines: a stride that is a power of two would thrash the cache.
    return max(_ROWS_A_TASK, group), size | 16


@kernel(error_model="numpy")
def plan_reads(
    order: Array,
    starts: Array,
    firsts: Array,
    positions: Array,
    block_tables: Array,
    group: int,
    parts: int,
) -> tuple[Array, Array, Array, Array]:
    """Cut a step into tasks, and those into `parts` of equal cost. `order` is of its sequences.

    A token sees the positions from its entry in `firsts` to its own. This gives
    tokens: [tokens, 6], in that order
    reads: [reads, 5], task by task, and in each by position
    tasks: [tasks + 1, 2], each one's first token and first read
    bounds: [parts + 1], each one's first task
    """
    tokens = np.empty((len(positions), 6), np.int64)
    token = cost = most_reads = previous = previous_end = 0
    for sequence in order:
        for row in range(starts[sequence], starts[sequence + 1]):
            first, end, shared = firsts[row] // BLOCK_SIZE, positions[row] // BLOCK_SIZE + 1, 0
            for place in range(first, min(end, previous_end)):
                shared += block_tables[sequence, place] == block_tables[previous, place]
            tokens[token, _ROW], tokens[token, _FIRST] = row, firsts[row]
            tokens[token, _END], tokens[token, _COST] = positions[row] + 1, cost
            tokens[token, _SEQUENCE], tokens[token, _SHARED] = sequence, shared
            cost += (end - first) * group + (end - first - shared) * _ROWS_PER_READ
            most_reads += end - first
            token, previous, previous_end = token + 1, sequence, end

    reads, tasks = np.empty((most_reads, 5), np.int64), np.empty((len(tokens) + 1, 2), np.int64)
    bounds = np.empty(parts + 1, np.int64)
    first = task = count = part = 0
    while first < len(tokens):
        while tokens[first, _COST] * parts >= cost * part:
            bounds[part], part = task, part + 1
        end, earliest, furthest = first + 1, tokens[first, _FIRST], tokens[first, _END]
        while end < min(len(tokens), first + _ROWS_A_TASK // group):
            if not tokens[end, _SHARED] or tokens[end, _COST] * parts >= cost * part:
                break
            earliest = min(earliest, tokens[end, _FIRST])
            end, furthest = end + 1, max(furthest, tokens[end, _END])
        tasks[task, 0], tasks[task, 1] = first, count
        for position in range(earliest // BLOCK_SIZE * BLOCK_SIZE, furthest, BLOCK_SIZE):
            previous = -1
            for token in range(first, end):
                slots = min(tokens[token, _END] - position, BLOCK_SIZE)
                if slots <= 0 or tokens[token, _FIRST] >= position + BLOCK_SIZE:
                    previous = -1
                    continue
                block = block_tables[tokens[token, _SEQUENCE], position // BLOCK_SIZE]
                if block != previous:
                    reads[count, _BLOCK], reads[count, _POSITION] = block, position
                    reads[count, _FROM], reads[count, _SLOTS] = token - first, 0
                    count, previous = count + 1, block
                reads[count - 1, _TO] = token - first + 1
                reads[count - 1, _SLOTS] = max(reads[count - 1, _SLOTS], slots)
        first, task = end, task + 1
    tasks[task, 0], tasks[task, 1] = first, count
    for rest in range(part, parts + 1):
        bounds[rest] = task
    return tokens, reads[:count], tasks[: task + 1], bounds


@numba.njit(forceinline=True)
def _per_float(operands: Array) -> int:
    """How many of them lie in the place of one float32."""
    return 1 if is_float32(operands) else 2


@kernel(error_model="numpy", _nrt=False)
def _exponentiate(
    scratch: _Scratch,
    tokens: Array,
    start: int,
    shape: tuple[int, int],
    scaling: tuple[float, float],
) -> None:
    """Turn the scores of the segment at `start` into weights, zero where a row sees nothing.

    shape: (rows a token, padded value size); scaling: (scale, soft cap)
    """
    (space, operands, stride), (group, value_size), (scale, softcap) = scratch, shape, scaling
    factor = np.float32((softcap or scale) * _LOG2_E)
    for token in range(len(tokens)):
        first, end = tokens[token, _FIRST] - start, min(tokens[token, _END] - start, _SEGMENT)
        if end <= 0 or first >= _SEGMENT:
            continue
        low, high = max(first, 0) // BLOCK_SIZE * BLOCK_SIZE, -(-end // BLOCK_SIZE) * BLOCK_SIZE
        for at in range(token * group * stride, (token + 1) * group * stride, stride):
            for i in range(at + low, at + end if softcap else 0, PANEL):
                # tanh(x) is the difference of the two terms in the softmax of 2x and 0.
                twos = load_vector(space, i, PANEL) * (2 * _LOG2_E * scale / softcap)
                largest = larger(0.0, twos)
                own, other = exp2(twos - largest), exp2(0.0 - largest)
                store_vector(space, i, PANEL, (own - other) / (own + other))
            for i in range(low, first):
                store(space, at + i, -np.inf)
            store_vector(space, at + end, PANEL, filled(-np.inf))

            old = space[at + _TOP]
            tops = filled(old)
            for i in range(low, end, PANEL):
                tops = larger(tops, load_vector(space, at + i, PANEL))
            top = space[at + _TOP] = largest_of(tops)
            if first < 0 and top > old:  # Earlier segments were weighted against a lower top.
                shrink = exp2(filled((old - top) * factor))
                for i in range(at + _TOTALS, at + _WEIGHTED + value_size, PANEL):
                    store_vector(space, i, PANEL, load_vector(space, i, PANEL) * shrink)

            totals, target = load_vector(space, at + _TOTALS, PANEL), at * _per_float(operands)
            for i in range(low, end, PANEL):
                weights = exp2((load_vector(space, at + i, PANEL) - top) * factor)
                store_vector(operands, target + i, PANEL, weights)
                totals = totals + weights
            store_vector(space, at + _TOTALS, PANEL, totals)
            for i in range(low, first):
                store(operands, target + i, 0)
            for i in range(end, high, PANEL):
                store_vector(operands, target + i, PANEL, filled(0.0))


@kernel(_nrt=False)
def _start_rows(
    scratch: _Scratch, query: Array, tokens: Array, heads: tuple[int, int], value_size: int
) -> None:
    """Give each row its query and no sums. heads: (the first, how many)"""
    (space, operands, stride), size, at = scratch, query.shape[2], 0
    for token in range(len(tokens)):
        for head in range(heads[0], heads[0] + heads[1]):
            source = (tokens[token, _ROW] * query.shape[1] + head) * size
            target = (at + _WEIGHTED + value_size) * _per_float(operands)
            for i in range(0, size, PANEL):
                store_vector(operands, target + i, PANEL, load_vector(query, source + i, size - i))
            space[at + _TOP] = -np.inf
            for i in range(at + _TOTALS, at + _WEIGHTED + value_size, PANEL):
                store_vector(space, i, PANEL, filled(0.0))
            at += stride


@kernel(error_model="numpy", _nrt=False)
def _finish_rows(
    scratch: _Scratch, out: Array, tokens: Array, heads: tuple[int, int], sinks: Array, scale: float
) -> None:
    """Divide each row's weighted values by its total. `scale` is that of its top score."""
    (space, _, stride), size, at = scratch, out.shape[2], 0
    for token in range(len(tokens)):
        for head in range(heads[0], heads[0] + heads[1]):
            total = sum_of(load_vector(space, at + _TOTALS, PANEL))
            if len(sinks):  # If its term overflows, the row's output is zero, as it should be.
                total += np.float32(math.exp(sinks[head] - space[at + _TOP] * scale))
            target = (tokens[token, _ROW] * out.shape[1] + head) * size
            for i in range(0, size, PANEL):
                result = load_vector(space, at + _WEIGHTED + i, PANEL) * (np.float32(1) / total)
                store_vector(out, target + i, size - i, result)
            at += stride


@kernel(error_model="numpy", _nrt=False)
def _attend_share(
    out: Array,
    query: Array,
    pool: tuple[Array, Array, int],
    plan: tuple[Array, Array, Array, Array],
    options: tuple[float, float, Array],
    scratch: _Scratch,
    share: tuple[int, int],
) -> None:
    """share: (this thread, threads). They divide all the heads' parts, end to end."""
    (keys, values, kv_heads), (all_tokens, reads, tasks, bounds) = pool, plan
    (scale, softcap, sinks), (space, operands, stride) = options, scratch
    key_block, value_block = head_blocks(query.shape[2], out.shape[2])
    depth, value_size = key_block // BLOCK_SIZE, value_block // BLOCK_SIZE
    group, parts, pair_size = query.shape[1] // kv_heads, len(bounds) - 1, np.int64(2 * PANEL)
    units, left_stride = kv_heads * parts // share[1], stride * _per_float(operands)

    for unit in range(share[0] * units, (share[0] + 1) * units):
        head, part = unit // parts, unit % parts
        for task in range(bounds[part], bounds[part + 1]):
            tokens, end = all_tokens[tasks[task, 0] : tasks[task + 1, 0]], tasks[task, 1]
            _start_rows(scratch, query, tokens, (head * group, group), value_size)
            while end < tasks[task + 1, 1]:
                first, start = end, reads[end, _POSITION] // _SEGMENT * _SEGMENT
                while end < tasks[task + 1, 1] and reads[end, _POSITION] < start + _SEGMENT:
                    end += 1
                # A turn for each read's keys, and then one for each read's values. They go
                # through one call of the tile, which takes long to compile.
                count = end - first
                for turn in range(2 * count):
                    if turn == count:
                        _exponentiate(scratch, tokens, start, (group, value_size), (scale, softcap))
                    read = first + turn - count * (turn >= count)
                    scores, slots = reads[read, _POSITION] - start, reads[read, _SLOTS]
                    if turn < count:  # scores = queries @ keys
                        target, left = scores, (_WEIGHTED + value_size) * _per_float(operands)
                        right, at, terms = keys, head * key_block, depth
                        columns, pairs = slots, depth // 2
                    else:  # weighted values += weights @ values
                        target, left = _WEIGHTED, scores
                        right, at, terms = values, head * value_block, BLOCK_SIZE
                        columns, pairs = value_size, (slots + 1) // 2
                    at += reads[read, _BLOCK] * right.shape[1]

                    # After the last turn come the next reads' keys, and then the next head's.
                    later = turn + _TURNS_AHEAD
                    is_value = count <= later < 2 * count
                    later += first - count * (later >= count)
                    ahead, size = (values, value_block) if is_value else (keys, key_block)
                    ahead_at = reads[later % len(reads), _BLOCK] * ahead.shape[1]
                    ahead_at += (head + later // len(reads)) * size

                    row, end_row = reads[read, _FROM] * group, reads[read, _TO] * group
                    tiles = -(-(end_row - row) // TILE_ROWS)
                    step = -(-PANEL // tiles)  # Each tile prefetches a part of that block.
                    for tile in range(tiles):
                        rows = (end_row - row) // (tiles - tile)
                        for column in range(0, columns, PANEL):
                            multiply_pairs(
                                (space, row * stride + target + column, stride),
                                (operands, row * left_stride + left, left_stride),
                                (right, at + column * terms, pair_size),
                                (rows, pairs),
                                (ahead, ahead_at, step),
                                turn >= count,
                            )
                            ahead_at += 2 * pairs * step
                        row += rows
            _finish_rows(scratch, out, tokens, (head * group, group), sinks, softcap or scale)


@kernel(parallel=True)
def attend(
    out: Array,
    query: Array,
    keys: Array,
    values: Array,
    kv_heads: int,
    tokens: Array,
    reads: Array,
    tasks: Array,
    bounds: Array,
    spaces: Array,
    operands: Array,
    stride: int,
    scale: float,
    softcap: float,
    sinks: Array,
) -> None:
    """out, query: [tokens, heads, size], contiguous; sinks: [heads], or empty

    spaces: [threads, rows * stride] of scratch space. `operands` is the same memory, in the dtype
    that queries and weights are multiplied in. A `softcap` of 0 is none.
    """
    for thread in numba.prange(len(spaces)):
        pool, plan = (keys, values, kv_heads), (tokens, reads, tasks, bounds)
        scratch, share = (spaces[thread], operands[thread], stride), (np.int64(thread), len(spaces))
        _attend_share(out, query, pool, plan, (scale, softcap, sinks), scratch, share)
