"""Nested training state, such as a `state_dict`, stored as JSON and safetensors so that no pickle is needed."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from rec_spark import storage
from rec_spark.bundle.tensors import read_tensors, write_tensors
from rec_spark.errors import RecSparkError


def write_state(path: str, state: Mapping[str, Any]) -> None:
    """Write `path`.json and `path`.safetensors."""
    tensors: dict[str, Tensor] = {}
    structure = _encode(state, tensors, location="state")
    write_tensors(f"{path}.safetensors", tensors)
    with storage.atomic_write(f"{path}.json") as file:
        file.write(json.dumps(structure).encode())


def read_state(path: str) -> dict[str, Any]:
    return _decode(json.loads(storage.read_bytes(f"{path}.json")), read_tensors(f"{path}.safetensors"))


def has_state(path: str) -> bool:
    return storage.exists(f"{path}.json")


def _encode(value: Any, tensors: dict[str, Tensor], *, location: str) -> Any:
    """JSON has no tensors, no tuples and only text as keys, so each such value becomes an object with one tag."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = [
            [_encode(part, tensors, location=f"{location}[{key!r}]") for part in (key, item)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors, location=f"{location}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise RecSparkError(
        f"The checkpoint's {location} is a {type(value).__name__}, which cannot be stored without pickle. "
        "Use tensors, numbers, text, lists and dicts."
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "tuple" in value:
        return tuple(_decode(value["tuple"], tensors))
    return dict(_decode(value["dict"], tensors))
