"""Choose the device that a served model runs on, and copy its inputs there."""

import numpy as np
import torch

from rec_spark.errors import RecSparkError


def torch_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and not torch.cuda.is_available():
        raise RecSparkError(f"The device is {name}, but torch finds no GPU where the model runs.")
    return torch.device(name)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device. From pinned memory the host need not wait for a GPU to finish its earlier work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
