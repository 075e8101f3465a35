"""Tensors on the host from which a copy to a rank's GPU makes nothing wait."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty tensor, which is pinned if it is meant for a GPU."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype)
    # Pinning memory in the reader's thread would otherwise open a context on GPU 0.
    torch.cuda.set_device(device)
    return torch.empty(shape, dtype=dtype, pin_memory=True)


def pinned(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for name, array in arrays.items():
        tensors[name] = host_tensor(array.shape, getattr(torch, array.dtype.name), device)
        tensors[name].numpy()[...] = array
    return tensors
