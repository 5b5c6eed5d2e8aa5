"""The inner loop of a product of 8-bit integers, as LLVM IR.

Its sums are exact, so every processor's variant gives the same result.

A row of states is its rounded numbers plus 128, in unsigned bytes, then its scale in float32.
A panel of weights is [1 + depth / 4, PANEL, 4] in signed bytes: four terms of each output's sum a
row. Its first row holds an int32 for each output in their place, which takes that 128 out again.
Two weights that are neighbours, from an even index on, add up to 128 at most either way. So their
two products fit in 16 bits together, and the instruction that adds them never saturates.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from worker.model.cpu.kernels.codegen import (
    FEATURES,
    Matrix,
    broadcast,
    call_apart,
    each_count,
    load_lanes,
    prefetch_line,
    row_addresses,
)
from worker.model.cpu.kernels.simd import Lowered
from worker.model.cpu.kernels.tiles import PANEL, STREAMS

if "+avx512vnni" in FEATURES or ("+avxvnni" in FEATURES and "+avx512f" not in FEATURES):
    INSTRUCTION = "vpdpbusd"
elif ("+avx512bw" if "+avx512f" in FEATURES else "+avx2") in FEATURES:
    INSTRUCTION = "vpmaddubsw"
else:
    INSTRUCTION = "portable"

ROWS, PANELS = (6, 2) if "+avx512f" in FEATURES else (5, 1)
"""Of a tile: the most whose sums fit in the vector registers, beside the operands."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_LINE_BYTES = 64
_LANES = PANEL // 2
"""The sums in one register."""
_BYTES, _PAIRS, _SUMS = (ir.VectorType(ir.IntType(n), _LANES * 32 // n) for n in (8, 16, 32))
_FLOATS = ir.VectorType(_FLOAT, _LANES)


@intrinsic
def multiply_bytes(
    typing: Any, out: Any, left: Any, right: Any, shape: Any, prefetch: Any
) -> Lowered:
    """`out[rows, panels * PANEL] = left[rows, depth] @ right`, in float32, with the rows' scales.

    Each matrix is (array, index of its first element, stride): that of a row, but for `right` that
    of a panel. `shape` is (rows, panels, depth), with at most ROWS rows and STREAMS panels, and no
    more sums than a whole tile. `prefetch` is (offset, pace): for each four terms, it prefetches
    `pace` more bytes of each panel's memory, from `offset` after its start on.
    """

    def emit(builder: Any, matrices: list[Matrix], rows: Any, panels: Any, *rest: Any) -> None:
        lefts = row_addresses(builder, matrices[1], ROWS)
        for span in each_count(builder, panels, STREAMS):
            starts = [matrices[2](_INT64(panel)) for panel in range(span)]
            for count in each_count(builder, rows, min(ROWS, ROWS * PANELS // span)):
                _emit_tile(builder, matrices[0], lefts[:count], starts, *rest)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        numbers = [number for each in args[3:] for number in cgutils.unpack_tuple(builder, each)]
        call_apart(context, builder, emit, zip((out, left, right), args, strict=False), numbers)

    return types.void(out, left, right, *(types.UniTuple(types.int64, n) for n in (3, 2))), lower


def _emit_tile(
    builder: Any, outs: Matrix, lefts: list[Any], panels: list[Any], depth: Any, *prefetch: Any
) -> None:
    def weights_of(row: Any) -> list[Any]:
        starts = [builder.gep(each, [builder.mul(row, _INT64(4 * PANEL))]) for each in panels]
        halves = [builder.gep(at, [_INT64(half)]) for at in starts for half in (0, 4 * _LANES)]
        return [builder.bitcast(load_lanes(builder, at, 4 * _LANES), _SUMS) for at in halves]

    offsets = weights_of(_INT64(0))
    cells = [[cgutils.alloca_once_value(builder, each) for each in offsets] for _ in lefts]
    with cgutils.for_range(builder, builder.lshr(depth, _INT64(2))) as loop:
        ahead = builder.add(prefetch[0], builder.mul(loop.index, prefetch[1]))
        for panel in panels:
            prefetch_line(builder, builder.gep(panel, [ahead]))
            if 4 * PANEL > _LINE_BYTES and len(lefts) < ROWS:  # A whole tile has no loads to spare.
                half = builder.lshr(prefetch[1], _INT64(1))
                prefetch_line(builder, builder.gep(panel, [builder.add(ahead, half)]))
        weights = weights_of(builder.add(loop.index, _INT64(1)))
        for left, sums in zip(lefts, cells, strict=True):
            terms = _word(builder, left, builder.shl(loop.index, _INT64(2)), _INT32)
            terms = broadcast(builder, terms, _LANES)
            for cell, each in zip(sums, weights, strict=True):
                builder.store(_add_dots(builder, builder.load(cell), terms, each), cell)
    for row, sums in enumerate(cells):
        scale = broadcast(builder, _word(builder, lefts[row], depth, _FLOAT), _LANES)
        target = builder.bitcast(outs(_INT64(row)), _FLOATS.as_pointer())
        for part, cell in enumerate(sums):
            scaled = builder.fmul(builder.sitofp(builder.load(cell), _FLOATS), scale)
            builder.store(scaled, builder.gep(target, [_INT64(part)]), align=4)


def _word(builder: Any, row: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(row, [offset]), kind.as_pointer()), align=1)


def _add_dots(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each sum the dot product of the four bytes in its lane of the other two."""
    wide = _LANES == 16
    if INSTRUCTION == "vpdpbusd":
        return _x86(builder, f"avx512.vpdpbusd.{32 * _LANES}", _SUMS, sums, unsigned, signed)
    if INSTRUCTION == "vpmaddubsw":
        both = (builder.bitcast(each, _BYTES) for each in (unsigned, signed))
        pairs = _x86(
            builder, "avx512.pmaddubs.w.512" if wide else "avx2.pmadd.ub.sw", _PAIRS, *both
        )
        name = "avx512.pmaddw.d.512" if wide else "avx2.pmadd.wd"
        return builder.add(sums, _x86(builder, name, _SUMS, pairs, _PAIRS(1)))
    left, right = (builder.bitcast(each, _PAIRS) for each in (unsigned, signed))
    low, high = _signed_halves(builder, right)
    first = builder.mul(builder.and_(left, _PAIRS(255)), low)
    pairs = builder.add(first, builder.mul(builder.lshr(left, _PAIRS(8)), high))
    return builder.add(sums, builder.add(*_signed_halves(builder, builder.bitcast(pairs, _SUMS))))


def _signed_halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    half = vector.type(vector.type.element.width // 2)
    return builder.ashr(builder.shl(vector, half), half), builder.ashr(vector, half)


def _x86(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
    return builder.call(function, operands)
