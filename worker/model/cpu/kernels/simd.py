"""Scalar operations of the kernels, written as LLVM IR so that the loops around them vectorise.

bfloat16 tensors reach the kernels as arrays of uint16. All arithmetic is in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Lowered = tuple[Any, Callable[..., Any]]

REORDER = {"reassoc", "contract", "nsz", "arcp"}
"""The fast-math flags that let LLVM vectorise a sum. Infinities and NaNs keep their meaning."""

TOKENS_WORTH_THREADS = 8
"""One pass over fewer is done sooner than threads are started."""

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


def as_array(tensor: torch.Tensor, dtype: torch.dtype) -> Array:
    """The tensor in the form that the kernels take: its own memory, if that has the form."""
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        tensor = tensor.to(dtype).contiguous()
    return (tensor.view(torch.uint16) if dtype is torch.bfloat16 else tensor).numpy()


def as_tensor(array: Array) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """numpy makes a small array sooner than torch does, and asks for huge pages for a large one."""
    return np.empty(shape, np.uint16 if dtype is torch.bfloat16 else np.float32)


def aligned(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """`empty` on a cache line, so that no vector straddles two. It takes no memory until used."""
    memory = empty((math.prod(shape) + 64,), dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][: math.prod(shape)].reshape(shape)


def share_torch_threads() -> None:
    """Use torch's thread count: OpenMP rebuilds its thread pool whenever the count changes."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # Starting numba's threads has reset it.


def widen(builder: Any, value: Any) -> Any:
    """A float32 or bfloat16 value, or a vector of either, as float32."""
    bits, floats = _INT32, _FLOAT
    if isinstance(value.type, ir.VectorType):
        bits, floats = (ir.VectorType(each, value.type.count) for each in (bits, floats))
    if value.type == floats:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, bits), bits(16)), floats)


def narrow(builder: Any, value: Any) -> Any:
    """The reverse of `widen`. It rounds to the nearest even, as torch does."""
    word, half = _INT32, ir.IntType(16)
    if isinstance(value.type, ir.VectorType):
        word, half = (ir.VectorType(each, value.type.count) for each in (word, half))
    bits = builder.bitcast(value, word)
    odd = builder.and_(builder.lshr(bits, word(16)), word(1))
    rounded = builder.add(bits, builder.add(odd, word(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, word(16)), half)


def address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def is_float32(typing: Any, array: Any) -> Lowered:
    """Unlike `itemsize` it is a constant, so that no code is made for the branch not taken."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.boolean, array.dtype == types.float32)

    return types.boolean(array), lower


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Lowered:
    """Element `index` of a contiguous array's memory, as float32."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return widen(builder, builder.load(address(context, builder, array, *args)))

    return types.float32(array, types.int64), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Lowered:
    """The reverse of `load`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = narrow(builder, args[2]) if array.dtype == types.uint16 else args[2]
        builder.store(stored, address(context, builder, array, args[0], args[1]))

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
