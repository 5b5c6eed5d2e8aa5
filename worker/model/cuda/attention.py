"""Paged attention on the Triton kernels, which read the pool in place."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.model.attention.interface import LayerShape, PagedAttention, Scoring
from worker.model.cuda import attention_kernels as kernels
from worker.model.cuda.cascade import MOST_MEMBERS, Prefixes, find_prefixes
from worker.model.step import Indices, Step
from worker.model.transfer import to_device

_MOST_SPLITS = 32
_MOST_TEAM_SPLITS = 8
"""Of a common prefix. Each split writes a result for every member, so more would not pay."""
_PROGRAMS_A_PROCESSOR = 4
"""A decoding step with fewer programs than this splits its contexts, to fill the device."""
_SMALLEST_PRODUCT = 16
"""Triton multiplies no matrix with a shorter side."""


class Tiling(NamedTuple):
    lanes: int
    """How many pairs of a token and a query head a tile holds."""
    keys: int
    warps: int


class TritonAttention(PagedAttention):
    prefixes: Prefixes[Tensor] | None = None
    """Those that this step's decoding sequences attend to together."""
    least_saved: int | None = None
    """The positions that a step must save by attending to common prefixes once. None is never."""

    def __init__(
        self,
        shapes: list[LayerShape],
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        pages: Tensor | None = None,
    ) -> None:
        super().__init__(shapes, blocks, dtype, device, pages)
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        self.programs = _PROGRAMS_A_PROCESSOR * (gpu.multi_processor_count if gpu else 1)

    def begin(self, step: Step) -> None:
        decodes = np.diff(step.starts) == 1
        arrays = (step.slots, cut_into_tiles(step, decodes, 1), step.block_tables)
        slots, tiles, tables = (to_device(each, self._device) for each in arrays)
        self.begin_decoding(slots, tiles, tables)
        if len(step.copies):
            self._copies = [to_device(each.copy(), self._device) for each in step.copies.T]
        self._prefills = None if decodes.all() else (step, ~decodes)
        if self.least_saved is not None:
            positions = step.positions[step.starts[:-1][decodes]]
            if found := find_prefixes(step.block_tables[decodes], positions, self.least_saved):
                self.prefixes = Prefixes(*(to_device(each, self._device) for each in found))

    def begin_decoding(
        self, slots: Tensor, tiles: Tensor, tables: Tensor, prefixes: Prefixes[Tensor] | None = None
    ) -> None:
        """Begin a step of one token a sequence. Only the kernels read these, so a graph may."""
        self._slots, self._decode_tiles, self._tables = slots, tiles, tables
        self.prefixes = prefixes
        self._copies = []
        self._prefills = None
        self._prefill_tiles: dict[int, Tensor] = {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        key, value = (_dense_rows(each.to(self._dtype)) for each in (key, value))
        self._store(layer, key, value, None, self._slots)
        if self._copies:
            self._store(layer, key, value, *self._copies)

    def read(self, layer: int, query: Tensor, scoring: Scoring) -> Tensor:
        (kv_heads, key_size), value_size = self.keys[layer].shape[2:], self.values[layer].shape[3]
        out = query.new_empty(*query.shape[:2], value_size)
        query, group = _dense_rows(query.to(self._dtype)), query.shape[1] // kv_heads
        decoding, prefilling = _tilings(group, max(key_size, value_size), self._dtype)
        if self._prefills:
            tokens = prefilling.lanes // group
            if tokens not in self._prefill_tiles:
                cut = cut_into_tiles(*self._prefills, tokens)
                # The longest contexts first, so that none starts when the others are done.
                self._prefill_tiles[tokens] = to_device(cut[np.argsort(-cut[:, 3])], self._device)
            work = self._prefill_tiles[tokens], None, None
            self._launch(layer, (len(work[0]), 1), (out, None), query, work, prefilling, scoring)
        if len(self._decode_tiles):
            self._decode(layer, out, query, decoding, scoring, prefilling.lanes)
        return out

    def _decode(
        self, layer: int, out: Tensor, query: Tensor, tiling: Tiling, scoring: Scoring, most: int
    ) -> None:
        """`most` is how many lanes a tile may have."""
        tiles, (_, heads, size) = self._decode_tiles, out.shape
        kv_heads = self.keys[layer].shape[2]
        lengths, teams = (not scoring.reach.span and self.prefixes) or (None, None)
        # By the batch's size alone, which is all that a graph knows when it is captured.
        team_splits = 0
        if teams is not None:
            fewest_teams = -(-len(tiles) // MOST_MEMBERS)
            team_splits = self._splits(fewest_teams * kv_heads, _MOST_TEAM_SPLITS)
        own_splits = self._splits(len(tiles) * kv_heads, _MOST_SPLITS - team_splits)
        grid, splits = (len(tiles), own_splits), own_splits + team_splits
        if splits == 1:
            self._launch(layer, grid, (out, None), query, (tiles, None, None), tiling, scoring)
            return
        parts = out.new_empty(len(tiles), heads, splits, size, dtype=torch.float32)
        outs = parts, parts.new_empty(parts.shape[:3])
        self._launch(layer, grid, outs, query, (tiles, lengths, None), tiling, scoring)
        if teams is not None:
            pairs = MOST_MEMBERS * heads // kv_heads
            tiling = _tiling(min(most, _padded(pairs)), tiling.keys)
            grid = len(teams) * -(-pairs // tiling.lanes), team_splits
            counted = scoring._replace(sinks=None)  # With the rest of the context.
            self._launch(layer, grid, outs, query, (tiles, lengths, teams), tiling, counted)
        kernels.join_splits[len(tiles), heads](
            out, *outs, tiles, splits, lengths, own_splits, size, _padded(size), _MOST_SPLITS
        )

    def _splits(self, programs: int, most: int) -> int:
        return max(1, min(most, self.programs // programs))

    def _store(
        self, layer: int, key: Tensor, value: Tensor, sources: Tensor | None, slots: Tensor
    ) -> None:
        pools = self.keys[layer], self.values[layer]
        strides = [each.stride(0) for each in (*pools, key, value)]
        widths = [each.shape[1] * each.shape[2] for each in (key, value)]
        kernels.store_rows[(len(slots),)](
            *pools,
            *strides[:2],
            key,
            value,
            *strides[2:],
            sources,
            slots,
            *widths,
            _padded(max(widths)),
        )

    def _launch(
        self,
        layer: int,
        grid: tuple[int, int],
        outs: tuple[Tensor, Tensor | None],
        query: Tensor,
        work: tuple[Tensor, Tensor | None, Tensor | None],
        tiling: Tiling,
        scoring: Scoring,
    ) -> None:
        """grid: (tiles, splits); outs: (out, log_sums); work: (tiles, lengths, teams)"""
        keys, values = self.keys[layer], self.values[layer]
        (kv_heads, key_size), value_size = keys.shape[2:], values.shape[3]
        kernels.attend_tiles[grid[0], kv_heads, grid[1]](
            *outs,
            1 if outs[1] is None else outs[1].shape[2],
            query,
            query.stride(0),
            keys,
            values,
            keys.stride(0),
            values.stride(0),
            work[0],
            self._tables,
            *work[1:],
            float(scoring.scale),
            scoring.sinks,
            WINDOW=scoring.window or 0,
            CHUNK=scoring.chunk or 0,
            SOFTCAP=float(scoring.softcap or 0),
            KV_HEADS=kv_heads,
            GROUP=query.shape[1] // kv_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            KEY_PADDED=_padded(key_size),
            VALUE_PADDED=_padded(value_size),
            LANES=tiling.lanes,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=3,
        )


def cut_into_tiles(step: Step, chosen: np.ndarray, tokens: int) -> Indices:
    """The chosen sequences in tiles of at most `tokens` tokens each.

    Gives [tiles, 4]: first row, rows, offset of the block table, and last position plus one.
    """
    sequence = np.repeat(np.arange(len(chosen)), np.diff(step.starts))
    offset = np.arange(len(sequence)) - step.starts[sequence]
    rows = np.flatnonzero(chosen[sequence] & (offset % tokens == 0))
    counts = np.minimum(tokens, step.starts[sequence[rows] + 1] - rows)
    tables = sequence[rows] * step.block_tables.shape[1]
    return np.stack([rows, counts, tables, step.positions[rows] + counts], 1)


def _tilings(group: int, size: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """For decoding and for prefill. They fit the 99 KiB of shared memory that smaller GPUs have.

    float32 is multiplied without tensor cores, in registers, and so gets much smaller tiles.
    """
    shrink = max(1, _padded(size) // (32 if dtype is torch.float32 else 128))
    keys = _padded(64 // shrink)
    lanes = _padded(max(group, 128 // shrink))
    return Tiling(_padded(group), keys, 4), _tiling(lanes, keys)


def _tiling(lanes: int, keys: int) -> Tiling:
    return Tiling(lanes, keys, 8 if lanes >= 128 else 4)


def _padded(size: int) -> int:
    return max(_SMALLEST_PRODUCT, 1 << (size - 1).bit_length())


def _dense_rows(states: Tensor) -> Tensor:
    """The kernels take any stride between tokens, and none within one."""
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()
