"""Scores for an unknown user's items, which follow the items' popularity and lie on the scale of the model's logits."""

from collections.abc import Sequence

import numpy as np

from rec_spark.serving.items import ItemShard

# Where the model sees no merit in popularity, the scores must still fall with the rank.
_LEAST_SLOPE = 0.01


class PopularityScale:
    """The least-squares line from an item's log share to the logit that the model gives it for a query.

    Items count by their shares. A logit is a dot product, so one pass over the catalogue serves every query.
    Shapes use R for results and D for a vector's width.
    """

    def __init__(self, parts: Sequence[ItemShard]) -> None:
        rarest = min(float(part.shares.min(where=part.shares > 0, initial=1)) for part in parts)
        # An item with no training rows counts as half as popular as the rarest that has some.
        self._least_share = rarest / 2
        moments, vector_sums = np.zeros(3), np.zeros((2, parts[0].vectors.shape[1]))
        for part in parts:
            logs = self._log_shares(part.shares)
            terms = np.exp(logs) * np.stack([np.ones_like(logs), logs, logs**2])
            moments += terms.sum(axis=1)
            vector_sums += np.einsum("km,md->kd", terms[:2], part.vectors)
        _, self._mean_log, mean_square = moments / moments[0]
        self._mean_vector, mean_product = vector_sums / moments[0]
        variance = mean_square - self._mean_log**2
        self._slope_vector = np.zeros_like(self._mean_vector)
        if variance > 1e-9:
            self._slope_vector = (mean_product - self._mean_log * self._mean_vector) / variance

    def logits(
        self, queries: np.ndarray, owners: np.ndarray, shares: np.ndarray, *, are_log_probabilities: bool
    ) -> np.ndarray:
        """Each result's logit, from the queries [B, D], and each result's query [R] and item's share [R]."""
        # A softmax's logits are log probabilities up to a constant, so there only the constant is fitted.
        slopes = 1.0 if are_log_probabilities else np.maximum(queries @ self._slope_vector, _LEAST_SLOPE)[owners]
        return (queries @ self._mean_vector)[owners] + slopes * (self._log_shares(shares) - self._mean_log)

    def _log_shares(self, shares: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(shares.astype(np.float64), self._least_share))
