"""The inner loop of every matrix product, as LLVM IR because numba has no vector types.

A tile is a few rows of the result, one panel wide, whose sums stay in vector registers. Each sum is
taken in the order of its terms, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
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
    opaque,
    prefetch_line,
    row_addresses,
)
from worker.model.cpu.kernels.simd import Array, Lowered, address, widen

TILE_ROWS, PANEL = (12, 32) if "+avx512f" in FEATURES else (6, 16)
"""The most that fits in the vector registers, beside the operands."""
HAS_WIDE_TILES = "+avx512f" in FEATURES
"""Whether the operands of `multiply_wide` fit in the registers too."""
MULTIPLIES_BFLOAT16 = "+avx512bf16" in FEATURES
"""Whether it pays to round the left-hand side of `multiply_pairs` to bfloat16."""
STREAMS, STREAM_AHEAD = 4, 1024
"""How many panels a few rows go over at once, and how many bytes ahead each is prefetched.

Their time goes to reading the weights, and a core reads four streams a quarter faster than one.
"""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_ROW, _WORDS = ir.VectorType(_FLOAT, PANEL), ir.VectorType(_INT32, PANEL)
_SHAPE = types.UniTuple(types.int64, 2)

_Body = Callable[[Any, list[Any]], list[Any]]
"""One iteration of the inner loop: from its index and each row's sums to their new sums."""


@intrinsic
def multiply_pairs(
    typing: Any, out: Any, left: Any, right: Any, shape: Any, prefetch: Any, add: Any
) -> Lowered:
    """`out[rows, PANEL] = left[rows, depth] @ right[depth, PANEL]`, or `+=` if `add`.

    Each matrix is (array, index of its first element, row stride), and `shape` is (rows, depth / 2)
    with 1 <= rows <= TILE_ROWS. `out` is float32. A row of `right` holds two terms of each sum, as
    `packed_index` places them. Iteration `i` also prefetches PANEL elements of rows `2i`
    and `2i + 1` of the matrix `prefetch`.
    """

    def emit(builder: Any, matrices: list[Matrix], rows: Any, pairs: Any, adds: Any) -> None:
        outs, lefts = matrices[0], row_addresses(builder, matrices[1], TILE_ROWS)
        rights, prefetch_rows = matrices[2:]

        def body(index: Any, sums: list[Any]) -> Any:
            for term in range(2):
                row = prefetch_rows(builder.add(builder.shl(index, _INT64(1)), _INT64(term)))
                _prefetch_elements(builder, row, PANEL, prefetch[0])
            return _add_pairs(builder, sums, lefts, index, rights(index))

        _emit_tiles(builder, outs, 1, rows, pairs, adds, body)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = zip((out, left, right, prefetch), (*args[:3], args[4]), strict=True)
        call_apart(
            context, builder, emit, matrices, [*cgutils.unpack_tuple(builder, args[3]), args[5]]
        )

    return types.void(out, left, right, _SHAPE, prefetch, types.boolean), lower


