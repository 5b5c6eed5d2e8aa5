"""What the inner loops of the matrix products share, in writing themselves as LLVM IR."""

from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils

from worker.model.cpu.kernels.simd import address

FEATURES: str = numba.config.CPU_FEATURES
"""Of the processor that numba compiles for."""
if FEATURES is None:
    FEATURES = llvmlite.binding.get_host_cpu_features().flatten()

Matrix = Callable[[Any], Any]
"""Gives the address of a row."""

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def call_apart(
    context: Any, builder: Any, emit: Callable[..., None], matrices: Any, others: list[Any]
) -> None:
    """Put what `emit` writes in a function of its own, where it has every register to itself."""
    layouts = []
    for kind, value in matrices:
        array, first, stride = cgutils.unpack_tuple(builder, value)
        layouts += [address(context, builder, kind[0], array, first), stride]
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in (*layouts, *others)])
    function = ir.Function(builder.module, kind, builder.module.get_unique_name("tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = ir.IRBuilder(function.append_basic_block())

    def matrix(at: int) -> Matrix:
        return lambda row: inner.gep(function.args[at], [inner.mul(row, function.args[at + 1])])

    emit(inner, [matrix(at) for at in range(0, len(layouts), 2)], *function.args[len(layouts) :])
    inner.ret_void()
    builder.call(function, [*layouts, *others])


def row_addresses(builder: Any, matrix: Matrix, rows: int) -> list[Any]:
    """Opaque, or the inner loop would work each one out from the one before."""
    return [opaque(builder, matrix(_INT64(row))) for row in range(rows)]


def each_count(builder: Any, rows: Any, most: int, least: int = 1) -> Iterator[int]:
    """What the caller writes for each count in that range runs only if `rows` is that count."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in range(least, most + 1):
        case = builder.append_basic_block()
        switch.add_case(_INT64(count), case)
        builder.position_at_end(case)
        yield count
        builder.branch(done)
    builder.position_at_end(done)


def opaque(builder: Any, value: Any) -> Any:
    """The same value, but LLVM no longer knows where it came from."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def load_lanes(builder: Any, pointer: Any, count: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def broadcast(builder: Any, scalar: Any, count: int) -> Any:
    lane = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, _INT32(0))
    return builder.shuffle_vector(lane, lane, ir.VectorType(_INT32, count)(None))


def prefetch_line(builder: Any, pointer: Any) -> None:
    """For reading, into the second-level cache. An address that is not mapped does no harm."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    target = builder.bitcast(pointer, cgutils.voidptr_t)
    builder.call(function, [target, _INT32(0), _INT32(2), _INT32(1)])
