"""The state of the past. `state.add(events)` equals the state that is built from all the events.

Its clock is its newest event. Shapes use M for the items, K for the kinds of event and H for the half-lives.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.ndimage import maximum_filter1d

from rec_spark.features.keys import canonical, id_text, other_spellings
from rec_spark.state.counting import (
    EVENTS,
    PAIRED_EVENTS,
    StateSettings,
    decay,
    distinct,
    hashes_of,
    item_counts,
    merged_counts,
    pair_counts,
    sort_keys,
    sums_of,
)
from rec_spark.state.segments import Segment, write_segment

# Each item is given this many imaginary recent events on average, in proportion to its share of all the events. So an
# item with no recent event keeps a share above zero, and a short half-life is not pure noise.
PRIOR_EVENTS_PER_ITEM = 0.5
MAX_ITEMS = 1_000_000
"""A process holds the counts of this many of a base's items: those with the most events."""


@dataclass(frozen=True, eq=False)
class Items:
    """Item ids as text. An item keeps its position as others are added."""

    ids: pa.Array
    is_verbatim: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def hashes(self) -> np.ndarray:
        return hashes_of(self.ids)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.hashes)

    def spelled(self, ids: pa.Array) -> pa.Array:
        text = id_text(ids, "An item")
        return text if self.is_verbatim else canonical(text)

    def positions_of(self, ids: pa.Array, *, is_exact: bool = False) -> np.ndarray:
        """Return each id's position, or -1. Unless `is_exact`, an unknown "7.0" is looked up as "7" too."""
        text = self.spelled(ids).fill_null("")
        positions = self.positions_of_hashes(hashes_of(text))
        if self.is_verbatim and not is_exact and len(unknown := np.flatnonzero(positions < 0)):
            for rows, respelled in other_spellings(text.take(unknown)):
                found = self.positions_of_hashes(hashes_of(respelled))
                positions[unknown[rows]] = np.maximum(positions[unknown[rows]], found)
        return positions

    def positions_of_hashes(self, hashes: np.ndarray) -> np.ndarray:
        return self._index.get_indexer(hashes)

    def extended(self, ids: pa.Array, *, is_exact: bool) -> "Items":
        unknown = np.flatnonzero(self.positions_of(ids, is_exact=is_exact) < 0)
        new = self.spelled(ids).take(unknown).drop_null().unique()
        return replace(self, ids=pa.concat_arrays([self.ids, new])) if len(new) else self


