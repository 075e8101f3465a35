"""Choose the device that a served model runs on."""

import torch

from rec_spark.errors import RecSparkError


def torch_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and not torch.cuda.is_available():
        raise RecSparkError(f"The device is {name}, but torch finds no GPU where the model runs.")
    return torch.device(name)
