"""Small states, built in this process from a frame of `user`, `item` and `second`."""

import uuid

import pyarrow as pa

from rec_spark.members.queries import Queries, events_in_state
from rec_spark.state.counting import EVENTS, StateSettings, distinct, item_counts, pair_counts
from rec_spark.state.segments import write_segment
from rec_spark.state.state import State

SETTINGS = StateSettings(user="user", item="item", is_timed=True, half_lives=(100,), has_pairs=True, pair_half_life=500)


def events_of(rows):
    rows = rows.assign(
        **{name: value for name, value in {"kind": "", "weight": 1.0, "step": 0}.items() if name not in rows}
    )
    rows = rows.assign(user=rows.user.astype(str), item=rows.item.astype(str), time=rows.second * 10**6)
    return pa.Table.from_pandas(rows[EVENTS.names], EVENTS, preserve_index=False).replace_schema_metadata()


def state_of(rows, folder, settings=SETTINGS):
    events, _ = distinct(events_of(rows), settings)
    clock, folder = int(rows.second.max()) * 10**6, str(folder / uuid.uuid4().hex[:12])
    pairs = pair_counts(events, settings, clock=clock)
    write_segment(folder, settings, events, item_counts(events, settings), pairs, clock=clock)
    return State.open(folder)


def queries_of(state, users):
    kinds, ids = state.settings.kinds, pa.array(list(map(str, users)))
    return Queries(state, kinds, len(ids), events_in_state(state, kinds, *state.events_of(ids)))


def positions_of(state, items):
    return state.items.positions_of(pa.array(list(map(str, items))))
