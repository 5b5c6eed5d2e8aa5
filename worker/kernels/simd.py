"""The pieces of the kernels that are written as LLVM IR, because numba has no vector types.

bfloat16 tensors reach the kernels as arrays of uint16. All arithmetic is in float32.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Lowered = tuple[Any, Callable[..., Any]]

PANEL = 32
"""Columns in the right-hand side of `multiply_panel`."""

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
TILE_ROWS = 8 if "+avx512f" in _FEATURES else 3
"""The most rows whose sums fit in the vector registers."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_ROW = ir.VectorType(_FLOAT, PANEL)


def as_array(tensor: torch.Tensor) -> Array:
    """The tensor's own memory, in the form that the kernels take."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def share_torch_threads() -> None:
    """Give the kernels a team of torch's size: OpenMP rebuilds a team whose size changes."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # Starting numba's threads has reset it.


def _widen(builder: Any, value: Any) -> Any:
    """A float32 or bfloat16 value, or a vector of either, as float32."""
    is_vector = isinstance(value.type, ir.VectorType)
    if (value.type.element if is_vector else value.type) == _FLOAT:
        return value
    bits, floats = (ir.VectorType(_INT32, PANEL), _ROW) if is_vector else (_INT32, _FLOAT)
    return builder.bitcast(builder.shl(builder.zext(value, bits), bits(16)), floats)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Lowered:
    """Element `index` of a contiguous array's memory, as float32."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(builder, builder.load(_address(context, builder, array, *args)))

    return types.float32(array, types.int64), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Lowered:
    """The reverse of `load`. bfloat16 is rounded to the nearest even, as torch does."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if array.dtype == types.uint16:
            bits = builder.bitcast(stored, _INT32)
            odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.add(bits, builder.add(odd, _INT32(0x7FFF)))
            stored = builder.trunc(builder.lshr(rounded, _INT32(16)), ir.IntType(16))
        builder.store(stored, _address(context, builder, array, args[0], args[1]))

    return types.void(array, types.int64, types.float32), lower


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Lowered:
    """A `max` that LLVM can vectorise as a reduction."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _FLOAT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), lower


@intrinsic
def _power_of_two(typing: Any, exponent: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], _INT32), _INT32(127))
        return builder.bitcast(builder.shl(biased, _INT32(23)), _FLOAT)

    return types.float32(types.float32), lower


@numba.njit(inline="always")
def exp(x: np.float32) -> np.float32:
    """e to the power of `x <= 0`, to float32's precision, in a form that vectorises."""
    real = np.float32
    twos = maximum(x * real(1.4426950408889634), real(-100))
    whole = np.rint(twos)
    r = (twos - whole) * real(0.6931471805599453)
    series = real(1 / 24) + r * (real(1 / 120) + r * real(1 / 720))
    series = real(1) + r * (real(1) + r * (real(1 / 2) + r * (real(1 / 6) + r * series)))
    return real(series * _power_of_two(whole))


@intrinsic
def multiply_panel(typing: Any, out: Any, left: Any, right: Any, shape: Any, add: Any) -> Lowered:
    """`out[rows, PANEL] = left[rows, depth] @ right[depth, PANEL]`, or `+=` if `add`.

    Each matrix is (array, index of its first element, row stride), and `shape` is (rows, depth)
    with 1 <= rows <= TILE_ROWS. `out` is float32.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def matrix(kind: Any, value: Any) -> Callable[[Any], Any]:
            array, first, stride = cgutils.unpack_tuple(builder, value)
            start = _address(context, builder, kind[0], array, first)
            return lambda row: builder.gep(start, [builder.mul(row, stride)])

        matrices = [matrix(*pair) for pair in zip((out, left, right), args, strict=False)]
        rows, depth = cgutils.unpack_tuple(builder, args[3])
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_INT64(count), case)
            builder.position_at_end(case)
            _emit_tile(builder, matrices, count, depth, args[4])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(out, left, right, types.UniTuple(types.int64, 2), types.boolean), lower


def _emit_tile(builder: Any, matrices: list[Any], rows: int, depth: Any, add: Any) -> None:
    out, left, right = matrices

    def as_row(pointer: Any) -> Any:
        return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, PANEL).as_pointer())

    targets = [as_row(out(_INT64(row))) for row in range(rows)]
    sums = [cgutils.alloca_once(builder, _ROW) for _ in targets]
    for target, total in zip(targets, sums, strict=True):
        builder.store(builder.select(add, builder.load(target, align=4), _ROW(None)), total)
    with cgutils.for_range(builder, depth) as loop:
        factors = _widen(builder, builder.load(as_row(right(loop.index)), align=2))
        for row, total in enumerate(sums):
            scalar = _widen(builder, builder.load(builder.gep(left(_INT64(row)), [loop.index])))
            lane = builder.insert_element(_ROW(None), scalar, _INT32(0))
            spread = builder.shuffle_vector(lane, lane, ir.VectorType(_INT32, PANEL)(None))
            product = builder.fmul(spread, factors, flags=("contract",))
            builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)
    for target, total in zip(targets, sums, strict=True):
        builder.store(builder.load(total), target, align=4)
