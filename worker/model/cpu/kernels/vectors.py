"""A numba type for PANEL floats in vector registers, with their arithmetic.

Left to itself LLVM uses half the width of AVX-512, and gives each short loop a remainder to test.
A kernel that uses this type must not let sums be reordered, which would undo `exp2`'s rounding.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from worker.model.cpu.kernels.codegen import broadcast
from worker.model.cpu.kernels.simd import Lowered, address, narrow, widen
from worker.model.cpu.kernels.tiles import PANEL

Vector = Any

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, PANEL), ir.VectorType(_INT32, PANEL)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _VectorType()


@intrinsic
def load_vector(typing: Any, array: Any, index: Any, count: Any) -> Lowered:
    """At most `count` elements of a contiguous array's memory from `index` on, and then zeros."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, args)
        cell = cgutils.alloca_once(builder, pointer.type.pointee)
        with builder.if_else(_is_whole(builder, args[2]), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1), cell)
            with part:
                builder.store(_load_part(builder, pointer, args[2]), cell)
        return widen(builder, builder.load(cell))

    return _VECTOR(array, types.int64, types.int64), lower


@intrinsic
def store_vector(typing: Any, array: Any, index: Any, count: Any, vector: Any) -> Lowered:
    """The reverse of `load_vector`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(context, builder, array, args[:3], args[3])

    return types.void(array, types.int64, types.int64, _VECTOR), lower


@intrinsic
def store_half(typing: Any, array: Any, index: Any, count: Any, vector: Any) -> Lowered:
    """`store_vector` for its first half. No code is made for the lanes of the other."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = ir.VectorType(_INT32, PANEL // 2)(list(range(PANEL // 2)))
        _store(context, builder, array, args[:3], builder.shuffle_vector(args[3], args[3], lanes))

    return types.void(array, types.int64, types.int64, _VECTOR), lower


@intrinsic
def swap_halves(typing: Any, vector: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = _WORDS([lane ^ PANEL // 2 for lane in range(PANEL)])
        return builder.shuffle_vector(args[0], args[0], lanes)

    return _VECTOR(_VECTOR), lower


def _store(context: Any, builder: Any, kind: Any, args: Any, vector: Any) -> None:
    lanes = vector.type.count
    pointer = _pointer(context, builder, kind, args, lanes)
    stored = narrow(builder, vector) if kind.dtype == types.uint16 else vector
    with builder.if_else(_is_whole(builder, args[2], lanes), likely=True) as (whole, part):
        with whole:
            builder.store(stored, pointer, align=1)
        with part:
            _copy(builder, pointer, cgutils.alloca_once_value(builder, stored), args[2])


def _pointer(context: Any, builder: Any, kind: Any, args: Any, lanes: int = PANEL) -> Any:
    first = address(context, builder, kind, args[0], args[1])
    return builder.bitcast(first, ir.VectorType(first.type.pointee, lanes).as_pointer())


def _is_whole(builder: Any, count: Any, lanes: int = PANEL) -> Any:
    return builder.icmp_signed(">=", count, _INT64(lanes))


def _load_part(builder: Any, pointer: Any, count: Any) -> Any:
    zeros = cgutils.alloca_once_value(builder, pointer.type.pointee(None))
    _copy(builder, zeros, pointer, count)
    return builder.load(zeros)


def _copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    element = target.type.pointee.element.as_pointer()
    cgutils.memcpy(builder, *(builder.bitcast(each, element) for each in (target, source)), count)


def _lanewise(emit: Callable[..., Any]) -> Any:
    """An operation on two vectors. Either may be a number, which stands for one in every lane."""

    @intrinsic
    def operation(typing: Any, left: Any, right: Any) -> Lowered:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            both = (x if x.type == _FLOATS else broadcast(builder, x, PANEL) for x in args)
            return emit(builder, *both)

        return _VECTOR(*(x if x == _VECTOR else types.float32 for x in (left, right))), lower

    return operation


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    operation = _lanewise(
        lambda builder, *both: getattr(builder, instruction)(*both, flags=("contract",))
    )

    @overload(symbol, jit_options={"forceinline": True})
    def _(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return operation(left, right)

        return apply if _VECTOR in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

larger = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
"""The second, where either is NaN."""
_smaller = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_shift_left = _lanewise(
    lambda builder, bits, places: builder.bitcast(
        builder.shl(builder.bitcast(bits, _WORDS), builder.fptosi(places, _WORDS)), _FLOATS
    )
)


@intrinsic
def filled(typing: Any, number: Any) -> Lowered:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, args[0], PANEL)

    return _VECTOR(types.float32), lower


def _reduction(name: str, *start: float) -> Any:
    @intrinsic
    def reduce(typing: Any, vector: Any) -> Lowered:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = [*map(_FLOAT, start), args[0]]
            kind = ir.FunctionType(_FLOAT, [each.type for each in operands])
            full_name = f"llvm.vector.reduce.{name}.v{PANEL}f32"
            function = cgutils.get_or_insert_function(builder.module, kind, full_name)
            return builder.call(function, operands, fastmath=("reassoc", "nnan", "nsz"))

        return types.float32(_VECTOR), lower

    return reduce


sum_of, largest_of = _reduction("fadd", 0.0), _reduction("fmax")


@numba.njit(forceinline=True)
def exp2(x: Vector) -> Vector:
    """2 to the power of `x <= 100`, to float32's precision, but never less than 2 ** -100."""
    x = larger(-100.0, x)
    # Adding 1.5 * 2 ** 23 rounds to a whole number, and leaves that number in the lowest bits.
    biased = x + (1.5 * 2**23 + 127)
    r = x - (biased - (1.5 * 2**23 + 127))
    # The minimax polynomial for |r| <= 1/2.
    series = 0.0555071328 + r * (0.00967554671 + r * 0.00132764874)
    series = 1.00000007 + r * (0.693146967 + r * (0.240221196 + r * series))
    return series * _shift_left(biased, 23.0)


@numba.njit(forceinline=True)
def times_sigmoid(x: Vector, y: Vector) -> Vector:
    return x / (1.0 + exp2(_smaller(100.0, y * -1.4426950408889634)))


@numba.njit(forceinline=True)
def silu(x: Vector) -> Vector:
    return times_sigmoid(x, x)


@numba.njit(forceinline=True)
def gelu(x: Vector) -> Vector:
    """`x` times the normal distribution's function, to float32's precision."""
    # That is max(x, 0) + t * tail(t) with t = -|x|. The polynomial is a minimax fit to the tail's
    # logarithm, weighted so that the result is off by 1.2e-7 at most.
    t = larger(-6.0, _smaller(x, 0.0 - x))
    log_tail = 0.0531510908 + t * (0.00791633283 + t * (0.000720493755 + t * 2.76639668e-05))
    log_tail = -0.999999351 + t * (1.1511367 + t * (-0.458969843 + t * log_tail))
    return larger(0.0, x) + t * exp2(log_tail)
