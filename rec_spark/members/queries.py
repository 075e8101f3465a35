"""A batch of queries for lists, each with its earlier events.

Shapes use B for the queries, M for the items and E for the events.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import Columns
from rec_spark.features.groups import ranks_within
from rec_spark.state.counting import decay
from rec_spark.state.state import State


@dataclass(frozen=True, eq=False)
class UserEvents:
    """The events of a batch's queries, [E], by query and then oldest first."""

    rows: np.ndarray
    items: np.ndarray
    """Their positions in the state."""
    times: np.ndarray
    kinds: np.ndarray
    """Their places among the model's kinds, of which the target is 0."""
    weights: np.ndarray

    @classmethod
    def none(cls) -> "UserEvents":
        return cls(*(np.empty(0, dtype) for dtype in (np.int64, np.int64, np.int64, np.int64, float)))

    def take(self, indices: np.ndarray) -> "UserEvents":
        return UserEvents(*(values[indices] for values in self._arrays))

    def followed_by(self, later: "UserEvents") -> "UserEvents":
        both = UserEvents(*map(np.concatenate, zip(self._arrays, later._arrays, strict=True)))
        return both.take(np.argsort(both.rows, kind="stable"))

    def of_queries(self, queries: np.ndarray) -> "UserEvents":
        """Return the events of some queries, which may repeat, and are numbered again from 0."""
        starts, stops = (np.searchsorted(self.rows, queries, side) for side in ("left", "right"))
        rows = np.repeat(np.arange(len(queries)), stops - starts)
        return replace(self.take(starts[rows] + ranks_within(rows) - 1), rows=rows)

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.rows, self.items, self.times, self.kinds, self.weights

    @cached_property
    def later_count(self) -> np.ndarray:
        """How many of its query's events follow each event."""
        return np.searchsorted(self.rows, self.rows, side="right") - 1 - np.arange(len(self.rows))

    @cached_property
    def ages(self) -> np.ndarray:
        """How many microseconds each event is older than its query's newest."""
        return np.maximum(self.times[np.arange(len(self.rows)) + self.later_count] - self.times, 0)


@dataclass(frozen=True, eq=False)
class Queries:
    state: State
    kinds: EventKinds
    count: int
    past: UserEvents
    columns: Columns = field(default_factory=dict)
    """What a network reads of each query."""
    basket: UserEvents | None = None
    """The items that the lists are to go with, if they are not the past's."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, len(self.state.items)

    @property
    def seeds(self) -> UserEvents:
        return self.past if self.basket is None else self.basket

    @property
    def has_seeds(self) -> np.ndarray:
        return np.bincount(self.seeds.rows, minlength=self.count) > 0

    def matrix(self, events: UserEvents, factors: np.ndarray | float = 1.0) -> sparse.csr_matrix:
        """Return [B, M], in which each event adds its weight, times its kind's and its own factor."""
        values = (events.weights * self.kinds.worths[events.kinds] * factors).astype(np.float32)
        matrix = sparse.csr_matrix((values, (events.rows, events.items)), self.shape)
        matrix.eliminate_zeros()
        return matrix

    def seed_matrix(self, half_life: int | None, *, newest: int | None = None) -> sparse.csr_matrix:
        """Return the seeds, or the `newest` of each query's, decayed to its last. Repeats count less and less."""
        seeds = self.seeds
        factors = decay(seeds.ages, half_life) * (seeds.later_count < (newest or np.inf))
        return damped(self.matrix(seeds, factors))

    def take(self, queries: np.ndarray) -> "Queries":
        return replace(
            self,
            count=len(queries),
            past=self.past.of_queries(queries),
            columns={name: values.take(queries) for name, values in self.columns.items()},
            basket=None if self.basket is None else self.basket.of_queries(queries),
        )


def damped(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return the logarithm that leaves one event at 1."""
    return counts.log1p() * (1 / math.log(2))


def events_in_state(state: State, kinds: EventKinds, rows: np.ndarray, events: pa.Table) -> UserEvents:
    """Return some rows of `EVENTS`, without those whose item the state does not have."""
    items = state.items.positions_of(events["item"].combine_chunks())
    indices = kinds.indices(events["kind"].combine_chunks()).astype(np.int64)
    found = UserEvents(rows, items, events["time"].to_numpy(), indices, events["weight"].to_numpy().astype(float))
    return found.take(np.flatnonzero(items >= 0))
