"""The columns that a config requires of its sources."""

from dataclasses import dataclass
from typing import Literal

# An `id`, `ids`, `text`, `vector` or `number` may be null in a row. A row with a null of another kind is unusable.
# A `part` is the name of a split.
# A `label` is any number. Among several labels, each may be missing, and is then of a kind in `OPTIONAL_KINDS`.
Kind = Literal[
    "id", "ids", "text", "vector", "number", "label", "binary", "amount", "step", "time", "part", "key",
    "optional_label", "optional_binary", "order",
]  # fmt: skip
OPTIONAL_KINDS: dict[Kind, Kind] = {"optional_label": "label", "optional_binary": "binary"}
NUMBER_KINDS: tuple[Kind, ...] = ("number", "label", "binary", "amount", "step", "order", *OPTIONAL_KINDS)
ORDER_BITS = 42
"""An `order` is a whole number of at most this many bits, which is enough for milliseconds since 1970."""


@dataclass(frozen=True)
class RequiredColumn:
    """A column that the config names, with the kind of value it must hold and the config key that names it."""

    name: str
    kind: Kind
    key: str


@dataclass(frozen=True)
class VectorColumn(RequiredColumn):
    length: int | None = None


@dataclass(frozen=True)
class Condition(RequiredColumn):
    """A column that no source has, and that an SQL condition computes."""

    sql: str


MEETS_HISTORY_CONDITION = "_rec_spark_in_history"


def history_condition(sql: str | None) -> list[RequiredColumn]:
    return [Condition(MEETS_HISTORY_CONDITION, "id", "features.history.where", sql)] if sql else []


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def names_of(required_columns: list[RequiredColumn], *, kinds: tuple[Kind, ...] | None = None) -> list[str]:
    """Return the distinct names in order. With `kinds`, only the columns of those kinds are included."""
    names = [column.name for column in required_columns if kinds is None or column.kind in kinds]
    return list(dict.fromkeys(names))
