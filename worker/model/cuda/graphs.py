"""Decoding steps as CUDA graphs, which start a whole forward pass with one call.

A graph has fixed shapes and addresses. So a step is padded to the next of a few batch sizes, and
all that varies is copied into one buffer, from which the graph's kernels read it. A step in which
sequences attend to common prefixes together launches other kernels, and so has graphs of its own.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from worker.model.attention.pool import by_group
from worker.model.cuda.attention import TritonAttention, cut_into_tiles
from worker.model.cuda.cascade import FEWEST_MEMBERS, MOST_MEMBERS, Prefixes, find_prefixes
from worker.model.runner import fill_placeholders
from worker.model.step import Indices, Step
from worker.model.transfer import staged

_TABLE_ENTRIES = 2**20
"""Enough for 256 sequences of 131,072 tokens."""
_WAITS = (
    "its forward pass waits for the device, which a graph cannot do. A mixture of experts always "
    "waits, except in bfloat16 on a GPU of compute capability 9 or 10, such as an H100 or a B200"
)

Forward = Callable[[Tensor, Tensor], Tensor]
"""From tokens and positions to the logits of every row."""
_Kind = tuple[int, bool]
"""Of a graph: its rows, and whether they attend to common prefixes together."""


class DecodeGraphs:
    @torch.inference_mode()
    def __init__(
        self, forward: Forward, groups: list[TritonAttention], device: torch.device, largest: int
    ) -> None:
        """Capturing runs nothing but padding, and so leaves the pool as it is."""
        self._forward, self._groups, self._device = forward, groups, device
        smaller = [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest]
        self._sizes = [*smaller, largest]
        # Triton compiles a kernel anew for a field that does not start on 16 bytes.
        self._rows = rows = largest + largest % 2
        # Each row has a token and a position, and in each group a slot and a tile's four integers.
        # Then come its prefix's length, the teams and the block tables.
        count, members = len(groups), rows // FEWEST_MEMBERS * MOST_MEMBERS
        parts = [rows, rows, count * rows, 4 * count * rows, rows, members, count * _TABLE_ENTRIES]
        self._buffer = torch.zeros(sum(parts), dtype=torch.int64, device=device)
        *fields, self._lengths, teams, self._tables = self._buffer.split(parts)
        self._tokens, self._positions, slots, tiles = fields
        self._teams = teams.view(len(teams) // MOST_MEMBERS, MOST_MEMBERS)
        self._slots, self._tiles = slots.view(count, rows), tiles.view(count, rows, 4)
        self._upload(_padding(rows, count))
        first = self._pass(1, False)
        self._logits = first.new_empty(largest, first.shape[1], dtype=torch.float32)
        # The largest first, so that the others fit in the memory that it leaves.
        passes = {
            (size, cascades): partial(self._pass_and_keep, size, cascades)
            for size in reversed(self._sizes)
            for cascades in (True, False)
            if not cascades or (groups[0].least_saved is not None and size >= FEWEST_MEMBERS)
        }
        self._replays = _capture(passes, device) if device.type == "cuda" else passes

    def takes(self, step: Step) -> bool:
        rows = len(step.tokens)
        decodes = len(step.block_tables) == rows and np.array_equal(step.logit_rows, range(rows))
        fits = rows <= self._sizes[-1] and step.block_tables.size <= _TABLE_ENTRIES
        return decodes and fits and not (len(step.copies) or step.adapter or step.images)

    @torch.inference_mode()
    def logits(self, step: Step, sampled: Tensor | None) -> Tensor:
        """The next call overwrites them."""
        rows = len(step.tokens)
        fields = _padding(self._rows, len(self._groups))
        tokens, positions, slots, tiles, lengths, teams = fields
        tokens[:rows], positions[:rows] = step.tokens, step.positions
        tiles[:, :rows] = cut_into_tiles(step, np.ones(rows, bool), 1)
        steps = by_group(step, len(self._groups))
        for group, own in enumerate(steps):
            slots[group, :rows] = own.slots
            tiles[group, :rows, 2] += group * step.block_tables.size
        found = None
        if (least_saved := self._groups[0].least_saved) is not None:
            found = find_prefixes(step.block_tables, step.positions, least_saved)
        if found:
            lengths[:rows], teams[: len(found.teams)] = found
        self._upload([*fields, *(own.block_tables for own in steps)])
        if sampled is not None:
            self._tokens.copy_(fill_placeholders(self._tokens, sampled))
        self._replays[self._sizes[bisect_left(self._sizes, rows)], bool(found)]()
        return self._logits[:rows]

    def _upload(self, fields: list[Indices]) -> None:
        packed = staged(np.concatenate([field.ravel() for field in fields]), self._device)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)

    def _pass(self, size: int, cascades: bool) -> Tensor:
        teams = self._teams[: size // FEWEST_MEMBERS]
        prefixes = Prefixes(self._lengths[:size], teams) if cascades else None
        for attention, slots, tiles in zip(self._groups, self._slots, self._tiles, strict=True):
            attention.begin_decoding(slots[:size], tiles[:size], self._tables, prefixes)
        return self._forward(self._tokens[:size], self._positions[:size])

    def _pass_and_keep(self, size: int, cascades: bool) -> None:
        self._logits[:size] = self._pass(size, cascades)


def _padding(rows: int, groups: int) -> list[Indices]:
    """The buffer's fields but the last, for rows that write to no slot and attend to nothing."""
    tiles = np.zeros((groups, rows, 4), np.int64)
    tiles[..., 0], tiles[..., 1] = np.arange(rows), 1
    tokens, positions, lengths = np.zeros((3, rows), np.int64)
    teams = np.full((rows // FEWEST_MEMBERS, MOST_MEMBERS), -1)
    return [tokens, positions, np.full((groups, rows), -1), tiles, lengths, teams]


def _capture(
    passes: Mapping[_Kind, Callable[[], None]], device: torch.device
) -> dict[_Kind, Callable[[], None]]:
    pool, stream, replays = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device), {}
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        for run in passes.values():
            _dry_run(run)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        for kind, run in passes.items():
            graph = torch.cuda.CUDAGraph()
            # Not `torch.cuda.graph`, which may collect garbage for each one.
            with torch.inference_mode(False):  # It makes tensors that all graphs share.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
            replays[kind] = graph.replay
    torch.cuda.synchronize(device)
    return replays


def _dry_run(run: Callable[[], None]) -> None:
    """Compile what the pass needs, and raise if it waits for the device.

    A capture would raise too, but one that breaks off can leave torch in an unusable state.
    transformers asks whether a capture is under way, and if so leaves out checks that would wait,
    such as GPT-2's for padding. So it is told that one is, and runs what the capture will run.
    """
    with patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        run()
        usual = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise RuntimeError(_WAITS) from error
        finally:
            torch.cuda.set_sync_debug_mode(usual)
