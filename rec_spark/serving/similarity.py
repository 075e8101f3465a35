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
        self._searcher = searcher
        self._candidate_vectors = candidate_vectors
        self._has_content = has_content
        self._stored_width = searcher.parts[0].vectors.shape[1]
        self._width = self._stored_width - network.BIAS_COLUMNS - bool(searcher.catalogue.trend)
        norms = np.concatenate([np.linalg.norm(shard.vectors[:, : self._width], axis=1) for shard in searcher.parts])
        self._is_placed = norms > 0
        if not has_content:
            self._is_placed &= encoder.indices_of(searcher.catalogue.column, searcher.ids) >= FIRST_INDEX
        self._scales = 1 / np.where(self._is_placed, norms, 1)

    def nearest(self, columns: Columns, top: int) -> SearchResults:
        ids = columns[self._searcher.catalogue.column]
        positions = self._searcher.positions_of(ids)
        vectors, _ = self._searcher.rows_at(np.where(self._is_placed[positions], positions, -1))
        vectors[:, self._width :] = 0
        others = {name: values for name, values in columns.items() if values is not ids}
        is_described = np.any([values.is_valid().to_numpy(zero_copy_only=False) for values in others.values()], axis=0)
        if self._has_content and len(new := np.flatnonzero((positions < 0) & is_described)):
            placed = self._candidate_vectors({name: values.take(new) for name, values in columns.items()})
            vectors[new, : self._width] = placed[:, : self._width]
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        rows = np.flatnonzero(norms[:, 0] > 0)
        own_items = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), ids.take(rows))
        results = self._searcher.search(
            vectors[rows] / norms[rows], top, seen=own_items, allowed=lambda _: self._is_placed, scales=self._scales
        )
        return replace(results, queries=rows[results.queries], scores=results.scores.astype(np.float64).clip(-1, 1))
