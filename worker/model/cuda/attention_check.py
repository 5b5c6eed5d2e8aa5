"""Compares the attention kernels with the reference, over more blocks than the probe fills."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from worker.model.attention.interface import LayerShape, Scoring
from worker.model.attention.reference import ReferenceAttention
from worker.model.cuda.attention import TritonAttention
from worker.model.cuda.cascade import FEWEST_BLOCKS
from worker.model.step import BLOCK_SIZE, Step, blank_step

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}
"""The error allowed in each token, as a fraction of its norm."""
_TABLES = np.array([[5, 2, 7, 0, 3], [5, 6, 1, 0, 0], [4, 0, 0, 0, 0]])
_UNWRITTEN = 8
_SHARED = BLOCK_SIZE + 9
"""The second sequence begins as the first does: with one block shared, and part of one copied."""


@torch.inference_mode()
def check_attention(
    heads: int, shape: LayerShape, scoring: Scoring, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise if they differ. This compiles every form of the kernels that such a layer needs."""
    ours, reference = _backends(shape, _UNWRITTEN + 1, dtype, device)
    generator = torch.Generator().manual_seed(0)
    for splits, step in zip((1, 1, 1, 2), _steps(), strict=True):
        ours.programs = splits * len(_TABLES) * shape.kv_heads
        ours.begin(_without_unseen_blocks(step, scoring))
        reference.begin(step)
        _compare(ours, reference, (len(step.tokens), heads), scoring, generator)


@torch.inference_mode()
def check_cascade(
    heads: int,
    shape: LayerShape,
    scoring: Scoring,
    dtype: torch.dtype,
    device: torch.device,
    step: Step | None = None,
) -> None:
    """`check_attention` for a step in which sequences attend to a common prefix together."""
    step = step or cascading_step()
    ours, reference = _backends(shape, step.block_tables.max() + 1, dtype, device)
    generator = torch.Generator().manual_seed(0)
    runs = zip(step.block_tables, step.positions[step.starts[:-1]], strict=True)
    contexts = [
        (table[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:end] for table, end in runs
    ]
    places = np.divmod(np.unique(np.concatenate(contexts)), BLOCK_SIZE)
    for pools in zip(ours.keys + ours.values, reference.keys + reference.values, strict=True):
        noise = torch.randn(len(places[0]), *pools[0].shape[2:], generator=generator)
        for pool in pools:
            pool[places] = noise.to(device, dtype)
    ours.least_saved, ours.programs = 0, 2 * shape.kv_heads
    ours.begin(step)
    reference.begin(step)
    if ours.prefixes is None:
        raise ArithmeticError("no common prefix is found")
    _compare(ours, reference, (len(step.tokens), heads), scoring, generator)


def _backends(
    shape: LayerShape, blocks: int, dtype: torch.dtype, device: torch.device
) -> tuple[TritonAttention, ReferenceAttention]:
    # In pages, so that other numbers lie between the blocks, and NaN, as an unused slot may be.
    size = sum(TritonAttention.block_sizes(shape))
    pages = torch.full((blocks + 1, size), torch.nan, dtype=dtype, device=device)
    ours = TritonAttention([shape], blocks, dtype, device, pages)
    return ours, ReferenceAttention([shape], blocks, dtype, device)


def _compare(
    ours: TritonAttention,
    reference: ReferenceAttention,
    queries: tuple[int, int],
    scoring: Scoring,
    generator: torch.Generator,
) -> None:
    """On random states. queries: (tokens, heads)"""
    keys, values = reference.keys[0], reference.values[0]
    sizes = [(queries[1], keys.shape[3]), keys.shape[2:], values.shape[2:]]
    noise = [torch.randn(queries[0], *size, generator=generator) for size in sizes]
    noise[0] /= scoring.scale * keys.shape[3] ** 0.5  # Scores of ordinary size, whatever the scale.
    query, key, value = (each.to(keys.device, keys.dtype) for each in noise)
    got, want = (
        each.attend(0, query, key, value, scoring).float().flatten(1) for each in (ours, reference)
    )
    error = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
    if not error <= _TOLERANCE[keys.dtype]:
        raise ArithmeticError(f"the kernels' attention is off by {error:.1%}")


def cascading_step() -> Step:
    """All but the third sequence share an odd number of blocks, which ends amid a tile's keys."""
    shared = FEWEST_BLOCKS | 1
    tables = np.tile(np.arange(shared + 1), (5, 1))
    tables[:, shared] += np.arange(5)
    tables[2, 0] = tables[2, shared]
    positions = shared * BLOCK_SIZE + np.array([0, 31, 6 - shared * BLOCK_SIZE, 9, 20])
    return blank_step([range(each, each + 1) for each in positions], tables)


def _without_unseen_blocks(step: Step, scoring: Scoring) -> Step:
    """As when the blocks that have left a window are given back."""
    firsts = scoring.reach.first_seen(step.positions[step.starts[:-1], None]) // BLOCK_SIZE
    unseen = np.arange(step.block_tables.shape[1]) < firsts
    return replace(step, block_tables=np.where(unseen, _UNWRITTEN, step.block_tables))


def _steps() -> Iterator[Step]:
    offsets = np.arange(_SHARED - BLOCK_SIZE)
    yield blank_step([range(70)], _TABLES)
    copies = _TABLES[:2, 1] * BLOCK_SIZE + offsets[:, None]
    yield replace(
        blank_step([range(70, 130), range(_SHARED, 63), range(1)], _TABLES), copies=copies
    )
    for at in range(2):
        yield blank_step([range(first + at, first + at + 1) for first in (130, 63, 1)], _TABLES)
