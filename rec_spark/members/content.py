"""Ranking the items whose words and attributes are like those of the query's items, by tf-idf."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark import storage
from rec_spark.features.fitted import Columns, IdFeature, count_rows
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.members.counted import product
from rec_spark.members.kernels import standardized
from rec_spark.members.member import ItemColumns, Member, MemberSettings, PerItem, Signals
from rec_spark.members.queries import Queries
from rec_spark.records import Document
from rec_spark.state.state import State

MAX_ITEMS = 100_000
"""A common word makes an item like most others, so the work grows with the square of the items."""
FILE_NAME = "content.json"
_BUCKETS = 2**20
_MOST_SEEDS = 1000
_CELLS_PER_BLOCK = 2**23


class ContentWeights(Document):
    features: tuple[IdFeature, ...]
    item_count: int
    frequencies: dict[int, int]
    """For each bucket of terms that two items have, how many have it. A term of one item alone might identify it."""


def content_features(features: Sequence[IdFeature], columns: Collection[str]) -> list[IdFeature]:
    """Return the words and attributes among some features, if they read only these columns of an item."""
    words = {"kind": "multi_hot", "is_words": True, "has_bigrams": True}
    return [
        each.model_copy(update=words) if each.pretrained else each
        for each in features
        if set(each.columns) <= set(columns) and (each.pretrained or each.kind not in ("buckets", "vector"))
    ]


def term_counts(features: Sequence[IdFeature], columns: Columns) -> sparse.csr_matrix:
    """Return [items, buckets]. A term is a word, or a value of an attribute."""
    count = count_rows(columns)
    matrix = sparse.csr_matrix((count, _BUCKETS), dtype=np.float32)
    for feature in features:
        terms, lengths = feature.keys(columns)
        rows = np.repeat(np.arange(count), 1 if lengths is None else lengths)
        rows, terms = rows[terms.is_valid().to_numpy(zero_copy_only=False)], terms.drop_null()
        buckets = hash_keys(terms, salt_of(feature.name)) % _BUCKETS
        matrix += sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, buckets)), matrix.shape)
    return matrix


def write_content(folder: str, features: Sequence[IdFeature], columns: Columns) -> None:
    counts = term_counts(features, columns)
    buckets, frequencies = np.unique(counts.indices, return_counts=True)
    shared = dict(zip(buckets[frequencies > 1].tolist(), frequencies[frequencies > 1].tolist(), strict=True))
    weights = ContentWeights(features=tuple(features), item_count=counts.shape[0], frequencies=shared)
    weights.write(storage.join(folder, FILE_NAME))


class Content(Member):
    places_new_items = True

    def __init__(self, settings: MemberSettings, folder: str) -> None:
        super().__init__(settings, folder)
        weights = ContentWeights.read(storage.join(folder, FILE_NAME))
        frequencies = np.ones(_BUCKETS, np.float32)
        frequencies[list(weights.frequencies)] = list(weights.frequencies.values())
        rarities = 1 + np.log((1 + weights.item_count) / (1 + frequencies))
        names = [name for feature in weights.features for name in feature.columns]

        def vectors_of(ids: pa.Array, item_columns: ItemColumns) -> sparse.csr_matrix:
            vectors = term_counts(weights.features, item_columns.of(ids, names))
            vectors.data *= rarities[vectors.indices]
            norms = np.sqrt(np.asarray(vectors.power(2).sum(axis=1)).ravel())
            return sparse.diags(1 / np.maximum(norms, 1e-20)) @ vectors

        self._vectors = PerItem(vectors_of, lambda parts: sparse.vstack(parts, "csr"))

    def signals(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        """An item is never like itself here, so these signals are the same whether or not it has events."""
        state = queries.state
        seeds = queries.seed_matrix(self.settings.half_life, newest=_MOST_SEEDS)
        # A popular item says less of a user's taste than a rare one.
        popularity = state.settings.kinds.worths @ state.counts(None)
        specific = seeds @ sparse.diags((1 + popularity).astype(np.float32) ** -0.5)
        positions = np.unique(seeds.indices)
        signals = {name: np.zeros(queries.shape, np.float32) for name in ("score", "score_close", "score_specific")}
        for block in np.array_split(positions, len(positions) * len(state.items) // _CELLS_PER_BLOCK + 1):
            near = self._cosines(state, block, item_columns)
            signals["score"] += product(seeds[:, block], near.power(2))
            signals["score_close"] += product(seeds[:, block], near.power(5))
            signals["score_specific"] += product(specific[:, block], near.power(3))
        return {name: standardized(values, state.is_known) for name, values in signals.items()}

    def signals_as_new(self, queries: Queries, item_columns: ItemColumns) -> Signals:
        """Add how popular the items like each are, which stands in for its own popularity."""
        return self.signals(queries, item_columns) | self._surroundings(queries.state, item_columns)

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        near = self._cosines(state, positions, item_columns).toarray()
        return np.where(near > 0, near, -np.inf)

    @lru_cache(maxsize=1)  # noqa: B019
    def _surroundings(self, state: State, item_columns: ItemColumns) -> Signals:
        popularity = np.log1p(state.settings.kinds.worths @ state.counts(self.settings.half_life))
        values = np.column_stack([state.is_known, state.is_known * popularity])
        blocks = np.array_split(np.arange(len(state.items)), len(state.items) ** 2 // _CELLS_PER_BLOCK + 1)
        masses, sums = np.concatenate([self._cosines(state, each, item_columns).power(3) @ values for each in blocks]).T
        means = (sums + 0.1 * popularity[state.is_known].mean()) / (masses + 0.1)
        return {"popularity": means[None].astype(np.float32), "density": np.log(masses + 0.1)[None].astype(np.float32)}

    def _cosines(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> sparse.csr_matrix:
        vectors = self._vectors.of(state.items, item_columns)
        near = (vectors @ vectors[positions].T).T.tocsr()
        near.data[near.indices == np.repeat(positions, np.diff(near.indptr))] = 0
        return near
