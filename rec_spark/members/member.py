"""The interface of a model that makes lists. Shapes use B for the queries, and M for the items."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.features.keyed_store import TABLES_FILE, KeyedRows, KeyedStore, KeyedTable, KeyedTables, write_keyed_rows
from rec_spark.members.queries import Queries
from rec_spark.records import Record
from rec_spark.state.counting import StateSettings, hashes_of
from rec_spark.state.state import Items, State

Signals = dict[str, np.ndarray]
"""Arrays by name, each [B, M], [1, M] or [B, 1]."""
Value = TypeVar("Value")


class MemberSettings(Record):
    type: str
    half_life: int | None = None
    """In seconds. With None, old events count as much as new ones."""
    penalty: float = 0.0
    half_lives: tuple[int, ...] = ()
    """Those with which a counting member also counts, for a blend."""
    signal: str = "score"
    """The signal by which the member ranks when it is alone."""
    is_fixed: bool = False
    """Whether the config has chosen that signal, so that validation does not."""


class Member(ABC):
    """A member gives signals for every query and item. Alone it ranks by one of them, and a blend reads them all."""

    PENALTY = 0.0
    places_new_items = False

    def __init__(self, settings: MemberSettings, folder: str) -> None:
        """`folder` has what the member has fitted, if anything."""
        self.settings = settings
        self.folder = folder

    @abstractmethod
    def signals(self, queries: Queries, item_columns: "ItemColumns") -> Signals:
        """Return the signals. Those whose names start with `score` can each rank the items alone."""

    def signals_as_new(self, queries: Queries, item_columns: "ItemColumns") -> Signals:
        """Return the signals that each item would have if it had no events of its own."""
        return {}

    def similarities(self, state: State, positions: np.ndarray, item_columns: "ItemColumns") -> np.ndarray:
        """Return how like each item some items are: [B] -> [B, M]."""
        raise NotImplementedError


class ItemColumns:
    """Finds the items' features, in the first of some keyed stores that has a value."""

    def __init__(self, item: str, stores: Sequence[KeyedStore | None]) -> None:
        self.item = item
        self.stores = [store for store in stores if store]

    def of(self, ids: pa.Array, names: Sequence[str]) -> dict[str, pa.Array]:
        found = [store.joined_to({self.item: ids}, names) for store in self.stores]
        columns = {self.item: ids}
        for name in (name for name in names if name != self.item):
            arrays = [each[name] for each in found if name in each and each[name].null_count < len(ids)]
            columns[name] = (
                reduce(lambda first, second: pc.if_else(first.is_valid(), first, second.cast(first.type)), arrays)
                if arrays
                else pa.nulls(len(ids))
            )
        return columns


class PerItem(Generic[Value]):
    """Keeps a row of values for each item, and computes only those of the items that a state has gained."""

    def __init__(self, compute: Callable[[pa.Array, ItemColumns], Value], join: Callable[[list[Value]], Value]) -> None:
        self._compute, self._join = compute, join
        self._last: tuple[Items, ItemColumns, Value] | None = None

    def of(self, items: Items, item_columns: ItemColumns) -> Value:
        last = self._last
        if last and last[0] is items and last[1] is item_columns:
            return last[2]
        if last and last[1] is item_columns and last[0].ids.equals(items.ids[: len(last[0])]):
            new = items.ids[len(last[0]) :]
            values = self._join([last[2], self._compute(new, item_columns)]) if len(new) else last[2]
        else:
            values = self._compute(items.ids, item_columns)
        self._last = items, item_columns, values
        return values


def cosines(vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return [B, M], with -inf for an item that has no vector."""
    norms = np.linalg.norm(vectors, axis=1)
    units = vectors / np.maximum(norms, 1e-20)[:, None]
    return np.where((norms[positions, None] > 0) & (norms > 0), units[positions] @ units.T, -np.inf)


def write_item_table(folder: str, settings: StateSettings, ids: pa.Array, columns: Mapping[str, pa.Array]) -> None:
    """Store what a member has fitted of each item, where `forget` can find it."""
    verbatim = tuple({settings.item} & set(settings.verbatim))
    table = KeyedTable(name="items", key=(settings.item,), columns=tuple(columns), verbatim=verbatim, parts=(0,))
    rows = pa.record_batch([pa.array(hashes_of(ids)), ids, *columns.values()], ["hash", "key", *columns])
    write_keyed_rows(storage.join(folder, table.file_name(0)), rows)
    KeyedTables(tables=(table,)).write(storage.join(folder, TABLES_FILE))


def read_item_table(folder: str) -> KeyedRows:
    return KeyedRows(storage.local_copy(folder) / KeyedTable(name="items", key=(), columns=()).file_name(0))


def stored_positions(table: KeyedRows, ids: pa.Array) -> np.ndarray:
    """Return each item's row in a member's table, or -1."""
    positions = np.full(len(ids), -1)
    matches, found = table.find(hashes_of(ids))
    positions[matches] = found
    return positions
