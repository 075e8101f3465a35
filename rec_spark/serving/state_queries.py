"""Turning a request's rows into queries, each with its user's events from the state and from the request."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.config.features import History
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import Columns, count_rows, numbers
from rec_spark.features.layout import NEW_EVENTS
from rec_spark.features.lists import flat_values, lists_of
from rec_spark.members.queries import Queries, UserEvents, events_in_state
from rec_spark.members.replay import BASKET, listed_events
from rec_spark.serving.recent_events import as_id_lists, as_seconds, extended
from rec_spark.serving.runtime import EVENT_KINDS, EVENTS
from rec_spark.state.state import State

HISTORY_KINDS = History.name_for("kind")
PAST_COLUMNS = (History.NAME, History.TIMES, HISTORY_KINDS)
"""These bring a user's whole past to a model that does not carry it."""


def queries_of(state: State, kinds: EventKinds, columns: Columns, *, network_as_of: int) -> Queries:
    """A network's history is as of the time `network_as_of`, so the state's later events are new to it."""
    count, user = count_rows(columns), state.settings.user
    rows, stored = state.events_of(columns.get(user, pa.nulls(count, pa.string())))
    past = events_in_state(state, kinds, rows, stored)
    if History.NAME in columns and not state.has_users:
        past = given_events(state, kinds, columns, History.NAME)
    is_later = stored["time"].to_numpy() > network_as_of
    new_events = lists_of(rows[is_later], stored["item"].filter(is_later).combine_chunks(), count)
    if EVENTS in columns:
        past = past.followed_by(given_events(state, kinds, columns, EVENTS))
        new_events = extended(new_events, as_id_lists(columns[EVENTS], EVENTS))
    basket = listed_events(state, as_id_lists(columns[BASKET], BASKET)) if BASKET in columns else None
    return Queries(state, kinds, count, past, {**columns, NEW_EVENTS: new_events}, basket)


def given_events(state: State, kinds: EventKinds, columns: Columns, name: str) -> UserEvents:
    """Return a request's `events` or its history. Without times they have just happened."""
    lists = as_id_lists(columns[name], name)
    rows, ids = flat_values(lists, pa.string())
    times, indices = np.full(len(rows), state.clock), np.zeros(len(rows), np.int64)
    if (given := _beside(columns, lists, EVENT_KINDS if name == EVENTS else HISTORY_KINDS, name)) is not None:
        indices = kind_indices(kinds, given)
    if name == History.NAME and (given := _beside(columns, lists, History.TIMES, name)) is not None:
        times = (1e6 * numbers(given, History.TIMES)).astype(np.int64)
    events = UserEvents(rows, state.items.positions_of(ids), times, indices, np.ones(len(rows)))
    return events.take(np.flatnonzero(events.items >= 0))


def kind_indices(kinds: EventKinds, given: pa.Array) -> np.ndarray:
    if not kinds.column:
        raise RecSparkError("The model knows no kinds of event. Train it with data.events.")
    names = pc.utf8_lower(pc.utf8_trim_whitespace(given))
    if unknown := sorted(set(names.to_pylist()) - set(kinds.names)):
        raise RecSparkError(f"The kinds of event are {listing(kinds.names)}, and not {unknown[0][:40]!r}.")
    return kinds.indices(names).astype(np.int64)


def _beside(columns: Columns, lists: pa.Array, name: str, items_name: str) -> pa.Array | None:
    """Return the flat values of a column that has one for each item of `lists`, as text."""
    if name not in columns or columns[name].null_count == len(lists):
        return None
    values = as_id_lists(as_seconds(columns[name], name), name)
    if not pc.list_value_length(values).equals(pc.list_value_length(lists)):
        raise RecSparkError(f"{name} must have one value for each item of {items_name}.")
    return values.flatten()
