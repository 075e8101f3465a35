"""Each item's nearest items, by the cosine of their vectors without the biases and the trend."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import Columns
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.models.retriever import Retriever
from rec_spark.serving.items import SearchResults
from rec_spark.serving.rules import AppliedRules, Offsets, is_query_column, walk_down
from rec_spark.serving.search import Searcher


class Similarity:
    def __init__(
        self,
        searcher: Searcher,
        network: Retriever,
        encoder: Encoder,
        candidate_vectors: Callable[[Columns], np.ndarray],
        *,
        has_content: bool,
    ) -> None:
        """Without `has_content`, the ids that the model does not know all have one vector, and are left out."""
        self.searcher = searcher
        self._candidate_vectors = candidate_vectors
        self._has_content = has_content
        self._stored_width = searcher.parts[0].vectors.shape[1]
        self._width = self._stored_width - network.BIAS_COLUMNS - bool(searcher.catalogue.trend)
        norms = np.concatenate([np.linalg.norm(shard.vectors[:, : self._width], axis=1) for shard in searcher.parts])
        self._is_placed = norms > 0
        if not has_content:
            self._is_placed &= encoder.indices_of(searcher.catalogue.column, searcher.ids) >= FIRST_INDEX
        self._scales = 1 / np.where(self._is_placed, norms, 1)

    def nearest(self, columns: Columns, top: int, rules: AppliedRules | None = None) -> SearchResults:
        ids = columns[self.searcher.catalogue.column]
        positions = self.searcher.positions_of(ids)
        vectors, _ = self.searcher.rows_at(np.where(self._is_placed[positions], positions, -1))
        vectors[:, self._width :] = 0
        others = {name: values for name, values in columns.items() if values is not ids and not is_query_column(name)}
        is_described = np.any([values.is_valid().to_numpy(zero_copy_only=False) for values in others.values()], axis=0)
        if self._has_content and len(new := np.flatnonzero((positions < 0) & is_described)):
            placed = self._candidate_vectors({name: values.take(new) for name, values in columns.items()})
            vectors[new, : self._width] = placed[:, : self._width]
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        rows = np.flatnonzero(norms[:, 0] > 0)
        own_items = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), ids.take(rows))
        units, placed_only = vectors[rows] / norms[rows], np.where(self._is_placed, np.float32(0), np.float32(-np.inf))

        def search(indices: np.ndarray, depth: int, offsets: Offsets) -> SearchResults:
            return self.searcher.search(
                units[indices],
                depth,
                seen=own_items.take(indices),
                offsets=lambda index: offsets(index) + placed_only,
                scales=self._scales,
            )

        if rules:
            of_rows = {name: values.take(rows) for name, values in columns.items()}
            results = walk_down(search, rules, of_rows, len(rows), top, self.searcher.ids)
        else:
            results = search(np.arange(len(rows)), top, lambda _: np.zeros(1, np.float32))
        scores = results.scores.astype(np.float64)
        return replace(
            results,
            queries=rows[results.queries],
            scores=scores if rules and rules.rules.boosts else scores.clip(-1, 1),
        )
