"""The KV pool: which layers store keys and values, in which pages, and a step's way through them.

Layers with a window are put in groups of their own, so that a sequence can give back their part of
a block and keep the rest. A page holds one group's part of one block. All pages have one size and
come from one allocation, so no memory is set aside for either kind of layer.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.model.attention.interface import LayerShape, PagedAttention, Scoring
from worker.model.reach import Reach, WindowLayout
from worker.model.step import BLOCK_SIZE, Indices, Step

_MOST_GROUPS = 8
"""Each has block tables of its own, which every step must build and upload."""


class LayerCall(NamedTuple):
    heads: int
    shape: LayerShape
    scoring: Scoring
    source: int
    """The call that stores its keys and values: itself, or an earlier one that it shares."""


class CallRecorder:
    """Attention that notes its calls. Configs spell shapes in many ways, and tensors in one."""

    def __init__(self) -> None:
        self.calls: list[LayerCall] = []
        self._given: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._given.append((key, value))
        shared = (
            i for i, (k, v) in enumerate(self._given) if k.is_set_to(key) and v.is_set_to(value)
        )
        shape = LayerShape(key.shape[1], key.shape[2], value.shape[2])
        self.calls.append(LayerCall(query.shape[1], shape, scoring, next(shared)))
        return query.new_zeros(*query.shape[:2], value.shape[2])


class KvLayout:
    def __init__(self, calls: list[LayerCall], context: int = 0) -> None:
        """Windows shorter than `context` get pages of their own."""
        self.calls = calls
        reaches: dict[int, set[Reach]] = defaultdict(set)
        for call in calls:
            reaches[call.source].add(call.scoring.reach)
        sizes = {layer: _token_size(calls[layer].shape) for layer in reaches}
        windowed = [i for i in sizes if all((r.span or context) < context for r in reaches[i])]
        self.groups = _cheapest_groups(sizes, windowed)
        """Of the calls that store."""
        page = max(sum(sizes[layer] for layer in group) for group in self.groups)
        self.block_size = len(self.groups) * page * BLOCK_SIZE
        """How many numbers a block of tokens takes, in all groups."""
        given_back = frozenset(r for group in self.groups[1:] for i in group for r in reaches[i])
        self.windows = WindowLayout(len(self.groups), given_back) if given_back else None


def _token_size(shape: LayerShape) -> int:
    return shape.kv_heads * (shape.key_size + shape.value_size)


def _cheapest_groups(sizes: dict[int, int], windowed: list[int]) -> list[list[int]]:
    """Those in which a sequence of two windows takes the least memory.

    So small pages, which give back the most, are weighed against the room that is left in them.
    """
    best, total = [list(sizes)], sum(sizes.values())
    if not windowed:
        return best
    kept, least = [layer for layer in sizes if layer not in windowed], 2 * total
    base = sum(sizes[layer] for layer in kept)
    for page in range(max(base, *sizes.values()), total, min(sizes.values())):
        groups, room = [list(kept)], page - base
        for layer in windowed:
            if sizes[layer] > room:
                groups, room = [*groups, []], page
            groups[-1].append(layer)
            room -= sizes[layer]
        if len(groups) <= _MOST_GROUPS and page * (len(groups) + 1) < least:
            best, least = groups, page * (len(groups) + 1)
    return best


class KvPool:
    def __init__(
        self,
        layout: KvLayout,
        kind: type[PagedAttention],
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shapes = [[layout.calls[layer].shape for layer in group] for group in layout.groups]
        count, pages = blocks * len(shapes), None
        if len(shapes) > 1:
            size = max(sum(sum(kind.block_sizes(each)) for each in group) for group in shapes)
            pages = kind.empty(count + 1, size, dtype, device)
        self.backends = [kind(group, count, dtype, device, pages) for group in shapes]
        """One for each group."""
        places = {
            layer: (backend, index)
            for backend, group in zip(self.backends, layout.groups, strict=True)
            for index, layer in enumerate(group)
        }
        self._calls = [(*places[c.source], c.source == i) for i, c in enumerate(layout.calls)]

    def begin(self, step: Step) -> None:
        for backend, own in zip(self.backends, by_group(step, len(self.backends)), strict=True):
            backend.begin(own)

    def attend(self) -> "PoolPass":
        return PoolPass(self._calls)


class PoolPass:
    """The `Attend` of one forward pass."""

    def __init__(self, calls: list[tuple[PagedAttention, int, bool]]) -> None:
        self.calls = iter(calls)
        """Of each that is to come: its back end, its layer there, and whether it stores."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        backend, layer, stores = next(self.calls)
        if stores:
            return backend.attend(layer, query, key, value, scoring)
        return backend.read(layer, query, scoring)


def by_group(step: Step, groups: int) -> list[Step]:
    """The step as each group sees it, with that group's pages in place of blocks."""
    if groups == 1:
        return [step]
    if len(step.pages):
        pages = np.zeros((groups, step.pages[:, 0].max() + 1), np.int64)
        pages[:, step.pages[:, 0]] = step.pages.T
    else:
        last = max(step.block_tables.max(), step.copies.max(initial=0) // BLOCK_SIZE)
        pages = np.arange((last + 1) * groups).reshape(-1, groups).T

    def moved(own: Indices, slots: Indices) -> Indices:
        return own[slots // BLOCK_SIZE] * BLOCK_SIZE + slots % BLOCK_SIZE

    return [
        replace(
            step,
            slots=moved(own, step.slots),
            copies=moved(own, step.copies),
            block_tables=own[step.block_tables],
        )
        for own in pages
    ]
