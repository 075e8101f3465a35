"""The sources of candidates that are members with weights. They read a query's own items, and hold no user."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from rec_spark.features.event_kinds import ONE_KIND
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.fitted_candidates import ITEM_STATE, TAKEN, TAKEN_WEIGHTS
from rec_spark.features.lists import flat_values
from rec_spark.members.member import ItemColumns
from rec_spark.members.portfolio import MEMBER_CLASSES, default_settings, member_folder, queries_per_batch
from rec_spark.members.queries import Queries, UserEvents
from rec_spark.members.replay import listed_events
from rec_spark.serving.items import SearchResults
from rec_spark.serving.list_maker import top_of
from rec_spark.state.state import State


class FittedSources:
    def __init__(self, folder: Path, kinds: Sequence[str]) -> None:
        self._state = State.open(str(folder / ITEM_STATE))
        self._item_columns = ItemColumns(self._state.settings.item, [self._state.segments[0].item_features])
        self._members = {
            kind: MEMBER_CLASSES[kind](default_settings(kind), member_folder(str(folder), kind)) for kind in kinds
        }

    def best(self, kind: str, profiles: Columns, top: int, seen: pa.Array | None) -> SearchResults:
        """Return each query's best items. One that the member knows nothing of gets none."""
        state, everyone, parts = self._state, self._queries(profiles), []
        starts = range(0, everyone.count, size := queries_per_batch(state))
        for start in starts:
            rows = np.arange(start, min(start + size, everyone.count))
            scores = self._members[kind].signals(everyone.take(rows), self._item_columns)["score"]
            is_eligible = (scores > scores.min(axis=1, keepdims=True)) & state.is_known
            if seen is not None:
                had = listed_events(state, seen.take(rows))
                is_eligible[had.rows, had.items] = False
            parts.append(top_of(np.where(is_eligible, scores, -np.inf), top, state.items))
        return SearchResults.joined(parts, starts)

    def _queries(self, profiles: Columns) -> Queries:
        state, count = self._state, count_rows(profiles)
        rows, ids = flat_values(profiles[TAKEN], pa.string())
        weights = flat_values(profiles[TAKEN_WEIGHTS], pa.float64())[1].to_numpy(zero_copy_only=False)
        # However long a query has been away, its heaviest item counts as one event at least.
        heaviest = np.full(count, np.finfo(float).tiny)
        np.maximum.at(heaviest, rows, weights)
        items, zeros = state.items.positions_of(ids), np.zeros(len(rows), np.int64)
        events = UserEvents(rows, items, zeros, zeros, weights / np.minimum(heaviest, 1)[rows])
        return Queries(state, ONE_KIND, count, events.take(np.flatnonzero(items >= 0)))
