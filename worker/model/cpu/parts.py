"""Fuses the RMS norms and gated MLPs of layers that cannot be fused whole.

Each module stays where it is and gets a forward of its own, since the code round it may look at
its class or its attributes.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from worker.model.cpu.kernels.rows import normalise
from worker.model.cpu.kernels.simd import Array, as_array, as_tensor, empty
from worker.model.cpu.weights import GATES, Packer
from worker.model.forms import GatedMlp, as_gated_mlp, as_rms_norm
from worker.model.fusion import joined


class PackedMlp:
    def __init__(self, mlp: GatedMlp, packer: Packer) -> None:
        self.gate_up = packer.pack(*joined(mlp.gate_up), gated=True, layer=mlp.gate_up[0])
        self.down = packer.pack(mlp.down.weight, mlp.down.bias, layer=mlp.down)
        self.mode, self._operand = GATES[mlp.activation], packer.operand

    def __call__(self, hidden_states: Tensor) -> Tensor:
        *tokens, size = hidden_states.shape
        states = as_array(hidden_states, self._operand).reshape(-1, size)
        inner = empty((len(states), self.gate_up.outputs), self._operand)
        self.gate_up.into(inner, states, self.mode)
        out = self.down.times(inner)
        return as_tensor(out.reshape(*tokens, out.shape[1])).to(hidden_states.dtype)


@torch.inference_mode()
def fuse_parts(modules: Iterable[nn.Module], packer: Packer) -> None:
    for module in modules:
        if mlp := as_gated_mlp(module):
            vars(module)["forward"] = PackedMlp(mlp, packer)
            for name, child in list(module.named_children()):
                if isinstance(child, nn.Linear):
                    delattr(module, name)
        elif norm := as_rms_norm(module, torch.device("cpu")):
            dtypes = [weight.dtype for weight in module.parameters()]
            # With a wider weight, some norms give its dtype and others that of their input.
            if dtypes in ([], [packer.dtype]):
                weight = as_array(norm.weight.detach(), torch.float32) if dtypes else None
                vars(module)["forward"] = partial(_normalised, weight, norm.epsilon)


def _normalised(weight: Array | None, epsilon: float, hidden_states: Tensor) -> Tensor:
    *_, size = shape = hidden_states.shape
    rows = as_array(hidden_states, hidden_states.dtype).reshape(-1, size)
    out = np.empty_like(rows)
    normalise(out, rows, np.ones(size, np.float32) if weight is None else weight, epsilon)
    return as_tensor(out.reshape(shape))