@dataclass(frozen=True, eq=False)
class State:
    """It never changes, so a request that holds one sees it whole."""

    segments: tuple[Segment, ...]
    items: Items
    sums: np.ndarray
    """[K, 1 + H, M]: each item's events as of the clock, with no decay and then with each half-life."""
    first: np.ndarray
    """[M]: the time of each item's first event, which is infinite if it has none."""
    event_count: int = 0
    clock: int = 0
    step: int = 0
    """In a replay, the last step whose events are known."""
    later: pa.Table | None = None
    """The counts of the later steps, in their order."""

    @classmethod
    def open(cls, folder: str) -> "State":
        base = Segment(folder)
        settings = base.settings
        items = Items(pa.array([], pa.string()), settings.item in settings.verbatim)
        sums = np.zeros((len(settings.kinds.names), 1 + len(settings.half_lives), 0))
        state = cls((base,), items, sums, np.empty(0))
        if not (shards := list(base.all_counts(most_items=MAX_ITEMS))):
            return state
        counts = pa.concat_tables(shards).sort_by("step").combine_chunks()
        return replace(state.with_items(counts["item"].combine_chunks(), is_exact=True), later=counts).through(0)

    @property
    def settings(self) -> StateSettings:
        return self.segments[0].settings

    @property
    def has_users(self) -> bool:
        return bool(self.segments[0].user_parts)

    @cached_property
    def is_known(self) -> np.ndarray:
        """[M]: whether each item has an event."""
        return np.isfinite(self.first)

    def add(self, events: pa.Table, folder: str) -> "State":
        """Write into `folder` an increment with those of the events that are new, and return the state with it.

        The work is in proportion to these events and their users' own.
        """
        settings = self.settings
        _, earlier = self.events_of(events["user"].combine_chunks().unique())
        both, origins = distinct(pa.concat_tables([earlier, events]), settings)
        is_new = origins >= earlier.num_rows
        if not is_new.any():
            return self
        new = both.filter(is_new)
        clock = max(self.clock, pc.max(new["time"]).as_py())
        counts, pairs = item_counts(new, settings), None
        if settings.has_pairs:
            is_near = maximum_filter1d(is_new.view(np.uint8), 2 * PAIRED_EVENTS + 1).view(bool)
            near = both.filter(is_near)
            pairs = pair_counts(near, settings, clock=clock, is_new=is_new[is_near])
            # The items of the earlier events have new pairs too, and so need a row.
            as_nothing = near.set_column(EVENTS.names.index("weight"), "weight", [np.zeros(len(near), np.float32)])
            rows = item_counts(as_nothing, settings)
            rows = rows.set_column(rows.column_names.index("events"), "events", [np.zeros(len(rows), np.int64)])
            counts = merged_counts(pa.concat_tables([counts, rows]), settings)
        return self.with_segment(write_segment(folder, settings, new, counts, pairs, clock=clock))

    def with_segment(self, segment: Segment) -> "State":
        counts = pa.concat_tables(segment.all_counts())
        state = self.with_items(counts["item"].combine_chunks(), is_exact=True)._with_counts(counts)
        return replace(state, segments=(*self.segments, segment))

    def with_items(self, ids: pa.Array, *, is_exact: bool = False) -> "State":
        """Give positions to some more items, which have no events."""
        items = self.items.extended(ids, is_exact=is_exact)
        if not (added := len(items) - len(self.items)):
            return self
        sums = np.pad(self.sums, ((0, 0), (0, 0), (0, added)))
        return replace(self, items=items, sums=sums, first=np.pad(self.first, (0, added), constant_values=np.inf))

    def through(self, step: int) -> "State":
        """Go forward in a replay, to the end of a step."""
        if self.later is None:
            return self
        end = int(np.searchsorted(self.later["step"].to_numpy(), step, side="right"))
        return replace(self._with_counts(self.later[:end]), step=step, later=self.later[end:])

    def counts(self, half_life: int | None) -> np.ndarray:
        """Return [K, M] with the half-life that is nearest to this one."""
        stored = self.settings.half_lives
        if half_life is None or not stored:
            return self.sums[:, 0]
        return self.sums[:, 1 + np.abs(np.log(np.array(stored) / half_life)).argmin()]

    def events_of(self, users: pa.Array) -> tuple[np.ndarray, pa.Table]:
        """Return the events of some users, and for each the index of its user. Each user's are in order."""
        rows, tables = zip(*(segment.events_of(users) for segment in self.segments), strict=True)
        indices, events = np.concatenate(rows), pa.concat_tables(tables).combine_chunks()
        if len(self.segments) > 1:
            order = np.lexsort([*sort_keys(events)[:0:-1], indices])
        else:
            order = np.flatnonzero(events["step"].to_numpy() <= self.step)
        return indices[order], events.take(order)

    def events_in_any_spelling(self, users: pa.Array) -> tuple[np.ndarray, pa.Table]:
        """Do as `events_of`, and look up a user who has no events as "7.0" also as "7", and the other way round."""
        rows, events = self.events_of(users)
        if self.settings.user in self.settings.verbatim and len(unknown := np.setdiff1d(np.arange(len(users)), rows)):
            for indices, respelled in other_spellings(id_text(users, "The user").take(unknown)):
                own_rows, own = self.events_of(respelled)
                rows, events = np.append(rows, unknown[indices][own_rows]), pa.concat_tables([events, own])
            order = np.argsort(rows, kind="stable")
            rows, events = rows[order], events.take(order).combine_chunks()
        return rows, events

    def pairs_of(self, positions: np.ndarray) -> sparse.csr_matrix:
        """Return how often each of some items has occurred near each item: [N] -> [N, M]."""
        shape, ids = (len(positions), len(self.items)), self.items.ids.take(positions)
        matrices = []
        for segment in self.segments:
            rows, hashes, steps, weights = segment.pairs_of(ids, clock=self.clock)
            others = self.items.positions_of_hashes(hashes)
            is_kept = (others >= 0) & (steps <= self.step)
            starts = np.searchsorted(rows[is_kept], np.arange(len(positions) + 1))
            matrices.append(sparse.csr_matrix((weights[is_kept], others[is_kept], starts), shape))
        return sum(matrices[1:], matrices[0])

    def _with_counts(self, counts: pa.Table) -> "State":
        if not counts.num_rows:
            return self
        settings, lasts = self.settings, counts["last"].to_numpy()
        clock = max(self.clock, int(lasts.max())) if self.event_count else int(lasts.max())
        half_lives = np.array([np.inf, *settings.half_lives])
        positions = self.items.positions_of_hashes(hashes_of(counts["item"]))
        sums, first = self.sums * decay(max(clock - self.clock, 0), half_lives)[:, None], self.first.copy()
        added = sums_of(counts, settings) * decay(clock - lasts[:, None], half_lives)
        np.add.at(sums.transpose(0, 2, 1), (settings.kinds.indices(counts["kind"].combine_chunks()), positions), added)
        np.minimum.at(first, positions, counts["first"].to_numpy())
        event_count = self.event_count + pc.sum(counts["events"]).as_py()
        return replace(self, sums=sums, first=first, event_count=event_count, clock=clock)


def trend_shares(state: State, worths: np.ndarray, half_life: int | None) -> np.ndarray:
    """Return each item's share of the events, [M]. One with no event has half the share of the rarest."""
    overall, recent = worths @ state.counts(None), worths @ state.counts(half_life)
    counts = recent + PRIOR_EVENTS_PER_ITEM * state.is_known.sum() / max(state.event_count, 1) * overall
    shares = counts / max(counts.sum(), 1e-300)
    return np.maximum(shares, shares.min(where=shares > 0, initial=1.0) / 2)
