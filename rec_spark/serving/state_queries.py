"""Turning a request's rows into queries, each with its user's events from the state and from the request."""

import numpy as np
import pyarrow as pa

from rec_spark.config.features import History
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import Columns, count_rows, numbers
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import flat_values, lists_of
from rec_spark.members.queries import Queries, UserEvents, events_in_state
from rec_spark.members.replay import BASKET, listed_events
from rec_spark.serving.recent_events import as_id_lists, extended, kinds_of, values_beside
from rec_spark.serving.runtime import EVENTS
from rec_spark.state.state import State

HISTORY_KINDS = History.name_for("kind")
PAST_COLUMNS = (History.NAME, History.TIMES, HISTORY_KINDS)
"""These bring a user's whole past to a model that does not carry it."""


def queries_of(state: State, kinds: EventKinds, columns: Columns, *, network_as_of: int) -> Queries:
    """A network's history is as of the time `network_as_of`, so the state's later events are new to it."""
    count, user = count_rows(columns), state.settings.user
    rows, stored = state.events_in_any_spelling(columns.get(user, pa.nulls(count, pa.string())))
    past = events_in_state(state, kinds, rows, stored)
    if History.NAME in columns and not state.has_users:
        past = given_events(state, kinds, columns, History.NAME)
    if EVENTS in columns:
        past = past.followed_by(given_events(state, kinds, columns, EVENTS))
    later = dict(later_events(columns, kinds, rows, stored, stored["time"].to_numpy() > network_as_of))
    later[NEW_EVENTS] = later.pop(EVENTS)
    basket = listed_events(state, as_id_lists(columns[BASKET], BASKET)) if BASKET in columns else None
    return Queries(state, kinds, count, past, {**columns, **later}, basket)


def given_events(state: State, kinds: EventKinds, columns: Columns, name: str) -> UserEvents:
    """Return a request's `events` or its history. Without times they have just happened."""
    lists = as_id_lists(columns[name], name)
    rows, ids = flat_values(lists, pa.string())
    times = np.full(len(rows), state.clock)
    indices = kinds_of(columns, lists, kinds, (EVENT_KINDS if name == EVENTS else HISTORY_KINDS, name))
    if name == History.NAME and (given := values_beside(columns, lists, History.TIMES, name)) is not None:
        times = (1e6 * numbers(given, History.TIMES)).astype(np.int64)
    events = UserEvents(rows, state.items.positions_of(ids), times, indices, np.ones(len(rows)))
    return events.take(np.flatnonzero(events.items >= 0))


def later_events(
    columns: Columns, kinds: EventKinds, rows: np.ndarray, events: pa.Table, is_later: np.ndarray
) -> Columns:
    """Return `EVENTS`, and any `EVENT_KINDS`, with some of a state's events before those that the columns have."""
    count, events = count_rows(columns), events.filter(is_later).combine_chunks()
    own = as_id_lists(columns.get(EVENTS, pa.nulls(count)), EVENTS)
    lists = {EVENTS: extended(lists_of(rows[is_later], events["item"].combine_chunks(), count), own)}
    if kinds.column:
        names = pa.array(kinds.names)
        stored = lists_of(rows[is_later], names.take(kinds.indices(events["kind"].combine_chunks())), count)
        lists[EVENT_KINDS] = extended(stored, own, names.take(kinds_of(columns, own, kinds)))
    return lists
