"""Each user's best unseen items by popularity, implicit ALS and EASE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from sklearn.model_selection import ParameterGrid

from benchmarks.quality.baselines.events import top_lists
from benchmarks.quality.measures import retrieval_ndcg
from benchmarks.quality.splits import hold_out

VALIDATION_SHARE = 0.1


def popularity(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    return _recommend(train, lambda seen: np.tile(seen.sum(axis=0), (seen.shape[0], 1)))


def implicit_als(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    def scores(seen: sparse.csr_matrix, **hyperparameters: float) -> np.ndarray:
        model = AlternatingLeastSquares(**hyperparameters, num_threads=1, random_state=seed)
        model.fit(seen, show_progress=False)
        return model.user_factors @ model.item_factors.T

    grid = {"factors": [32, 64], "regularization": [15, 30, 60], "alpha": [1.5, 3, 6]}
    return _tune_and_recommend(train, scores, grid, seed=seed)


def ease(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Steck's item-to-item linear model (2019). It has a closed form, so NumPy is all the library that it needs."""

    def scores(seen: sparse.csr_matrix, *, penalty: float) -> np.ndarray:
        precision = np.linalg.inv((seen.T @ seen).toarray() + penalty * np.eye(seen.shape[1]))
        weights = -precision / precision.diagonal()
        np.fill_diagonal(weights, 0)
        return seen @ weights

    return _tune_and_recommend(train, scores, {"penalty": [100, 200, 400, 800, 1600]}, seed=seed)


def _tune_and_recommend(
    train: pd.DataFrame, scores: Callable[..., np.ndarray], grid: dict[str, Any], *, seed: int
) -> pd.DataFrame:
    fitting, validation = hold_out(train, share=VALIDATION_SHARE, seed=seed)

    def validation_ndcg(hyperparameters: dict[str, float]) -> float:
        return retrieval_ndcg(fitting, validation, _recommend(fitting, partial(scores, **hyperparameters)))

    best = max(ParameterGrid(grid), key=validation_ndcg)
    return _recommend(train, partial(scores, **best))


def _recommend(events: pd.DataFrame, scores: Callable[[sparse.csr_matrix], np.ndarray]) -> pd.DataFrame:
    """`scores` maps the [users, items] matrix of who has seen what to a dense one of the same shape."""
    user_codes, users = pd.factorize(events.userId)
    item_codes, items = pd.factorize(events.movieId)
    seen = np.zeros((len(users), len(items)), dtype=np.float32)
    seen[user_codes, item_codes] = 1
    unseen_scores = np.where(seen, -np.inf, scores(sparse.csr_matrix(seen)))
    return top_lists(unseen_scores, users, items)
