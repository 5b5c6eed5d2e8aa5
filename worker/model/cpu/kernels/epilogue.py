"""What follows a linear layer's product, done on each tile while it is in the first-level cache.

columns: [2, panels * PANEL] in float32, each output's scale and then its bias
"""

import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.simd import Array
from worker.model.cpu.kernels.tiles import PANEL
from worker.model.cpu.kernels.vectors import (
    gelu,
    load_vector,
    store_half,
    store_vector,
    swap_halves,
    times_sigmoid,
)

STORE, ADD, GELU, GATE, GELU_GATE, TANH_GELU_GATE = range(6)
"""out = y, out += y, out = gelu(y), or out = f(a panel's half) * its other half.

From GATE on, f is SiLU, GELU, or GELU's tanh approximation.
"""

_TANH_GELU = (np.float32(2 * (2 / np.pi) ** 0.5), np.float32(0.044715 * 2 * (2 / np.pi) ** 0.5))
"""That approximation is x * sigmoid(a * x + b * x ** 3), with these a and b."""


@kernel(error_model="numpy", _nrt=False)
def finish_panel(
    out: Array,
    tile: Array,
    columns: Array,
    mode: int,
    rows: tuple[int, int],
    place: tuple[int, int, int],
) -> None:
    """rows: (first, count); place: (panel, its first sum in `tile`, row stride)"""
    (panel, first_sum, stride), width = place, out.shape[1]
    column = panel * PANEL
    scale = load_vector(columns, column, PANEL)
    bias = load_vector(columns, columns.shape[1] + column, PANEL)
    linear, cubic = _TANH_GELU if mode == TANH_GELU_GATE else (np.float32(1), np.float32(0))
    for row in range(rows[1]):
        start = (rows[0] + row) * width
        y = load_vector(tile, first_sum + row * stride, PANEL) * scale + bias
        if mode < GATE:
            if mode == ADD:
                y = y + load_vector(out, start + column, width - column)
            elif mode == GELU:
                y = gelu(y)
            store_vector(out, start + column, width - column, y)
        else:
            gate = gelu(y) if mode == GELU_GATE else times_sigmoid(y, y * (linear + cubic * y * y))
            store_half(out, start + column // 2, width - column // 2, gate * swap_halves(y))
