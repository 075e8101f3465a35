"""A retriever that scores rows with its trend, and searches its catalogue."""

from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.vocabulary import FIRST_INDEX, NULL_INDEX
from rec_spark.metrics.top_k import blend_weights
from rec_spark.models.retriever import Retriever
from rec_spark.serving.items import FaissIndex, SearchResults
from rec_spark.serving.popularity import PopularityScale
from rec_spark.serving.recent_events import seen_items
from rec_spark.serving.rules import AppliedRules, Rules, apply_rules
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.serving.search import Searcher
from rec_spark.serving.similarity import Similarity

NOT_A_RETRIEVER = "Only a retriever, such as a two-tower model, can rank a catalogue."


class CatalogueScorer(Scorer):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        self.searcher = Searcher(bundle.items, self.device) if bundle.items else None
        self.trend = self.searcher.catalogue.trend if self.searcher else None
        self._rules_for_catalogue = lru_cache(maxsize=4)(lambda rules: self._applied(rules, self._require_searcher()))
        self._rules_for_similar = lru_cache(maxsize=4)(lambda rules: self._applied(rules, self._similarity.searcher))

    def logits(self, columns: Columns) -> np.ndarray:
        affinities = super().logits(columns)
        if self.trend is None:
            return affinities
        searcher = self._require_searcher()
        _, shares = searcher.rows_at(searcher.positions_of(columns[searcher.catalogue.column]))
        return self.trend.logits(affinities, np.nan_to_num(shares).astype(np.float64))

    def query_vectors(self, columns: Columns) -> np.ndarray:
        return self.queries(columns)[0]

    def candidate_vectors(self, columns: Columns) -> np.ndarray:
        """Return the network's own vectors, which do not include the trend."""
        return self.apply(self._retriever.candidate_vectors, columns)

    def best_items(
        self, columns: Columns, top: int, *, approximate: FaissIndex | None = None, rules: Rules | None = None
    ) -> SearchResults:
        """Return each query's best items that are not in `SEEN`. An unknown user gets the trending or popular ones."""
        searcher = self._require_searcher()
        queries, is_cold = self.queries(columns)
        search = (
            partial(searcher.search_within, self._rules_for_catalogue(rules), columns) if rules else searcher.search
        )
        is_boosted = rules and rules.boosts and is_cold.any()
        slopes = self._popularity_scale.slopes(queries, self._popularity_slope) if is_boosted else None
        results = search(
            queries,
            top,
            seen=seen_items(columns, self.encoder.features.kinds),
            by_popularity=is_cold,
            approximate=approximate,
            popularity_slopes=slopes,
        )
        logits = results.scores.astype(np.float64)
        by_popularity = is_cold[results.queries]
        if by_popularity.any():
            logits[by_popularity] = self._popularity_scale.logits(
                queries,
                results.queries[by_popularity],
                results.scores[by_popularity],
                slope=self._popularity_slope,
            )
        return replace(results, scores=self.from_logits(self.task.rescaled(logits)))

    def similar_items(self, columns: Columns, top: int, rules: Rules | None = None) -> SearchResults:
        """Return the items nearest to each row's own. One that is not in the catalogue is placed by its features."""
        return self._similarity.nearest(columns, top, self._rules_for_similar(rules) if rules else None)

    @cached_property
    def _similarity(self) -> Similarity:
        self._require_searcher()
        searcher = Searcher(str(self.bundle.items), self.device, with_new_items=True)
        sides = self._retriever.options.retrieval_sides()
        return Similarity(
            searcher, self._retriever, self.encoder, self.candidate_vectors, has_content=len(sides.candidate) > 1
        )

    @property
    def candidate_columns(self) -> list[str]:
        return self.encoder.features.columns_of(self._retriever.options.candidate)

    def _applied(self, rules: Rules, searcher: Searcher) -> AppliedRules:
        return apply_rules(rules, self.carried, searcher.catalogue.column, searcher.ids)

    @torch.inference_mode()
    def queries(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries' vectors, and whether each is a cold start."""
        retriever, row_count = self._retriever, count_rows(columns)
        columns = self.with_all_columns(columns)
        vectors, is_cold = [], []
        for encoded, size in self.encoded_batches(columns, row_count):
            vectors.append(retriever.query_vectors(*self.inputs(encoded, size)).cpu().numpy())
            is_cold.append(self._has_no_known_id(encoded, size))
        has_no_features = np.concatenate(is_cold)
        for feature in self.encoder.features.numeric:
            if feature.name in self._query_features:
                has_no_features &= columns[feature.name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        queries = np.concatenate(vectors)
        return np.column_stack([queries, np.ones(row_count, np.float32)]) if self.trend else queries, has_no_features

    @property
    def bias_columns(self) -> int:
        return self._retriever.BIAS_COLUMNS

    @property
    def query_columns(self) -> list[str]:
        return self.encoder.features.columns_of(self._query_features)

    def _require_searcher(self) -> Searcher:
        if self.searcher is None:
            raise RecSparkError(
                "Only a retriever, such as a two-tower model, whose sides each start with an id can rank a catalogue."
            )
        return self.searcher

    @cached_property
    def _popularity_scale(self) -> PopularityScale:
        return PopularityScale(self._require_searcher().parts)

    @property
    def _popularity_slope(self) -> float | None:
        if self.trend:
            return blend_weights(self.trend.weight)[1]
        return 1.0 if self.task.logits_are_log_probabilities else None

    @property
    def _retriever(self) -> Retriever:
        if not isinstance(self.network, Retriever):
            raise RecSparkError(NOT_A_RETRIEVER)
        return self.network

    @cached_property
    def _query_features(self) -> tuple[str, ...]:
        sides = self.network.options.retrieval_sides()
        if sides is None:
            raise RecSparkError(NOT_A_RETRIEVER)
        return sides.query

    def _has_no_known_id(self, encoded: layout.Encoded, row_count: int) -> np.ndarray:
        features = self.encoder.features
        query_features = self._query_features
        is_cold = np.ones(row_count, bool)
        for position, id_feature in enumerate(features.ids):
            if id_feature.name in query_features and id_feature.kind == "vector":
                is_cold &= encoded[layout.ids_column(position)] == NULL_INDEX
            elif id_feature.name in query_features:
                indices = encoded[layout.ids_column(position)]
                lengths = encoded.get(layout.lengths_column(position))
                if lengths is not None:
                    # A list has a known id if its largest index is that of a known id.
                    indices = np.maximum.reduceat(indices, np.cumsum(lengths) - lengths)
                is_cold &= indices < FIRST_INDEX
        return is_cold
