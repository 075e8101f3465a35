"""Events as a matrix of users by items, from which the baselines make their lists."""

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse

from benchmarks.quality.measures import TOP
from benchmarks.quality.splits import DAY


class EventMatrix:
    def __init__(self, events: pd.DataFrame) -> None:
        self._events = events
        self.user_codes, self.users = pd.factorize(events.userId)
        self.item_codes, self.items = pd.factorize(events.movieId)

    def counts(self, half_life_days: float | None = None) -> sparse.csr_matrix:
        """Return [users, items]. With a half-life, an event counts half as much for each one of its age."""
        weights = np.ones(len(self._events))
        if half_life_days:
            ages = (self._events.timestamp.max() - self._events.timestamp).to_numpy() / DAY
            weights = 0.5 ** (ages / half_life_days)
        return sparse.csr_matrix((weights.astype(np.float32), (self.user_codes, self.item_codes)))

    def popularity(self, half_life_days: float | None = None) -> np.ndarray:
        return np.asarray(self.counts(half_life_days).sum(axis=0))[0]

    def als_scores(
        self, users: np.ndarray | slice, *, half_life_days: float, seed: int, **hyperparameters: float
    ) -> np.ndarray:
        model = AlternatingLeastSquares(**hyperparameters, num_threads=1, random_state=seed)
        model.fit(self.counts(half_life_days), show_progress=False)
        return model.user_factors[users] @ model.item_factors.T


def top_lists(scores: np.ndarray, users: pd.Index, items: pd.Index) -> pd.DataFrame:
    """Turn scores of the shape [users, items] into each user's best items."""
    best = np.argpartition(-scores, range(TOP), axis=1)[:, :TOP]
    slots = pd.MultiIndex.from_product([users, range(1, TOP + 1)], names=["userId", "rank"])
    return slots.to_frame(index=False).assign(movieId=items[best.ravel()])
