"""Lists for the next day: the trend, implicit ALS on decayed events, and their blend. Each is tuned on the last day."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd

from benchmarks.quality.baselines.events import EventMatrix, top_lists
from benchmarks.quality.measures import retrieval_ndcg
from benchmarks.quality.splits import hold_out_last_days

# It maps the events, some of their users and hyperparameters to those users' scores, [users, items].
Scores = Callable[..., np.ndarray]
Grid = dict[str, list[float]]

_TREND_GRID: Grid = {"trend_days": [0.125, 0.25, 0.5, 1, 2, 4, 8]}
_ALS_GRID: Grid = {
    "half_life_days": [0.5, 1, 2, 4, 8, 16, 32],
    "factors": [1, 2, 4, 8, 16, 32, 64],
    "regularization": [3, 10, 30, 100, 300, 1000, 3000],
    "alpha": [2.5, 5, 10, 20, 40, 80, 160],
}
_BLEND_GRID: Grid = {"trend_weight": [0, 0.1, 0.3, 1, 3, 10, 30]}


def trending(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    return _tune_and_recommend(train, test, _trend, _TREND_GRID)


def decayed_als(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    return _tune_and_recommend(train, test, partial(EventMatrix.als_scores, seed=seed), _ALS_GRID)


def als_with_trend(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """As our model does, it adds the log of an item's share of the trend to the affinity."""

    def scores(
        events: EventMatrix, users: np.ndarray, *, trend_days: float, trend_weight: float, **als: float
    ) -> np.ndarray:
        affinity = events.als_scores(users, seed=seed, **als)
        log_trend = np.log(_trend(events, users, trend_days=trend_days) + 1e-9)
        return affinity / (affinity.std() + 1e-12) + trend_weight * log_trend

    return _tune_and_recommend(train, test, scores, _BLEND_GRID | _TREND_GRID | _ALS_GRID)


def _trend(events: EventMatrix, users: np.ndarray, *, trend_days: float) -> np.ndarray:
    return np.tile(events.popularity(trend_days), (len(users), 1))


def _tune_and_recommend(train: pd.DataFrame, test: pd.DataFrame, scores: Scores, grid: Grid) -> pd.DataFrame:
    """Climb from the middle of the grid, by one step of one setting at a time, until no step does better."""
    fitting, validation = hold_out_last_days(train, 1)
    sizes = [len(values) for values in grid.values()]

    def scores_at(point: tuple[int, ...]) -> Scores:
        return partial(scores, **{name: grid[name][index] for name, index in zip(grid, point, strict=True)})

    @cache
    def validation_ndcg(point: tuple[int, ...]) -> float:
        return retrieval_ndcg(fitting, validation, _recommend(fitting, validation.userId, scores_at(point)))

    best, previous = tuple(size // 2 for size in sizes), None
    while best != previous:
        previous = best
        for axis, size in enumerate(sizes):
            steps = [index for index in (best[axis], best[axis] - 1, best[axis] + 1) if 0 <= index < size]
            best = max(((*best[:axis], index, *best[axis + 1 :]) for index in steps), key=validation_ndcg)
    return _recommend(train, test.userId, scores_at(best))


def _recommend(rows: pd.DataFrame, asked: pd.Series, scores: Scores) -> pd.DataFrame:
    events = EventMatrix(rows)
    users = np.flatnonzero(events.users.isin(asked))
    unseen_scores = np.where(events.counts()[users].toarray() > 0, -np.inf, scores(events, users))
    return top_lists(unseen_scores, events.users[users], events.items)


def trending_likes(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The most liked videos, with a half-life of two days, for every user."""
    likes, users = EventMatrix(train[train.event == "like"]), pd.Index(test.userId.unique())
    return top_lists(np.tile(likes.popularity(2), (len(users), 1)), users, likes.items)
