"""How much each user will take, and what again, which makes scores comparable between users.

Both are fitted at several cut-offs, since one period shows mostly which of the busiest users happened to come.
Shapes use B for the queries, M for the items, N for the pairs of a query and an item of its own, and F for signals.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rec_spark.members.blend import query_signals
from rec_spark.members.queries import Queries, UserEvents, events_in_state
from rec_spark.records import Record
from rec_spark.state.counting import decay
from rec_spark.state.state import State

_CUTOFFS = 8
# These are shares of the time that the events span.
_HALF_LIVES = (1 / 32, 1 / 8, 1 / 2)
_SHORTEST_HORIZON = 1 / 100
_MOST_EVENTS = 500_000
_FEWEST_REPEATS = 50


class Activity(Record):
    half_lives: tuple[float, ...] = ()
    rate: tuple[float, ...] = ()
    """A Poisson regression of the number of items that a user takes. Without it, that is the number so far."""
    lowest_rate: float = 0.0
    """The lowest log rate among the fitted users. It is given to one with no events, as the fit has seen none such."""
    repeat: tuple[float, ...] = ()
    """A logistic regression of whether a user takes an item that they have met. The last number is the intercept."""

    def log_rates(self, queries: Queries, log_probabilities: np.ndarray) -> np.ndarray:
        """Turn each item's share of a query's next items into the rate at which the query takes it: [B, M]."""
        if not self.rate:
            return log_probabilities + query_signals(queries)["query.items"]
        of_users = self._user_signals(queries)
        activity = np.where(queries.has_seeds, of_users @ self.rate[:-1] + self.rate[-1], self.lowest_rate)
        rates = log_probabilities + activity[:, None]
        if self.repeat:
            at, values = self._pair_signals(queries, of_users)
            rates[at] = (rates[at] + np.log(np.logaddexp(0, values @ self.repeat[:-1] + self.repeat[-1]))) / 2
        return rates

    @classmethod
    def fit(cls, state: State, users: pa.Array, *, every: int) -> "Activity":
        """Fit on some users of a state that has held-out steps. The rates are for `every` seconds."""
        from sklearn.linear_model import LogisticRegression, PoissonRegressor

        rows, table = replace(state, step=2**30).events_of(users)
        kept = np.flatnonzero(rows <= rows[:_MOST_EVENTS].max(initial=0))
        table = table.take(kept)
        is_held_out = table["step"].to_numpy()[state.items.positions_of(table["item"].combine_chunks()) >= 0] > 0
        events = events_in_state(state, state.settings.kinds, rows[kept], table)
        span = float(np.ptp(np.quantile(events.times, [0.01, 1]))) / 1e6 if len(events.rows) else 0.0
        unfitted = cls(half_lives=tuple(span * share for share in _HALF_LIVES if span))
        of_users, counts, of_pairs, repeats = [], [], [], []
        for queries, later in _cutoffs(state, events, is_held_out, span, max(every, span * _SHORTEST_HORIZON)):
            taken, is_known = queries.matrix(later, later.kinds == 0), np.unique(queries.past.rows)
            signals = unfitted._user_signals(queries)
            at, values = unfitted._pair_signals(queries, signals)
            of_users.append(signals[is_known])
            counts.append(np.diff(taken.indptr)[is_known])
            of_pairs.append(values)
            repeats.append(np.asarray(taken[at]).ravel() > 0)
        if not any(each.any() for each in counts):
            return cls()
        poisson = PoissonRegressor(alpha=1e-3 * np.concatenate(counts).mean(), solver="newton-cholesky")
        poisson.fit(np.concatenate(of_users), np.concatenate(counts))
        fitted = {
            "rate": (*poisson.coef_.tolist(), float(poisson.intercept_)),
            "lowest_rate": float((np.concatenate(of_users) @ poisson.coef_).min() + poisson.intercept_),
        }
        if np.bincount(np.concatenate(repeats), minlength=2).min() >= _FEWEST_REPEATS:
            logistic = LogisticRegression(solver="newton-cholesky").fit(
                np.concatenate(of_pairs), np.concatenate(repeats)
            )
            fitted["repeat"] = (*logistic.coef_[0].tolist(), float(logistic.intercept_[0]))
        return unfitted.model_copy(update=fitted)

    def _user_signals(self, queries: Queries) -> np.ndarray:
        """Return [B, F]: `query_signals`, and the decayed numbers of events and of visits."""
        past = queries.past
        starts_visit = np.diff(past.times, prepend=-1).astype(bool) | np.diff(past.rows, prepend=-1).astype(bool)
        totals = [
            np.bincount(past.rows, each * is_counted, queries.count)
            for each in self._decayed(queries)
            for is_counted in (True, starts_visit)
        ]
        return np.column_stack([*query_signals(queries).values(), *np.log1p(totals)])

    def _pair_signals(self, queries: Queries, of_users: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Return the pairs' places in [B, M], and [N, F]: their decayed events and ages, and their users' signals."""
        past, item_count = queries.past, queries.shape[1]
        cells, firsts, pairs = np.unique(past.rows * item_count + past.items, return_index=True, return_inverse=True)
        ages = np.maximum(queries.state.clock - past.times, 0) / 3600e6
        latest = ages[firsts]
        np.minimum.at(latest, pairs, ages)
        totals = [np.bincount(pairs, each, len(cells)) for each in self._decayed(queries)]
        rows, items = np.divmod(cells, item_count)
        return (rows, items), np.column_stack([*np.log1p([*totals, latest, ages[firsts]]), of_users[rows]])

    def _decayed(self, queries: Queries) -> list[np.ndarray]:
        """Return what each event counts under each half-life. The target's are apart from the other kinds'."""
        past, ages = queries.past, np.maximum(queries.state.clock - queries.past.times, 0)
        groups = [
            past.kinds == 0,
            *([queries.kinds.worths[past.kinds] * (past.kinds > 0)] * bool(queries.kinds.column)),
        ]
        return [decay(ages, half_life) * group for half_life in (None, *self.half_lives) for group in groups]


def _cutoffs(
    state: State, events: UserEvents, is_held_out: np.ndarray, span: float, horizon: float
) -> Iterator[tuple[Queries, UserEvents]]:
    """Yield the users as they were at some times in the later part of the log, with the events that followed."""
    stride, newest = max(horizon, span / 2 / _CUTOFFS), events.times.max(initial=0)
    before_end = [each for each in horizon + stride * np.arange(_CUTOFFS) if each < 0.6 * span]
    moments = [
        (clock, events.times <= clock, (events.times > clock) & (events.times <= clock + horizon * 1e6))
        for clock in (int(newest - each * 1e6) for each in before_end)
    ]
    for clock, is_past, is_later in moments or [(state.clock, ~is_held_out, is_held_out)]:
        if is_past.any():
            past, later = events.take(np.flatnonzero(is_past)), events.take(np.flatnonzero(is_later))
            yield Queries(replace(state, clock=clock), state.settings.kinds, int(events.rows[-1]) + 1, past), later
