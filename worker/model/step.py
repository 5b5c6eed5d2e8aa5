"""One forward pass, as plain data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

BLOCK_SIZE = 32
"""Tokens in a KV block. Slot `block * BLOCK_SIZE + offset` holds one token's keys and values."""

ZERO_STATE = -1
"""In place of a state slot: the state before a sequence's first token."""

Indices = NDArray[np.int64]


@dataclass(eq=False)
class PromptImage:
    """One for all the sequences that have the same picture."""

    key: int
    """Of its content. The prefix cache has it in place of the image's placeholder tokens."""
    text: str
    """What stands for it in a prompt."""
    length: int
    """How many placeholder tokens that text has: one for each feature."""
    pixels: int
    """Of its file."""
    read: Callable[[], Image]
    inputs: Mapping[str, Any] | None = None
    """The model's, for the image alone, if there was room to keep them for the vision tower."""


class ImageRun(NamedTuple):
    """Consecutive `rows`, of a prompt or a step, that take an image's features from `first` on."""

    image: PromptImage
    first: int
    rows: range


@dataclass(frozen=True, kw_only=True)
class Step:
    """New tokens of several sequences, packed into one row.

    Each layer writes the new keys and values to `slots`, then makes the `copies`, then attends.
    So a sequence may read, or copy, what another one writes in the same step.

    A layer with state takes each sequence from the state in its source slot, and leaves the state
    after its last token in its target slot. It does so as if one sequence came after another. So
    a prompt that is given as two sequences leaves a snapshot between them, for later ones to read.
    """

    tokens: Indices  # [tokens]
    positions: Indices  # [tokens]
    slots: Indices  # [tokens]
    starts: Indices  # [sequences + 1], where each sequence's tokens begin
    block_tables: Indices  # [sequences, blocks], padded with zeros
    copies: Indices  # [copies, 2] of (source slot, target slot); no target is also a source
    logit_rows: Indices  # [rows], the tokens whose logits are wanted
    # [sequences, 2] of (source state slot, target state slot); no rows if no layer has state
    states: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    adapter: int = 0  # counted from 1 in the order of the options; 0 is the base model
    images: tuple[ImageRun, ...] = ()
    pages: Indices = field(default_factory=lambda: np.empty((0, 0), np.int64))
    """[blocks named above, groups], for a pool whose layers are in groups: a block's page in each.

    The first is the block's own number. With no rows, block `b` has the pages from `b * groups`.
    """


def order_by_prefix(block_tables: Indices) -> Indices:
    """Their rows, so that those which begin with the same blocks are neighbours."""
    return np.lexsort(block_tables.T[::-1])


def image_runs(tokens: list[int], placeholder: int, images: list[PromptImage]) -> list[ImageRun]:
    """Deals a prompt's placeholders to its images in order. Text may part an image's tiles."""
    places = (place for place, token in enumerate(tokens) if token == placeholder)
    runs = []
    for image in images:
        own = enumerate(islice(places, image.length))
        for _, group in groupby(own, lambda pair: pair[1] - pair[0]):
            (first, start), *rest = group
            runs.append(ImageRun(image, first, range(start, start + 1 + len(rest))))
    return runs


def runs_within(runs: list[ImageRun], span: range, first_row: int) -> Iterator[ImageRun]:
    """The parts of a prompt's runs at the positions in `span`, which begins at `first_row`."""
    shift = first_row - span.start
    for image, first, rows in runs:
        start, stop = max(rows.start, span.start), min(rows.stop, span.stop)
        if start < stop:
            yield ImageRun(image, first + start - rows.start, range(start + shift, stop + shift))


def blank_step(spans: list[range], block_tables: Indices) -> Step:
    """Token 0 at each sequence's `spans` of positions, with no copies and with all logits.

    Each sequence has the state slot of its own number.
    """
    positions, lengths = np.concatenate(spans), [len(span) for span in spans]
    blocks = block_tables[np.repeat(np.arange(len(spans)), lengths), positions // BLOCK_SIZE]
    states = [(slot if span.start else ZERO_STATE, slot) for slot, span in enumerate(spans)]
    return Step(
        tokens=np.zeros_like(positions),
        positions=positions,
        slots=blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=np.array([0, *accumulate(lengths)]),
        block_tables=block_tables[: len(spans)],
        copies=np.empty((0, 2), np.int64),
        logit_rows=np.arange(len(positions)),
        states=np.array(states, np.int64),
    )
