"""A blend of members' signals: a weighted sum, and then a small ranker's correction of each query's best items.

Shapes use B for the queries, M for the items, N for pairs of the two, and F for the signals.
"""

from collections.abc import Sequence

import numpy as np

from rec_spark.members.kernels import best_positions, log_sum_exp
from rec_spark.members.member import Signals
from rec_spark.members.queries import Queries
from rec_spark.records import Record

SHORTLIST = 100
QUERY = "query"
"""Stands in for a member in the names of the signals that describe the query."""


class Blend(Record):
    signals: tuple[str, ...]
    """Each is a member's type, a dot and the signal's name."""
    weights: tuple[float, ...]
    hidden: tuple[tuple[float, ...], ...] = ()
    """The ranker's first layer: for each unit, a weight for each signal, and last its bias."""
    output: tuple[float, ...] = ()
    floors: dict[str, float] = {}
    """The lowest value that each of the trend's signals had in the fit. Weights say nothing of what lies below, so an
    item with a single event counts as the rarest and youngest item of the fit did."""

    @property
    def members(self) -> set[str]:
        return set(map(member_of, self.signals)) - {QUERY}

    def logits(self, signals: Signals, is_eligible: np.ndarray) -> np.ndarray:
        """Return [B, M], with -inf where an item is not eligible."""
        signals = signals | {name: np.maximum(signals[name], np.float32(floor)) for name, floor in self.floors.items()}
        logits = np.where(is_eligible, self.weighted_sum(signals, is_eligible.shape), np.float32(-np.inf))
        if not self.hidden or not logits.size:
            return logits
        at = np.arange(len(logits))[:, None], best_positions(logits, SHORTLIST)
        corrected = logits[at] + self.corrections(values_at(signals, self.signals, *at))
        # The ranker only moves probability within the shortlist.
        logits[at] = corrected + log_sum_exp(logits[at]) - log_sum_exp(corrected)
        return logits

    def weighted_sum(self, signals: Signals, shape: tuple[int, ...]) -> np.ndarray:
        shared, own = np.zeros((1, shape[1]), np.float32), np.zeros(shape, np.float32)
        for name, weight in zip(self.signals, self.weights, strict=True):
            if weight:
                total = shared if len(signals[name]) == 1 else own
                total += np.float32(weight) * signals[name]
        return np.add(own, shared, out=own)

    def corrections(self, values: np.ndarray) -> np.ndarray:
        """Return what the ranker adds to pairs of a shortlist: [..., F] -> [...]."""
        layer = np.array(self.hidden, np.float32)
        return np.maximum(values @ layer[:, :-1].T + layer[:, -1], 0) @ np.array(self.output, np.float32)


def member_of(signal: str) -> str:
    return signal.partition(".")[0]


def values_at(signals: Signals, names: Sequence[str], rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the named signals of some pairs, with the signals on a last axis."""
    values = np.empty((*np.broadcast_shapes(rows.shape, items.shape), len(names)), np.float32)
    for index, name in enumerate(names):
        signal = signals[name]
        values[..., index] = signal[rows if signal.shape[0] > 1 else 0, items if signal.shape[1] > 1 else 0]
    return values


def query_signals(queries: Queries) -> Signals:
    """Return how much each query has done, and how lately, by which a ranker weighs the members."""
    past, count = queries.past, queries.count
    events = np.bincount(past.rows, minlength=count)
    signals = {"events": np.log1p(events), "items": np.log1p(np.diff(queries.matrix(past).indptr))}
    if queries.state.settings.is_timed:
        oldest, newest = np.full(count, queries.state.clock), np.full(count, queries.state.clock)
        np.minimum.at(oldest, past.rows, past.times)
        newest[past.rows] = past.times
        is_first_of_time = np.diff(past.times, prepend=-1).astype(bool) | np.diff(past.rows, prepend=-1).astype(bool)
        signals["visits"] = np.log1p(np.bincount(past.rows, is_first_of_time, count))
        for name, times in (("absence", newest), ("tenure", oldest)):
            signals[name] = np.log1p(np.maximum(queries.state.clock - times, 0) / 3600e6)
    if queries.basket is not None:
        signals["basket"] = np.log1p(np.bincount(queries.basket.rows, minlength=count))
    return {f"{QUERY}.{name}": values[:, None].astype(np.float32) for name, values in signals.items()}
