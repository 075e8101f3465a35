"""The columns that a config requires of its sources."""

from dataclasses import dataclass
from typing import Literal

# An `id`, `ids`, `text` or `number` may be null in a row. A row with a null of any other kind cannot be used.
# A `part` is the name of a split.
Kind = Literal["id", "ids", "text", "number", "label", "binary", "amount", "step", "time", "part", "key"]
NUMBER_KINDS: tuple[Kind, ...] = ("number", "label", "binary", "amount", "step")


@dataclass(frozen=True)
class RequiredColumn:
    """A column that the config names, with the kind of value it must hold and the config key that names it."""

    name: str
    kind: Kind
    key: str


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def names_of(required_columns: list[RequiredColumn], *, kinds: tuple[Kind, ...] | None = None) -> list[str]:
    """Return the distinct names in order. With `kinds`, only the columns of those kinds are included."""
    names = [column.name for column in required_columns if kinds is None or column.kind in kinds]
    return list(dict.fromkeys(names))
