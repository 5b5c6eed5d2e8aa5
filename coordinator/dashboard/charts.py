"""A series as SVG paths in a box of 100 by 100, which the page stretches to fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Chart(NamedTuple):
    top: float
    """The value at the upper edge: a round number whose half is round too."""
    curve: str
    area: str


def chart(values: Sequence[float]) -> Chart:
    most = max(2, *values)
    scale = 10 ** math.floor(math.log10(most))
    top = next(step * scale for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * scale >= most)
    curve = "M" + "L".join(
        f"{100 * at / (len(values) - 1):.2f} {100 - 100 * value / top:.2f}"
        for at, value in enumerate(values)
    )
    return Chart(top, curve, f"{curve}V100H0Z")
