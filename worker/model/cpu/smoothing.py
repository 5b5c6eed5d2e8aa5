"""Chooses the factors that even out a linear layer's inputs before both sides are rounded.

The noise that rounding adds to a product grows with the length of the states times that of the
weights. Trained models have a few inputs that are hundreds of times the rest, for every token.
Multiplying an input by a factor and dividing its weights by it leaves the product as it is, and
the noise is least where the two are then of one size, as in SmoothQuant.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

InputSquares = Mapping[nn.Module, Tensor]
"""For a layer, [inputs]: the mean square of each, in any unit."""

_INPUT_FLOOR, _WEIGHT_FLOOR = 0.25, 1e-4
"""As shares of the mean square. An input that is small in a few tokens may be large in others."""


@contextmanager
def measuring_inputs(model: nn.Module) -> Iterator[InputSquares]:
    """Of the forward passes that are made within it. Outliers show with any tokens."""
    squares = WeakKeyDictionary[nn.Module, Tensor]()

    def record(layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is Tensor and args[0].is_floating_point() and args[0].numel():
            squares[layer] = squares.get(layer, 0) + _column_squares(args[0])

    with ExitStack() as hooks:
        for module in model.modules():
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(record))
        del module  # Stock weights must be freed as they are replaced.
        yield squares


def smoothing_factors(weights: Iterable[Tensor], inputs: Tensor) -> Tensor:
    """[inputs], from parts [outputs, inputs] of the weights and the inputs' mean squares."""
    own = torch.stack([_column_squares(part) for part in weights]).sum(0)
    ratios = _floored(own, _WEIGHT_FLOOR) / _floored(inputs, _INPUT_FLOOR)
    # In half octaves, so that the last bits of a measurement, which vary by machine, rarely count.
    return (ratios.log2() / 2).round().div(2).exp2()


def _column_squares(rows: Tensor) -> Tensor:
    """Each row has a scale of its own, so it counts as much as any other, however large it is."""
    squares = rows.reshape(-1, rows.shape[-1]).float().square()
    return squares.sum(1).clamp(min=1e-30).reciprocal() @ squares


def _floored(squares: Tensor, floor: float) -> Tensor:
    return (squares / squares.mean()).nan_to_num(1.0) + floor
