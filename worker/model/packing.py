"""Puts a CPU model's weights into oneDNN's layout once, instead of at every multiplication."""

import ctypes

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.model.adapter_layers import AdaptedLayer

_TYPICAL_ROWS = 64


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """weight: [outputs, inputs]"""
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias
        # Some families look here for the dtype and the device.
        self.weight = weight.new_empty(0)

    def forward(self, states: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            states, self._packed, self._bias, "none", [], ""
        )
        return out


def pack_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace every plain linear layer, where oneDNN has kernels for this CPU and dtype."""
    if not torch.backends.mkldnn.is_available():
        return
    native_bfloat16 = dtype is torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype is not torch.float32 and not native_bfloat16:
        return
    for parent in [module for module in model.modules() if list(module.children())]:
        if isinstance(parent, AdaptedLayer) and parent.weight_updates:
            continue  # Such an update is added to the weight in its stock layout.
        for name, child in list(parent.named_children()):
            # Exact types: a subclass may compute something else.
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child.weight.detach(), child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, PackedLinear(child.weight.detach().T, child.bias))
    # glibc would keep the old weights' memory, which is nearly a second copy of a small model.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
