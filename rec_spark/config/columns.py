"""The columns that a config asks of its sources."""

from dataclasses import dataclass
from typing import Literal

# An `id`, `ids`, `text` or `number` may be missing in a row. A row that lacks any other kind cannot be used.
Kind = Literal["id", "ids", "text", "number", "label", "binary", "amount", "step", "time", "part", "key"]
NUMBER_KINDS: tuple[Kind, ...] = ("number", "label", "binary", "amount", "step")


@dataclass(frozen=True)
class RequiredColumn:
    """A column that a key of the config names."""

    name: str
    kind: Kind
    key: str


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def names_of(required_columns: list[RequiredColumn], *, kinds: tuple[Kind, ...] | None = None) -> list[str]:
    return list(
        dict.fromkeys(required.name for required in required_columns if kinds is None or required.kind in kinds)
    )
