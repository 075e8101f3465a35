"""The served recommender. It scores each row, and a retriever can also return each query's best items."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import Columns
from rec_spark.features.keys import bags
from rec_spark.features.vocabulary import FIRST_INDEX, NULL_INDEX
from rec_spark.metrics.top_k import blend_weights
from rec_spark.models.retriever import Retriever
from rec_spark.serving.items import FaissIndex, SearchResults, catalogue_hashes
from rec_spark.serving.popularity import PopularityScale
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import SEEN, Runtime, check_top
from rec_spark.serving.scorer import Scorer, count_rows
from rec_spark.serving.search import Searcher
from rec_spark.tasks import task_for

MAX_RESULTS = 10_000_000
_NOT_A_RETRIEVER = "Only a retriever, such as a two-tower model, can rank a catalogue."


class RecommenderPredictor(Scorer):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        features = self.encoder.features
        self.searcher = Searcher(bundle.items, self.device) if bundle.items else None
        self.trend = self.searcher.catalogue.trend if self.searcher else None
        self._optional_columns = features.history_columns
        self._list_columns = [*features.list_columns, SEEN]

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> list[float] | list[list[Any]]:
        top = params.get("top")
        if not top:
            return self.scores(self._read(request, self._columns)).tolist()
        check_top(top)
        names = self.encoder.features.columns_of(self._query_features)
        if SEEN in request.columns:
            names.append(SEEN)
        columns = self._read(request, names)
        query_count = count_rows(columns)
        if query_count * top > MAX_RESULTS:
            raise RecSparkError(
                f"The request asks for {query_count * top:,} items, and the limit is {MAX_RESULTS:,}. Use `recommend`."
            )
        if not query_count:
            return []
        results = self.best_items(self._with_history_as_seen(columns), top)
        offsets = np.searchsorted(results.queries, np.arange(query_count + 1)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, results.ids).to_pylist()

    def logits(self, columns: Columns) -> np.ndarray:
        affinities = super().logits(columns)
        if self.trend is None:
            return affinities
        searcher = self._require_searcher()
        hashes = catalogue_hashes(columns[searcher.catalogue.column], searcher.parts)
        shares = np.zeros(len(hashes))
        for shard in searcher.parts:
            rows, positions = shard.find(hashes)
            shares[rows] = shard.shares[positions]
        return self.trend.logits(affinities, shares)

    def query_vectors(self, columns: Columns) -> np.ndarray:
        vectors = self.apply(self._retriever.query_vectors, columns)
        return np.column_stack([vectors, np.ones(len(vectors), np.float32)]) if self.trend else vectors

    def candidate_vectors(self, columns: Columns) -> np.ndarray:
        """Return the network's own vectors, which do not include the trend."""
        return self.apply(self._retriever.candidate_vectors, columns)

    def best_items(self, columns: Columns, top: int, *, approximate: FaissIndex | None = None) -> SearchResults:
        """Return each query's best items that are not in `SEEN`. An unknown user gets the trending or popular ones."""
        searcher = self._require_searcher()
        is_cold = self._is_cold(columns)
        queries = self.query_vectors(columns)
        results = searcher.search(queries, top, seen=columns.get(SEEN), by_popularity=is_cold, approximate=approximate)
        logits = results.scores.astype(np.float64)
        by_popularity = is_cold[results.queries]
        if by_popularity.any():
            logits[by_popularity] = self._popularity_scale.logits(
                queries,
                results.queries[by_popularity],
                results.scores[by_popularity],
                slope=self._popularity_slope,
            )
        return replace(results, scores=self.from_logits(logits))

    def _with_history_as_seen(self, columns: Columns) -> Columns:
        history = self.encoder.features.history
        if SEEN in columns or not (history and history.rule and history.rule.counts_as_seen):
            return columns
        ids, lengths = bags(columns[history.name], history.name, history.separator)
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        return {**columns, SEEN: pa.ListArray.from_arrays(offsets, ids)}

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
        return 1.0 if task_for(self.network.options.loss).logits_are_log_probabilities else None

    @property
    def _retriever(self) -> Retriever:
        if not isinstance(self.network, Retriever):
            raise RecSparkError(_NOT_A_RETRIEVER)
        return self.network

    @property
    def _query_features(self) -> tuple[str, ...]:
        sides = self.network.options.retrieval_sides()
        if sides is None:
            raise RecSparkError(_NOT_A_RETRIEVER)
        return sides.query

    def _read(self, request: pd.DataFrame, names: list[str]) -> Columns:
        # The first is never optional, since a sequence model's query has nothing but the history.
        names_to_read = names[:1] + [
            name for name in names[1:] if name not in self._optional_columns or name in request
        ]
        return request_columns(request, names_to_read, lists=self._list_columns)

    def _is_cold(self, columns: Columns) -> np.ndarray:
        """Return whether each query is a cold start: all its ids are unknown or null, and all its numbers are null."""
        features = self.encoder.features
        query_features = self._query_features
        encoded = self.encoder.encode(self.with_all_columns(columns))
        is_cold = np.ones(count_rows(columns), bool)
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
        for numeric_feature in features.numeric:
            if numeric_feature.name in query_features:
                is_cold &= columns[numeric_feature.name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return is_cold


# Registered models name the class by this path, so it can never be removed.
Recommender = RecommenderPredictor
