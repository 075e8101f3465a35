"""A trained retriever as a member of a portfolio."""

from functools import partial

import numpy as np
import pyarrow as pa

from rec_spark.bundle.manifest import Bundle
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.members.member import ItemColumns, Member, MemberSettings, PerItem, Signals, cosines
from rec_spark.members.portfolio import NETWORK
from rec_spark.members.queries import Queries
from rec_spark.metrics.top_k import TREND_WEIGHTS, blend_weights
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.runtime import Runtime
from rec_spark.state.state import State, trend_shares


class NetworkMember(Member):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(MemberSettings(type=NETWORK), bundle.weights)
        self.scorer = scorer = CatalogueScorer(bundle, runtime)
        self.places_new_items = any(
            each.is_words or each.length
            for each in scorer.encoder.features.ids
            if each.name in scorer.candidate_columns
        )
        item = scorer.candidate_columns[0]

        def vectors_of(ids: pa.Array, item_columns: ItemColumns, *, hides_ids: bool = False) -> np.ndarray:
            columns = item_columns.of(ids, scorer.candidate_columns)
            return scorer.candidate_vectors(
                columns | ({item: pa.repeat("_rec_spark_new", len(ids))} if hides_ids else {})
            )

        self._vectors = PerItem(vectors_of, np.concatenate)
        self._vectors_as_new = PerItem(partial(vectors_of, hides_ids=True), np.concatenate)

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        """`score` is the retriever's own logit, with its trend, and less its mean."""
        affinities = self._affinities(queries, self._vectors.of(queries.state.items, item_columns))
        if not (trend := self.scorer.trend):
            return {"score": affinities}
        shares = trend_shares(queries.state, queries.state.settings.kinds.worths, trend.half_life)
        affinity_factor, trend_factor = blend_weights(trend.weight)
        scores = affinity_factor * affinities + trend_factor * np.log(shares).astype(np.float32)
        return {"score": scores, "affinity": affinities}

    def signals_as_new(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        return {"score": self._affinities(queries, self._vectors_as_new.of(queries.state.items, item_columns))}

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        scorer = self.scorer
        vectors = self._vectors.of(state.items, item_columns)[:, : -scorer.bias_columns or None]
        if len(scorer.candidate_columns) == 1:
            # The ids that the network does not know all have one vector.
            vectors = (
                vectors * (scorer.encoder.indices_of(state.settings.item, state.items.ids) >= FIRST_INDEX)[:, None]
            )
        return cosines(vectors, positions)

    def _affinities(self, queries: Queries, items: np.ndarray) -> np.ndarray:
        vectors, is_cold = self.scorer.queries(queries.columns)
        vectors = vectors[:, : items.shape[1]] * ~is_cold[:, None]
        is_known = queries.state.is_known
        return vectors @ (items - (items[is_known].mean(axis=0) if is_known.any() else 0)).T


class TrendTrial(NetworkMember):
    """A retriever that has no catalogue yet. It has a score for each weight that its trend might get."""

    def __init__(self, bundle: Bundle, half_life: int) -> None:
        super().__init__(bundle, Runtime())
        self._half_life = half_life

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        affinities = super().signals(queries, item_columns)["score"]
        trend = np.log(trend_shares(queries.state, queries.state.settings.kinds.worths, self._half_life)).astype(
            np.float32
        )
        return {f"score_{weight}": affinities + weight * trend for weight in TREND_WEIGHTS}