@intrinsic
def multiply_wide(
    typing: Any, out: Any, left: Any, right: Any, shape: Any, prefetch: Any
) -> Lowered:
    """`multiply_pairs` for two panels that follow each other in `right`, and half as many rows.

    For as many products it loads 10 vectors in place of 14, and loads are what holds an Intel core
    back. It prefetches only the first cache line of each row of `prefetch`.
    """

    def emit(builder: Any, matrices: list[Matrix], rows: Any, pairs: Any) -> None:
        outs, lefts = matrices[0], row_addresses(builder, matrices[1], TILE_ROWS // 2)
        rights, prefetch_rows = matrices[2:]

        def body(index: Any, sums: list[Any]) -> Any:
            first = builder.shl(index, _INT64(1))
            for term in range(2):
                prefetch_line(builder, prefetch_rows(builder.add(first, _INT64(term))))
            panels = [rights(index), rights(builder.add(index, pairs))]
            for term in range(2):
                factors = [_terms(builder, panel, term) for panel in panels]
                at = builder.add(first, _INT64(term))
                sums = _add_products(builder, sums, lefts, at, factors)
            return sums

        _emit_tiles(builder, outs, 2, rows, pairs, cgutils.false_bit, body)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = zip((out, left, right, prefetch), (*args[:3], args[4]), strict=True)
        call_apart(context, builder, emit, matrices, cgutils.unpack_tuple(builder, args[3]))

    return types.void(out, left, right, _SHAPE, prefetch), lower


@intrinsic
def multiply_streams(typing: Any, out: Any, left: Any, right: Any, shape: Any) -> Lowered:
    """`multiply_pairs` for a few rows, and from 2 to STREAMS panels that follow each other.

    `shape` is (rows, panels, depth / 2), with rows * panels <= TILE_ROWS.
    """

    def emit(builder: Any, matrices: list[Matrix], rows: Any, panels: Any, pairs: Any) -> None:
        outs, lefts = matrices[0], row_addresses(builder, matrices[1], TILE_ROWS // 2)
        ahead = _INT64(STREAM_AHEAD * 8 // right[0].dtype.bitwidth)

        def body(span: int, index: Any, sums: list[Any]) -> Any:
            for panel in range(span):
                terms = matrices[2](builder.add(index, builder.mul(pairs, _INT64(panel))))
                _prefetch_elements(builder, builder.gep(terms, [ahead]), 2 * PANEL, right[0])
                sums[panel::span] = _add_pairs(builder, sums[panel::span], lefts, index, terms)
            return sums

        for span in each_count(builder, panels, STREAMS, least=2):
            _emit_tiles(builder, outs, span, rows, pairs, cgutils.false_bit, partial(body, span))

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = zip((out, left, right), args, strict=False)
        call_apart(context, builder, emit, matrices, cgutils.unpack_tuple(builder, args[3]))

    return types.void(out, left, right, types.UniTuple(types.int64, 3)), lower


@intrinsic
def prefetch_panel(typing: Any, array: Any, index: Any) -> Lowered:
    """Start to fetch PANEL elements of a contiguous array's memory, from `index` on."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch_elements(builder, address(context, builder, array, *args), PANEL, array)

    return types.void(array, types.int64), lower


@numba.njit(inline="always")
def packed_index(matrix: Array, depth: int, term: int, column: int) -> int:
    """Where element [term, column] lies in a right-hand matrix of an even `depth`, panel by panel.

    In bfloat16 the two terms of a column are neighbours, as the processor's dot product wants them.
    In float32 all the first terms come first.
    """
    start = (column // PANEL * depth + term // 2 * 2) * PANEL
    if matrix.itemsize == 2:
        return start + column % PANEL * 2 + term % 2
    return start + term % 2 * PANEL + column % PANEL


@intrinsic
def widen_pairs(typing: Any, out: Any, weights: Any, pairs: Any) -> Lowered:
    """Copy `pairs` rows of packed weights as float32. The matrices are as for `multiply_pairs`."""

    def emit(builder: Any, matrices: list[Matrix], count: Any) -> None:
        with cgutils.for_range(builder, count) as loop:
            target = builder.bitcast(matrices[0](loop.index), _ROW.as_pointer())
            for term in range(2):
                values = _terms(builder, matrices[1](loop.index), term)
                builder.store(values, builder.gep(target, [_INT64(term)]), align=4)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call_apart(context, builder, emit, zip((out, weights), args, strict=False), [args[2]])

    return types.void(out, weights, types.int64), lower


def _emit_tiles(
    builder: Any, outs: Matrix, panels: int, rows: Any, pairs: Any, add: Any, body: _Body
) -> None:
    """A loop of its own for each number of rows."""
    for count in each_count(builder, rows, TILE_ROWS // panels):
        starts = [builder.bitcast(outs(_INT64(row)), _ROW.as_pointer()) for row in range(count)]
        targets = [builder.gep(row, [_INT64(panel)]) for row in starts for panel in range(panels)]
        cells = [cgutils.alloca_once(builder, _ROW) for _ in targets]
        for target, cell in zip(targets, cells, strict=True):
            builder.store(builder.select(add, builder.load(target, align=4), _ROW(None)), cell)
        with cgutils.for_range(builder, pairs) as loop:
            sums = body(loop.index, [builder.load(cell) for cell in cells])
            for total, cell in zip(sums, cells, strict=True):
                builder.store(total, cell)
        for target, cell in zip(targets, cells, strict=True):
            builder.store(builder.load(cell), target, align=4)


def _prefetch_elements(builder: Any, first: Any, count: int, array: Any) -> None:
    for offset in range(0, count, 512 // array.dtype.bitwidth):
        prefetch_line(builder, builder.gep(first, [_INT64(offset)]))


def _add_pairs(builder: Any, sums: list[Any], lefts: list[Any], index: Any, right: Any) -> Any:
    """Add to each row's sums of one panel the two terms at `right`, which are pair `index`."""
    first = builder.shl(index, _INT64(1))
    if MULTIPLIES_BFLOAT16 and lefts[0].type.pointee == right.type.pointee == ir.IntType(16):
        return _add_dot_products(builder, sums, lefts, first, right)
    for term in range(2):
        at = builder.add(first, _INT64(term))
        sums = _add_products(builder, sums, lefts, at, [_terms(builder, right, term)])
    return sums


def _add_products(builder: Any, sums: list[Any], lefts: list[Any], at: Any, factors: Any) -> Any:
    """`factors` has a vector for each panel, and `sums` one for each panel of each row."""

    def added(number: int, total: Any) -> Any:
        row, panel = divmod(number, len(factors))
        scalar = widen(builder, builder.load(builder.gep(lefts[row], [at])))
        term = broadcast(builder, scalar, PANEL)
        product = builder.fmul(term, factors[panel], flags=("contract",))
        return builder.fadd(total, product, flags=("contract",))

    return [added(*each) for each in enumerate(sums)]


def _terms(builder: Any, pointer: Any, term: int) -> Any:
    """The first or second terms of a row of packed weights, in float32."""
    if pointer.type.pointee == ir.IntType(16):
        # Kept for the second term, the pairs would push two sums out of AVX2's registers.
        words = builder.bitcast(opaque(builder, pointer) if term else pointer, _INT32.as_pointer())
        pairs = load_lanes(builder, words, PANEL)
        bits = builder.and_(pairs, _WORDS(-(2**16))) if term else builder.shl(pairs, _WORDS(16))
        return builder.bitcast(bits, _ROW)
    return load_lanes(builder, builder.gep(pointer, [_INT64(term * PANEL)]), PANEL)


def _add_dot_products(builder: Any, sums: list[Any], lefts: list[Any], at: Any, right: Any) -> Any:
    """AVX-512's VDPBF16PS, which adds two products to each of 16 sums."""
    half, pairs = ir.VectorType(_FLOAT, 16), ir.VectorType(_Bfloat16(), 32)
    kind = ir.FunctionType(half, [half, pairs, pairs])
    dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    factors = load_lanes(builder, builder.bitcast(right, _INT32.as_pointer()), PANEL)

    def part(vector: Any, first: int) -> Any:
        lanes = ir.VectorType(_INT32, 16)(list(range(first, first + 16)))
        return builder.shuffle_vector(vector, vector, lanes)

    def added(row: int, total: Any) -> Any:
        word = builder.bitcast(builder.gep(lefts[row], [at]), _INT32.as_pointer())
        pair = builder.bitcast(broadcast(builder, builder.load(word, align=2), 16), pairs)
        low, high = (
            builder.call(
                dot, [part(total, lane), builder.bitcast(part(factors, lane), pairs), pair]
            )
            for lane in (0, 16)
        )
        return builder.shuffle_vector(low, high, _WORDS(list(range(PANEL))))

    return [added(*each) for each in enumerate(sums)]


class _Bfloat16(ir.HalfType):  # type: ignore[misc]
    """LLVM's type, for which llvmlite has no class."""

    _instance_cache: Any = None

    def __new__(cls) -> "_Bfloat16":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"
