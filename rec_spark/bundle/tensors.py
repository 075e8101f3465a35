"""Write and read dense weights and optimizer state as safetensors."""

import safetensors.torch
from torch import Tensor

from rec_spark import storage


def write_tensors(path: str, tensors: dict[str, Tensor]) -> None:
    # The tensors are cloned, since safetensors refuses those that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with storage.open_file(path, "wb") as file:
        file.write(safetensors.torch.save(copies))


def read_tensors(path: str) -> dict[str, Tensor]:
    return safetensors.torch.load(storage.read_bytes(path))
