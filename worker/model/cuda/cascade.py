"""Which of a decoding step's sequences attend to a common prefix together (cascade attention).

Each then attends alone only to what follows, and the two results are joined. That takes two more
kernel launches a layer, so a step does it only if it saves most of what would be read.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from worker.model.step import BLOCK_SIZE, Indices, order_by_prefix

FEWEST_MEMBERS, MOST_MEMBERS = 4, 16
"""Of a team: the sequences that take a prefix in one matrix product."""
FEWEST_BLOCKS = 8
LEAST_SAVED_BYTES = 2**25
"""Of keys and values in one layer. An H100 reads as many in about ten microseconds."""

Numbers = TypeVar("Numbers")


class Prefixes(NamedTuple, Generic[Numbers]):
    lengths: Numbers
    """[sequences]: how many positions each one's team attends to, or 0 if it is in none."""
    teams: Numbers
    """[teams, MOST_MEMBERS] of sequences, padded with -1."""


def find_prefixes(
    tables: Indices, positions: Indices, least_saved: int
) -> Prefixes[Indices] | None:
    """For sequences of one token each. None, unless `least_saved` fewer positions are read."""
    whole = positions // BLOCK_SIZE  # The blocks before the token's own, all of which it sees.
    rows = np.flatnonzero(whole >= FEWEST_BLOCKS)
    if len(rows) < FEWEST_MEMBERS:
        return None
    # Most steps share nothing, which one column shows.
    _, kinds, counts = np.unique(
        tables[rows, FEWEST_BLOCKS - 1], return_inverse=True, return_counts=True
    )
    rows = rows[counts[kinds] >= FEWEST_MEMBERS]
    if not len(rows):
        return None
    tables = tables[:, : whole[rows].max()]
    rows = rows[order_by_prefix(tables[rows])]
    equal = np.logical_and.accumulate(tables[rows[1:]] == tables[rows[:-1]], 1).sum(1)
    common = np.minimum(equal, np.minimum(whole[rows[1:]], whole[rows[:-1]]))

    lengths, teams, saved = np.zeros_like(positions), [], 0
    for members, blocks in _teams(common.tolist()):
        lengths[rows[members]] = blocks * BLOCK_SIZE
        teams.append([*rows[members], *[-1] * (MOST_MEMBERS - len(members))])
        saved += (len(members) - 1) * blocks * BLOCK_SIZE
    if saved < max(least_saved, (positions + 1).sum() / 2):
        return None
    return Prefixes(lengths, np.array(teams, np.int64))


def _teams(common: list[int]) -> list[tuple[range, int]]:
    """Runs of sequences, each with its blocks. `common` has those of each sequence and the next.

    A run takes in the next sequence unless the shorter prefix would then save less.
    """
    teams, first, blocks = [], 0, 0
    for end, following in enumerate([*common, 0], 1):
        size = end - first
        joint = following if size == 1 else min(blocks, following)
        if size < MOST_MEMBERS and joint >= FEWEST_BLOCKS and size * joint > (size - 1) * blocks:
            blocks = joint
            continue
        if size >= FEWEST_MEMBERS:
            teams.append((range(first, end), blocks))
        first = end
    return teams
