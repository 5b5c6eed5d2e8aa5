"""Attention over the pool, in place. A pool is [blocks, BLOCK_SIZE, kv_heads, size].

Other layers may lie between its blocks, which therefore have a stride of their own.

The unit of work is a tile: consecutive tokens of one sequence, with all the query heads that share
one KV head, so that their keys and values are read once. A tile is four integers: its first row in
the step, its number of rows, where its block table starts, and its last position plus one.

Tiles of one token that have a prefix in common may form a team. One launch then attends to each
team's prefix, with all its tokens in one product, and another to the rest of each tile's context.
"""

import triton
import triton.language as tl

from worker.model.cuda.cascade import MOST_MEMBERS
from worker.model.step import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_MEMBERS = tl.constexpr(MOST_MEMBERS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def store_rows(
    keys: tl.tensor,
    values: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    new_keys: tl.tensor,  # [rows, KEY_WIDTH], where a width is kv_heads * size
    new_values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    sources: tl.tensor,
    slots: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Row i, or else the pool's slot `sources[i]`, goes to `slots[i]`, unless that is negative."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    if sources is not None:
        source = tl.load(sources + row)
        key_row = keys + source // _BLOCK * key_block_stride + source % _BLOCK * KEY_WIDTH
        value_row = values + source // _BLOCK * value_block_stride + source % _BLOCK * VALUE_WIDTH
    else:
        key_row, value_row = new_keys + row * key_stride, new_values + row * value_stride
    at = tl.arange(0, PADDED)
    in_key, in_value = at < KEY_WIDTH, at < VALUE_WIDTH
    key, value = tl.load(key_row + at, mask=in_key), tl.load(value_row + at, mask=in_value)
    block, offset = slot // _BLOCK, slot % _BLOCK
    tl.store(keys + block * key_block_stride + offset * KEY_WIDTH + at, key, mask=in_key)
    tl.store(values + block * value_block_stride + offset * VALUE_WIDTH + at, value, mask=in_value)


@triton.jit(do_not_specialize=["splits"])
def attend_tiles(
    out: tl.tensor,  # [tokens, heads, size], or with `log_sums` [tiles, heads, splits, size]
    log_sums: tl.tensor,  # None, or [tiles, heads, splits] for tiles of one token
    splits: tl.tensor,
    query: tl.tensor,  # [tokens, heads, size], with `query_stride` between tokens
    query_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    tiles: tl.tensor,  # [tiles, 4]
    tables: tl.tensor,  # the sequences' block tables, end to end
    lengths: tl.tensor,  # None, or [tiles]: of the prefix that each one's team attends to
    teams: tl.tensor,  # None, or [teams, _MEMBERS] of tiles, padded with -1
    scale: tl.tensor,
    sinks: tl.tensor,  # None, or [heads]
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is (tiles, KV heads, splits). Each split takes an equal part of the context.

    With `teams` it is over those, each in as many pieces as its lanes need, and its splits are the
    last of `splits`. With `lengths` there is no window and no chunk.
    """
    kv_head, split, lanes = tl.program_id(1), tl.program_id(2), tl.arange(0, LANES)
    if teams is None:
        tile, place_of_split = tl.program_id(0), split
        count = tl.load(tiles + 4 * tile + 1).to(tl.int32)
        table = tables + tl.load(tiles + 4 * tile + 2)
        end = tl.load(tiles + 4 * tile + 3).to(tl.int32)
        token = lanes // GROUP
        row, live, position = tl.load(tiles + 4 * tile) + token, token < count, end - count + token
    else:
        pieces = (_MEMBERS * GROUP + LANES - 1) // LANES
        team = teams + tl.program_id(0) // pieces * _MEMBERS
        lanes += tl.program_id(0) % pieces * LANES
        tile = tl.load(team + lanes // GROUP, mask=lanes < _MEMBERS * GROUP, other=-1)
        live, place_of_split = tile >= 0, splits - tl.num_programs(2) + split
        # A piece with no member, such as a graph's padding, attends to nothing.
        leader = tl.max(tile, 0)
        table = tables + tl.load(tiles + 4 * leader + 2, mask=leader >= 0, other=0)
        end = tl.load(lengths + leader, mask=leader >= 0, other=0).to(tl.int32)
        row = tl.load(tiles + 4 * tile, mask=live, other=0)
        position = tl.zeros([LANES], tl.int32) + end - 1

    head = kv_head * GROUP + lanes % GROUP
    key_at, value_at = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    query_at = (row * query_stride + head * KEY_SIZE)[:, None] + key_at
    queries = tl.load(query + query_at, mask=live[:, None] & (key_at < KEY_SIZE), other=0.0)

    earliest = 0  # That any of the tile's tokens sees. A graph's padding is at position -1.
    if WINDOW > 0:
        earliest = tl.maximum(end - count + 1 - WINDOW, 0)
    if CHUNK > 0:
        earliest = tl.maximum(end - count, 0) // CHUNK * CHUNK
    if lengths is not None and teams is None:
        earliest = tl.load(lengths + tile).to(tl.int32)
    start = earliest // KEYS * KEYS
    per_split = tl.cdiv(tl.cdiv(end - start, KEYS), tl.num_programs(2)) * KEYS
    start += split * per_split
    stop = tl.minimum(start + per_split, end)

    # Online softmax. The maximum starts finite, or a lane with no key yet would get inf - inf.
    row_max = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    if sinks is not None:  # A first key, of the first split, whose value is zero.
        sink = tl.maximum(tl.load(sinks + head).to(tl.float32) * _LOG2_E, row_max)
        row_max, total = tl.where(split == 0, sink, row_max), tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([LANES, VALUE_PADDED], tl.float32)
    for first_key in range(start, stop, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        # Other slots may hold NaN, which a weight of zero would not hide.
        written = (seen >= earliest) & (seen < stop)
        block = tl.load(table + seen // _BLOCK, mask=written, other=0)[:, None]
        rows = (seen % _BLOCK * KV_HEADS + kv_head)[:, None]
        in_key = written[:, None] & (key_at < KEY_SIZE)
        key_rows = keys + block * key_block_stride + rows * KEY_SIZE
        key = tl.load(key_rows + key_at, mask=in_key, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = seen[None, :] <= position[:, None]
        if WINDOW > 0:
            visible = visible & (seen[None, :] > position[:, None] - WINDOW)
        if CHUNK > 0:
            visible = visible & (seen[None, :] >= (position // CHUNK * CHUNK)[:, None])
        if lengths is not None:
            visible = visible & written[None, :]
        scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
        in_value = written[:, None] & (value_at < VALUE_SIZE)
        value_rows = values + block * value_block_stride + rows * VALUE_SIZE
        value = tl.load(value_rows + value_at, mask=in_value, other=0.0)
        weighted = weighted * rescale[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    if log_sums is None:
        place = row * (KV_HEADS * GROUP) + head
    else:
        place = (tile * (KV_HEADS * GROUP) + head) * splits + place_of_split
        tl.store(log_sums + place, row_max + tl.log2(total), mask=live)
    in_out = live[:, None] & (value_at < VALUE_SIZE)
    tl.store(out + place[:, None] * VALUE_SIZE + value_at, weighted / total[:, None], mask=in_out)


@triton.jit(do_not_specialize=["splits", "own_splits"])
def join_splits(
    out: tl.tensor,  # [tokens, heads, size]
    parts: tl.tensor,  # [tiles, heads, splits, size]
    log_sums: tl.tensor,  # [tiles, heads, splits], in base 2
    tiles: tl.tensor,
    splits: tl.tensor,
    lengths: tl.tensor,  # None, or [tiles]; where it is 0, only the first `own_splits` are written
    own_splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """The grid is (tiles, heads). Each split is weighted by its softmax denominator."""
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    split, at = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    place = (tile * heads + head) * splits + split
    written = split < splits
    if lengths is not None:
        written = split < tl.where(tl.load(lengths + tile) > 0, splits, own_splits)
    log_sum = tl.load(log_sums + place, mask=written, other=float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    in_part = written[:, None] & (at < SIZE)[None, :]
    part = tl.load(parts + place[:, None] * SIZE + at[None, :], mask=in_part, other=0.0)
    joined = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    row = tl.load(tiles + 4 * tile)
    tl.store(out + (row * heads + head) * SIZE + at, joined, mask=at < SIZE)
