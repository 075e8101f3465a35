"""A served recommender: a score for each row, or with two towers each query's best items."""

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
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.models.retriever import Retriever
from rec_spark.serving.items import FaissIndex, SearchResults
from rec_spark.serving.popularity import PopularityScale
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import SEEN, Runtime, check_top
from rec_spark.serving.scorer import Scorer
from rec_spark.serving.search import Searcher
from rec_spark.tasks import task_for

MAX_RESULTS = 10_000_000
_NOT_A_RETRIEVER = "Only a retriever, such as a two-tower model, can rank a catalogue."


class RecommenderPredictor(Scorer):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        features = self.encoder.features
        self.searcher = Searcher(bundle.items, self.device) if bundle.items else None
        self._optional = [features.history.name] if features.history else []
        self._lists = [*features.list_columns, SEEN]

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> list[float] | list[list[Any]]:
        if not (top := params.get("top")):
            return self.scores(self._read(request, self._columns)).tolist()
        check_top(top)
        needed = self.encoder.features.columns_of(self._query_features)
        columns = self._read(request, needed + [SEEN] * (SEEN in request.columns))
        rows = len(columns[needed[0]])
        if rows * top > MAX_RESULTS:
            raise RecSparkError(
                f"That asks for {rows * top:,} items, and the limit is {MAX_RESULTS:,}. Use `recommend`."
            )
        if not rows:
            return []
        found = self.best_items(columns, top)
        offsets = np.searchsorted(found.queries, np.arange(rows + 1)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, found.ids).to_pylist()

    def query_vectors(self, columns: Columns) -> np.ndarray:
        return self.apply(self._retriever.query_vectors, columns)

    def candidate_vectors(self, columns: Columns) -> np.ndarray:
        return self.apply(self._retriever.candidate_vectors, columns)

    def best_items(self, columns: Columns, top: int, *, approximate: FaissIndex | None = None) -> SearchResults:
        """Each query's best items, less those in its `SEEN` column. An unknown user gets the most popular."""
        searcher = self._require_searcher()
        cold = self._is_cold(columns)
        queries, seen = self.query_vectors(columns), columns.get(SEEN)
        results = searcher.search(queries, top, seen=seen, by_popularity=cold, approximate=approximate)
        logits = results.scores.astype(np.float64)
        if (by_popularity := cold[results.queries]).any():
            logits[by_popularity] = self._popularity_scale.logits(
                queries,
                results.queries[by_popularity],
                results.scores[by_popularity],
                are_log_probabilities=task_for(self.network.options.loss).logits_are_log_probabilities,
            )
        return replace(results, scores=self.from_logits(logits))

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
        given = [name for name in names if name not in self._optional or name in request.columns]
        return request_columns(request, given, lists=self._lists)

    def _is_cold(self, columns: Columns) -> np.ndarray:
        """Whether the model knows nothing of a query: none of its ids, and none of its numbers."""
        features, side = self.encoder.features, self._query_features
        encoded = self.encoder.encode(self.completed(columns))
        cold = np.ones(len(next(iter(columns.values()))), bool)
        for position, feature in enumerate(features.ids):
            if feature.name in side:
                ids, lengths = encoded[layout.ids_column(position)], encoded.get(layout.lengths_column(position))
                cold &= (
                    ids if lengths is None else np.maximum.reduceat(ids, np.cumsum(lengths) - lengths)
                ) < FIRST_INDEX
        for number in features.numeric:
            if number.name in side:
                cold &= columns[number.name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return cold


# Registered models name the class by this path, so it can never be removed.
Recommender = RecommenderPredictor
