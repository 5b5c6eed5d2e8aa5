"""Puts a CPU model on the compiled kernels: whole layers where it can, else each of their parts."""

import ctypes
import logging
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from worker.model.cpu.experts import group_experts
from worker.model.cpu.gated_norms import fuse_gated_norms
from worker.model.cpu.kernels.simd import as_array, as_tensor, share_torch_threads
from worker.model.cpu.layer import CpuFusedLayer
from worker.model.cpu.parts import fuse_parts
from worker.model.cpu.smoothing import InputSquares
from worker.model.cpu.weights import Packer
from worker.model.forms import TOLERANCE
from worker.model.fusion import fuse_layers
from worker.model.lora.layers import AdaptedLayer

Linear = nn.Linear | Conv1D

_TYPICAL_ROWS = 64
_INT8_TOLERANCE = 0.1
# glibc's names for the settings of `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, stock: Linear, packer: Packer) -> None:
        """weight: [outputs, inputs]"""
        super().__init__()
        self._packed, self._operand = packer.pack(weight, stock.bias, layer=stock), packer.operand
        # Some families look here for the dtype and the device.
        self.weight = weight.new_empty(0)

    def forward(self, states: Tensor) -> Tensor:
        rows = as_array(states, self._operand).reshape(-1, states.shape[-1])
        out = self._packed.times(rows)
        return as_tensor(out.reshape(*states.shape[:-1], out.shape[1])).to(states.dtype)


class OneDnnLinear(nn.Module):
    """For Intel's matrix unit (AMX), which the kernels do not use."""

    def __init__(self, weight: Tensor, stock: Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = stock.bias
        self.weight = weight.new_empty(0)

    def forward(self, states: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            states, self._packed, self._bias, "none", [], ""
        )
        return out


def pack_model(
    model: PreTrainedModel,
    int8: bool,
    fuse: bool = True,
    stock: Collection[nn.Module] = (),
    inputs: InputSquares | None = None,
) -> int:
    """Change the model in place, but for `stock`. Give the number of layers that were fused."""
    share_torch_threads()
    dtype, fused = model.dtype, 0
    if dtype is torch.bfloat16 and not int8 and has_amx():
        _replace_linears(model, OneDnnLinear, stock)
    elif dtype in (torch.float32, torch.bfloat16):
        packer = Packer(dtype, int8, inputs)
        tolerance = _INT8_TOLERANCE if int8 else TOLERANCE[dtype]
        if fuse:
            fused = fuse_layers(model, partial(CpuFusedLayer, packer=packer), tolerance)
        for layer, following in pairwise(model.get_decoder().layers if fused else ()):
            if isinstance(layer, CpuFusedLayer) and isinstance(following, CpuFusedLayer):
                layer.passes_workspace = True
        group_experts(_changeable(model, stock), packer, tolerance)
        fuse_parts(_changeable(model, stock), packer)
        fuse_gated_norms(_changeable(model, stock), dtype)
        _replace_linears(model, partial(PackedLinear, packer=packer), stock)
    else:
        logging.getLogger(__name__).warning(
            "The model runs in plain torch, which is slow: the CPU kernels need --dtype float32 "
            "or bfloat16"
        )
    tune_allocator()
    return fused


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _changeable(model: nn.Module, stock: Collection[nn.Module]) -> list[nn.Module]:
    """No linear layer is among them, since the list would keep its stock weights alive."""
    adapted = [each for each in model.modules() if isinstance(each, AdaptedLayer)]
    # Such an update is added to the weight in its stock layout.
    kept = {*stock, *(each.base for each in adapted if each.weight_updates), *adapted}
    return [each for each in model.modules() if each not in kept and type(each) is not nn.Linear]


def _replace_linears(
    model: nn.Module,
    make: Callable[[Tensor, Linear], nn.Module],
    stock: Collection[nn.Module] = (),
) -> None:
    for parent in [module for module in model.modules() if list(module.children())]:
        if isinstance(parent, AdaptedLayer) and parent.weight_updates:
            continue  # Such an update is added to the weight in its stock layout.
        for name, child in list(parent.named_children()):
            # Exact types: a subclass may compute something else.
            if (type(child) is nn.Linear or type(child) is Conv1D) and child not in stock:
                weight = child.weight.T if type(child) is Conv1D else child.weight
                if weight.shape[1] % 2 == 0:
                    setattr(parent, name, make(weight.detach(), child))


def tune_allocator() -> None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # Not glibc.
        return
    # It would keep the old weights' memory, which is nearly a second copy of a small model,
    libc.malloc_trim(0)
    # and give back each step's, only to fault it in again page by page.
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**27)
