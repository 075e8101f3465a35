"""Ranking the items by how often they have come right after the query's last one."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark.features.groups import best_within
from rec_spark.features.lists import flat_values, lists_of
from rec_spark.members.member import (
    ItemColumns,
    Member,
    MemberSettings,
    Signals,
    read_item_table,
    stored_positions,
    write_item_table,
)
from rec_spark.members.queries import Queries, UserEvents
from rec_spark.state.state import State

_MOST_SUCCESSORS = 500


def write_successors(folder: str, state: State, users: Iterable[UserEvents]) -> None:
    size = len(state.items)
    counts = sparse.csr_matrix((size, size), dtype=np.float32)
    for events in users:
        steps = np.flatnonzero(events.later_count > 0)
        counts += sparse.csr_matrix(
            (np.ones(len(steps), np.float32), (events.items[steps], events.items[steps + 1])), counts.shape
        )
    pairs = counts.tocoo()
    best = best_within(pairs.row, pairs.data, pairs.col, _MOST_SUCCESSORS)
    columns = {"next": pa.array(state.items.hashes[pairs.col[best]]), "count": pa.array(pairs.data[best])}
    lists = {name: lists_of(pairs.row[best], values, size) for name, values in columns.items()}
    write_item_table(folder, state.settings, state.items.ids, lists)


class AfterLastItem(Member):
    def __init__(self, settings: MemberSettings, folder: str) -> None:
        super().__init__(settings, folder)
        self._table = read_item_table(folder)

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        items, last = queries.state.items, queries.past.take(np.flatnonzero(queries.past.later_count == 0))
        stored = stored_positions(self._table, items.ids.take(last.items))
        found = self._table.rows.take(stored[stored >= 0])
        rows, hashes = flat_values(found["next"], pa.int64())
        following = items.positions_of_hashes(hashes.to_numpy())
        scores = np.zeros(queries.shape, np.float32)
        scores[last.rows[stored >= 0][rows], following] = np.log1p(found["count"].flatten().to_numpy()) * (
            following >= 0
        )
        return {"score": scores}
