"""Rounds a row of states to 8 bits, with one scale for the whole row.

One scale makes a product's sums plain integers, but would let an outlier take all of the range.
So each input is first multiplied by a factor of its own, and then each BLOCK of inputs by a
Hadamard matrix, which spreads what outliers are left. The weights have the inverse of both.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from worker.model.cpu.kernels.codegen import Matrix, broadcast, call_apart, load_lanes
from worker.model.cpu.kernels.simd import Lowered

BLOCK = 64
"""A row's length is a multiple of this."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, BLOCK), ir.VectorType(_INT32, BLOCK)
_BYTES = ir.VectorType(ir.IntType(8), BLOCK)
_TINY = _FLOAT(2.0**-100)
"""Keeps a row of zeros from being divided by zero."""


@intrinsic
def round_row(
    typing: Any, out: Any, states: Any, factors: Any, scratch: Any, blocks: Any, pairs: Any
) -> Lowered:
    """Write a row's bytes, with 128 added, and then its scale in float32.

    Each array is given as (array, index of its first element, BLOCK). `scratch` has room for a row.
    With `pairs`, neighbours from an even index on also add up to 128 at most, either way.
    """

    def emit(builder: Any, matrices: list[Matrix], count: Any, limits_pairs: Any) -> None:
        outs, rows, scales, spare = matrices
        largest = cgutils.alloca_once_value(builder, _WORDS(None))
        with cgutils.for_range(builder, count) as loop:
            both = (load_lanes(builder, each(loop.index), BLOCK) for each in (rows, scales))
            mixed = _hadamard(builder, builder.fmul(*both))
            _store(builder, spare(loop.index), mixed)
            _keep_largest(builder, largest, mixed)
        with builder.if_then(limits_pairs), cgutils.for_range(builder, count) as loop:
            mixed = load_lanes(builder, spare(loop.index), BLOCK)
            _keep_largest(builder, largest, builder.fadd(mixed, _partners(builder, mixed, 1)))
        kind, name = ir.FunctionType(_INT32, [_WORDS]), f"llvm.vector.reduce.smax.v{BLOCK}i32"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        top = builder.bitcast(builder.call(reduce, [builder.load(largest)]), _FLOAT)
        _store(builder, outs(count), builder.fdiv(top, _FLOAT(127)))
        inverse = broadcast(builder, builder.fdiv(_FLOAT(127), builder.fadd(top, _TINY)), BLOCK)
        with cgutils.for_range(builder, count) as loop:
            scaled = builder.fmul(load_lanes(builder, spare(loop.index), BLOCK), inverse)
            # Adding 1.5 * 2 ** 23 rounds to a whole number, and leaves that in the lowest bits.
            biased = builder.bitcast(builder.fadd(scaled, _FLOATS(1.5 * 2**23 + 128)), _WORDS)
            _store(builder, outs(loop.index), builder.trunc(biased, _BYTES))

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = zip((out, states, factors, scratch), args, strict=False)
        call_apart(context, builder, emit, matrices, args[4:])

    return types.void(out, states, factors, scratch, types.int64, types.boolean), lower


def _hadamard(builder: Any, block: Any) -> Any:
    """Times Sylvester's matrix of ones and minus ones, whose square is BLOCK times the identity."""
    for distance in (2**stage for stage in range(BLOCK.bit_length() - 1)):
        signs = _FLOATS([-1.0 if lane & distance else 1.0 for lane in range(BLOCK)])
        own = builder.fmul(block, signs, flags=("contract",))
        block = builder.fadd(own, _partners(builder, block, distance), flags=("contract",))
    return block


def _partners(builder: Any, block: Any, distance: int) -> Any:
    return builder.shuffle_vector(block, block, _WORDS([lane ^ distance for lane in range(BLOCK)]))


def _keep_largest(builder: Any, cell: Any, block: Any) -> None:
    """Without their signs, floats compare as their bits do, and a NaN is the largest."""
    new, old = builder.and_(builder.bitcast(block, _WORDS), _WORDS(2**31 - 1)), builder.load(cell)
    builder.store(builder.select(builder.icmp_signed(">", new, old), new, old), cell)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)
