"""Copies between the host and a device, for which the host does not wait.

An ordinary copy to or from a GPU waits for all the work queued there, which would keep the host
from preparing one step while another runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(
    values: np.ndarray | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """On a CPU, it shares an array's memory."""
    return staged(values, device, dtype).to(device, non_blocking=True)


def staged(
    values: np.ndarray | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """The values on the host, where the device can fetch them. torch keeps them until it has."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" and tensor.numel() else tensor


class Download:
    """Tensors on their way to the host, ahead of whatever is queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrival = None
        if tensors[0].is_cuda:
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()

    def lists(self) -> list[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]
