"""The members that only count. They fit nothing, so all that they know follows the state as it takes events."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark.members.kernels import standardized
from rec_spark.members.member import ItemColumns, Member, MemberSettings, Signals
from rec_spark.members.queries import Queries
from rec_spark.state.counting import PAIRED_EVENTS, decay
from rec_spark.state.segments import Segment
from rec_spark.state.state import State, trend_shares

_MOST_SEEDS = 100
# A rare item's pairs say little. It counts as if it had this many more, with no item in particular.
_SHRINKAGE = 200
_MICROS_PER_MINUTE = 60e6
_LONGEST_ABSENCE = 1000 * 86_400e6


class Trending(Member):
    """Ranks the items by their recent events, the same for every query."""

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        state, settings, kinds = queries.state, self.settings, queries.kinds
        # The state may have been built for a later version of the model, with other kinds.
        names = pa.array(state.settings.kinds.names)
        slots = np.eye(len(kinds.names))[kinds.indices(names)]
        signals = {
            score_name(half_life): np.log(trend_shares(state, slots @ kinds.worths, half_life))
            for half_life in _half_lives(settings)
        }
        for index, name in enumerate(kinds.names if len(kinds.names) > 1 else ()):
            for label, half_life in (("all", None), ("recent", settings.half_life)):
                signals[f"{label}_{name}"] = np.log(trend_shares(state, slots[:, index], half_life))
        if settings.half_lives:
            signals["age"] = np.log1p(np.maximum(state.clock - state.first, 0) / _MICROS_PER_MINUTE)
        return {name: values[None].astype(np.float32) for name, values in signals.items()}


class Repeats(Member):
    """Ranks a query's own earlier items by how often and how lately it has had them."""

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        past, kinds = queries.past, queries.kinds
        ages = np.maximum(queries.state.clock - past.times, 0)
        matrices = {score_name(each): queries.matrix(past, decay(ages, each)) for each in _half_lives(self.settings)}
        counted = replace(queries, kinds=kinds.model_copy(update={"weights": dict.fromkeys(kinds.names, 1.0)}))
        for index, name in enumerate(kinds.names if len(kinds.names) > 1 else ()):
            matrices[f"all_{name}"] = counted.matrix(past, past.kinds == index)
        signals = {name: matrix.log1p().toarray() for name, matrix in matrices.items()}
        if not queries.state.settings.is_timed:
            signals["any"] = np.sign(signals[score_name(None)])
        else:
            # An event's visit is counted from the query's latest.
            is_last_of_visit = (np.diff(past.times, append=-1) != 0) | (past.later_count == 0)
            visits = np.cumsum(is_last_of_visit) - is_last_of_visit
            later_visits = visits[np.arange(len(visits)) + past.later_count] - visits
            visit_counts = np.bincount(past.rows, is_last_of_visit, queries.count)
            signals["share"] = queries.matrix(past, 1 / (visit_counts[past.rows] + 1)).sqrt().toarray()
            # The logarithm of the time since the latest event tells an hour from a day, as it does a month from a year.
            freshness = np.maximum(np.log(_LONGEST_ABSENCE / (ages + 60 * _MICROS_PER_MINUTE)), 0)
            for index, name in enumerate(kinds.names):
                latest, is_own = np.zeros(queries.shape, np.float32), past.kinds == index
                np.maximum.at(latest, (past.rows[is_own], past.items[is_own]), freshness[is_own].astype(np.float32))
                signals[f"latest_{name}"], signals[f"any_{name}"] = latest, np.sign(latest)
            signals["score_lately"] = queries.matrix(past, 0.8**later_visits).log1p().toarray()
        return signals


class Neighbours(Member):
    """Ranks the items by how often they have occurred near the query's items, among the events of all users."""

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        state, seeds = queries.state, queries.seeds
        own = queries.seed_matrix(self.settings.half_life, newest=_MOST_SEEDS)
        positions = np.unique(own.indices)
        pairs = self._pairs(state, positions)
        totals = np.asarray(pairs.sum(axis=1)).ravel()
        near = pairs.astype(np.float32)
        near.data /= np.repeat(totals + _SHRINKAGE, np.diff(near.indptr)).astype(np.float32)
        likelihoods = product(own[:, positions], near)
        worths, half_life = state.settings.kinds.worths, state.settings.pair_half_life
        popularity = trend_shares(state, worths, half_life).astype(np.float32)
        signals = {"score": likelihoods, "score_damped": likelihoods / np.sqrt(popularity)}
        if state.settings.is_timed and queries.basket is None:
            latest = queries.matrix(seeds, 0.5**seeds.later_count * (seeds.later_count < 8))
            signals["score_latest"] = product(latest[:, positions], near)
        return {name: standardized(values, state.is_known) for name, values in signals.items()}

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        counts = 2 * PAIRED_EVENTS * (state.settings.kinds.worths @ state.counts(state.settings.pair_half_life))
        pairs = state.pairs_of(positions).toarray()
        return np.where(pairs > 0, pairs / (np.sqrt(counts[positions, None] * counts) + _SHRINKAGE), -np.inf)

    def _pairs(self, state: State, positions: np.ndarray) -> sparse.csr_matrix:
        return state.pairs_of(positions)


class BoughtTogether(Neighbours):
    """Its pairs are those within baskets, which training has counted as if each basket were a user."""

    def __init__(self, settings: MemberSettings, folder: str) -> None:
        super().__init__(settings, folder)
        self._baskets = Segment(folder)

    def _pairs(self, state: State, positions: np.ndarray) -> sparse.csr_matrix:
        return replace(state, segments=(self._baskets,), step=0, clock=self._baskets.clock).pairs_of(positions)


def product(left: sparse.csr_matrix, right: sparse.csr_matrix) -> np.ndarray:
    """Multiply two sparse matrices. If the right one is small enough to be dense, that is several times as quick."""
    return left @ right.toarray() if math.prod(right.shape) <= 2**25 and left.shape[0] > 8 else (left @ right).toarray()


def _half_lives(settings: MemberSettings) -> list[int | None]:
    return list(dict.fromkeys([None, settings.half_life, *settings.half_lives]))


def score_name(half_life: int | None) -> str:
    return f"score_{half_life}s" if half_life else "score"
