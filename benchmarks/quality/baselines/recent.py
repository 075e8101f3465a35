"""Lists for the next day: the trending items, and implicit ALS on decayed events. Both are tuned on the last day."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from sklearn.model_selection import ParameterGrid

from benchmarks.quality.measures import TOP, retrieval_ndcg
from benchmarks.quality.splits import hold_out_last_day

# It maps the [users, items] matrix of decayed events and some users' rows in it to those users' scores.
Scores = Callable[..., np.ndarray]


def trending(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    def scores(decayed: sparse.csr_matrix, users: np.ndarray) -> np.ndarray:
        return np.tile(np.asarray(decayed.sum(axis=0)), (len(users), 1))

    return _tune_and_recommend(train, test, scores, {"half_life_hours": [3, 6, 12, 24, 48, 96]})


def decayed_als(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    def scores(decayed: sparse.csr_matrix, users: np.ndarray, **hyperparameters: float) -> np.ndarray:
        model = AlternatingLeastSquares(**hyperparameters, num_threads=1, random_state=seed)
        model.fit(decayed, show_progress=False)
        return model.user_factors[users] @ model.item_factors.T

    grid = {"half_life_hours": [48, 192], "factors": [4, 16], "regularization": [30, 100], "alpha": [10, 40]}
    return _tune_and_recommend(train, test, scores, grid)


def _tune_and_recommend(train: pd.DataFrame, test: pd.DataFrame, scores: Scores, grid: dict[str, Any]) -> pd.DataFrame:
    fitting, validation = hold_out_last_day(train)

    def validation_ndcg(hyperparameters: dict[str, float]) -> float:
        return retrieval_ndcg(fitting, validation, _recommend(fitting, validation.userId, scores, **hyperparameters))

    return _recommend(train, test.userId, scores, **max(ParameterGrid(grid), key=validation_ndcg))


def _recommend(
    events: pd.DataFrame, asked: pd.Series, scores: Scores, *, half_life_hours: float, **hyperparameters: float
) -> pd.DataFrame:
    user_codes, users = pd.factorize(events.userId)
    item_codes, items = pd.factorize(events.movieId)
    ages = (events.timestamp.max() - events.timestamp) / 3600
    weights = (0.5 ** (ages / half_life_hours)).to_numpy(np.float32)
    decayed = sparse.csr_matrix((weights, (user_codes, item_codes)))
    rows = np.flatnonzero(users.isin(asked))
    unseen_scores = np.where(decayed[rows].toarray() > 0, -np.inf, scores(decayed, rows, **hyperparameters))
    top_items = np.argpartition(-unseen_scores, range(TOP), axis=1)[:, :TOP]
    slots = pd.MultiIndex.from_product([users[rows], range(1, TOP + 1)], names=["userId", "rank"])
    return slots.to_frame(index=False).assign(movieId=items[top_items.ravel()])
