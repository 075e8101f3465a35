"""Replaying held-out events: each query sees the state as it was before its own step, as a served model would."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.fitted import Columns
from rec_spark.features.keys import id_text
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import flat_values, lists_of
from rec_spark.members.portfolio import eligible_items, queries_per_batch
from rec_spark.members.queries import Queries, UserEvents, events_in_state
from rec_spark.state.counting import hashes_of
from rec_spark.state.state import State

STEP = "_rec_spark_step"
"""The step of a held-out event, or of a query. The first is 1."""
WANTED = "_rec_spark_wanted"
GIVEN_ITEMS = "_rec_spark_given_items"
"""Items of the held-out events that a query has had, and that the state does not know to be its own."""
BASKET = "basket"


class ReplayedBatch(NamedTuple):
    queries: Queries
    is_eligible: np.ndarray

    @property
    def wanted(self) -> np.ndarray:
        """Return the mask [B, M]. A wanted item that the state has never had is not in it."""
        wanted, events = (
            np.zeros(self.queries.shape, bool),
            listed_events(self.queries.state, self.queries.columns[WANTED]),
        )
        wanted[events.rows, events.items] = True
        return wanted

    @property
    def wanted_counts(self) -> np.ndarray:
        return pc.list_value_length(self.queries.columns[WANTED]).to_numpy()

    @property
    def users(self) -> np.ndarray:
        """A hash of each query's user."""
        user = self.queries.state.settings.user
        return hashes_of(id_text(self.queries.columns[user], user).fill_null(""))


def listed_events(state: State, lists: pa.Array) -> UserEvents:
    """Return a list of items for each query as events of the target kind that have just happened."""
    rows, ids = flat_values(lists, pa.string())
    items, count = state.items.positions_of(ids), len(rows)
    events = UserEvents(rows, items, np.full(count, state.clock), np.zeros(count, np.int64), np.ones(count))
    return events.take(np.flatnonzero(items >= 0))


def replayed(state: State, queries: Columns) -> Iterator[ReplayedBatch]:
    """Yield the queries step by step. They have the user, `STEP`, and any of `GIVEN_ITEMS` and `BASKET`."""
    steps, kinds, size = queries[STEP].to_numpy(), state.settings.kinds, queries_per_batch(state)
    for step in np.unique(steps).tolist():
        state, of_step = state.through(step - 1), np.flatnonzero(steps == step)
        for indices in np.array_split(of_step, math.ceil(len(of_step) / size)):
            columns = {name: values.take(indices) for name, values in queries.items()}
            rows, events = state.events_of(columns[state.settings.user])
            past = events_in_state(state, kinds, rows, events)
            # A network's history is as of the start of the replay.
            is_later = events["step"].to_numpy() > 0
            columns[NEW_EVENTS] = lists_of(
                rows[is_later], events["item"].filter(is_later).combine_chunks(), len(indices)
            )
            if kinds.column:
                names = pa.array(kinds.names).take(kinds.indices(events["kind"].filter(is_later).combine_chunks()))
                columns[EVENT_KINDS] = lists_of(rows[is_later], names, len(indices))
            if GIVEN_ITEMS in columns:
                past = past.followed_by(listed_events(state, columns[GIVEN_ITEMS]))
            basket = listed_events(state, columns[BASKET]) if BASKET in columns else None
            batch = Queries(state, kinds, len(indices), past, columns, basket)
            yield ReplayedBatch(batch, eligible_items(batch, repeats=state.settings.repeats))
