"""A step as bytes, for other ranks and stages. It is safetensors: nothing is ever unpickled."""

from dataclasses import fields

import safetensors.torch
import torch
from torch import Tensor

from worker.model.step import Step

_HIDDEN = "hidden"


def encode_step(step: Step, hidden: Tensor | None = None) -> bytes:
    tensors = {field.name: torch.tensor(getattr(step, field.name)) for field in fields(step)}
    if hidden is not None:
        tensors[_HIDDEN] = hidden.contiguous()
    return safetensors.torch.save(tensors)


def decode_step(data: bytes) -> tuple[Step, Tensor | None]:
    tensors = safetensors.torch.load(data)
    hidden = tensors.pop(_HIDDEN, None)
    adapter = int(tensors.pop("adapter"))
    return Step(adapter=adapter, **{name: value.numpy() for name, value in tensors.items()}), hidden
