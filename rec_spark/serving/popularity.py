"""Score a cold-start user's items by their popularity, on the scale of the model's logits."""

from collections.abc import Sequence

import numpy as np

from rec_spark.serving.items import ItemShard

# Scores must fall with the rank even if the model's logits do not rise with popularity.
_MIN_SLOPE = 0.01


class PopularityScale:
    """The least-squares line from an item's log share to the logit that the model gives it for a query.

    Items are weighted by their shares. A logit is a dot product, so one pass over the catalogue serves every query.
    Shapes use R for results and D for a vector's width.
    """

    def __init__(self, shards: Sequence[ItemShard]) -> None:
        rarest = min(float(shard.shares.min(where=shard.shares > 0, initial=1)) for shard in shards)
        # An item with no training rows counts as half as popular as the rarest that has some.
        self._min_share = rarest / 2
        # These are weighted sums: of the log share to the powers 0 to 2, and of the vector times its powers 0 and 1.
        power_sums = np.zeros(3)
        vector_sums = np.zeros((2, shards[0].vectors.shape[1]))
        for shard in shards:
            logs = self._log_shares(shard.shares)
            weighted_powers = np.exp(logs) * np.stack([np.ones_like(logs), logs, logs**2])
            power_sums += weighted_powers.sum(axis=1)
            vector_sums += np.einsum("km,md->kd", weighted_powers[:2], shard.vectors)
        total_weight, log_sum, square_sum = power_sums
        self._mean_log = log_sum / total_weight
        self._mean_vector, mean_product = vector_sums / total_weight
        variance = square_sum / total_weight - self._mean_log**2
        self._slope_vector = np.zeros_like(self._mean_vector)
        if variance > 1e-9:
            self._slope_vector = (mean_product - self._mean_log * self._mean_vector) / variance

    def logits(
        self, queries: np.ndarray, query_indices: np.ndarray, shares: np.ndarray, *, slope: float | None
    ) -> np.ndarray:
        """Return each result's logit [R], from the queries [B, D] and the results' query indices and shares, [R].

        `slope` replaces the fitted one if it is known, as it is for a softmax, whose logits are log probabilities.
        """
        mean_logits = (queries @ self._mean_vector)[query_indices]
        return mean_logits + self.slopes(queries, slope)[query_indices] * (self._log_shares(shares) - self._mean_log)

    def slopes(self, queries: np.ndarray, slope: float | None) -> np.ndarray:
        return np.maximum(queries @ self._slope_vector, _MIN_SLOPE) if slope is None else np.full(len(queries), slope)

    def _log_shares(self, shares: np.ndarray) -> np.ndarray:
        shares = shares.astype(np.float64)
        return np.log(np.where(shares > 0, shares, self._min_share))
