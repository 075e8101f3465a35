"""A catalogue's item vectors, stored in memory-mapped shards that a host's processes share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.features.hashing import hash_keys
from rec_spark.features.keyed_store import KeyedRows, vector_column, write_keyed_rows
from rec_spark.features.keys import id_text, other_spellings
from rec_spark.metrics.top_k import blend_weights
from rec_spark.records import Document, Record

FILE_NAME = "items.json"
# A subfolder for the items that have content but no event. Only `similar` searches it.
NEW_ITEMS = "new"
ITEMS_PER_SHARD = 250_000


class Trend(Record):
    """The part of a score that is the item's popularity now. The rest is the network's logit, or the affinity."""

    half_life: int
    """In seconds."""
    weight: float
    """How much the log of an item's share of the trend counts, relative to the affinity."""
    min_share: float
    """The share of an item that has no events."""
    newest: int | None = None
    """The time of the latest event that it includes, in microseconds since 1970."""

    def logits(self, affinities: np.ndarray, shares: np.ndarray) -> np.ndarray:
        affinity_factor, trend_factor = blend_weights(self.weight)
        return affinity_factor * affinities + trend_factor * np.log(np.maximum(shares, self.min_share))

    def item_vectors(self, vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Return [M, D + 1] whose dot product with a query's vector, extended by a 1, is the whole logit."""
        affinity_factor, _ = blend_weights(self.weight)
        return np.column_stack([affinity_factor * vectors, self.logits(np.zeros(len(shares)), shares)])


class Catalogue(Document):
    column: str
    """The name of the item id column."""
    id_type: str
    """The Spark SQL type of the item ids."""
    parts: tuple[int, ...]
    """The numbers of the shards."""
    size: int
    trend: Trend | None = None
    """If there is one, the shards hold shares of the trend, and vectors that include it."""


def shard_file_name(number: int, suffix: str = "arrow") -> str:
    return f"items-{number:05}.{suffix}"


def id_hashes(ids: pa.Array) -> np.ndarray:
    keys = id_text(ids, "An item")
    return hash_keys(keys.fill_null("") if keys.null_count else keys, np.uint64(0))


def write_shard(folder: str, number: int, ids: pa.Array, shares: np.ndarray, vectors: np.ndarray) -> None:
    """Write one shard, sorted by the hash of the id for binary search. `shares` measure the items' popularity."""
    columns = [ids, id_hashes(ids), shares.astype(np.float32), vector_column(vectors)]
    shard = pa.record_batch(columns, ["id", "hash", "share", "vector"])
    write_keyed_rows(storage.join(folder, shard_file_name(number)), shard)


class ItemShard(KeyedRows):
    def __init__(self, folder: Path, number: int) -> None:
        super().__init__(folder / shard_file_name(number))
        self.number = number
        self.ids: pa.Array = self.rows["id"]
        self.shares: np.ndarray = self.rows["share"].to_numpy()


def catalogue_hashes(ids: pa.Array, shards: Sequence[ItemShard]) -> np.ndarray:
    """Return the hash of each id, in the spelling that the shards have, such as "7" for "7.0"."""

    def is_missing(hashes: np.ndarray) -> np.ndarray:
        missing = np.ones(len(hashes), bool)
        for shard in shards:
            missing[shard.find(hashes)[0]] = False
        return missing

    hashes = id_hashes(ids)
    unknown = np.flatnonzero(is_missing(hashes))
    if not len(unknown):
        return hashes
    for positions, respelled in other_spellings(id_text(ids.take(unknown), "An item")):
        other_hashes = id_hashes(respelled)
        is_found = ~is_missing(other_hashes)
        hashes[unknown[positions[is_found]]] = other_hashes[is_found]
    return hashes


class ExcludedPairs(NamedTuple):
    """The pairs of a query's index and an item's position in a shard that a search leaves out, sorted by query."""

    queries: np.ndarray
    items: np.ndarray

    def among(self, is_selected: np.ndarray) -> "ExcludedPairs":
        """Keep the pairs of the selected queries, and renumber those queries from 0."""
        is_kept = is_selected[self.queries]
        new_indices = np.cumsum(is_selected) - 1
        return ExcludedPairs(new_indices[self.queries[is_kept]], self.items[is_kept])


@dataclass(frozen=True)
class FaissIndex:
    """A folder with a FAISS inverted file index for each shard."""

    folder: str
    probes: int
    """How many inverted lists a query searches: FAISS's `nprobe`."""


@dataclass(frozen=True)
class SearchResults:
    """Flat arrays with an element for each result, sorted by query and then by rank."""

    queries: np.ndarray
    """The index of each result's query."""
    ranks: np.ndarray
    ids: pa.Array
    scores: np.ndarray
    positions: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """Where a search found each item in its catalogue."""
    reasons: pa.Array | None = None
    reason_items: pa.Array | None = None

    def with_ids_as(self, sql_type: str) -> "SearchResults":
        """Give ids that are text the type that the user's table has, if that is an integer."""
        if sql_type not in ("tinyint", "smallint", "int", "bigint"):
            return self
        reason_items = None if self.reason_items is None else self.reason_items.cast(pa.int64())
        return replace(self, ids=self.ids.cast(pa.int64()), reason_items=reason_items)

    @classmethod
    def joined(cls, parts: Sequence["SearchResults"], first_queries: Sequence[int]) -> "SearchResults":
        """Join the results of batches, given the index of each one's first query."""
        parts = [replace(part, queries=part.queries + first) for part, first in zip(parts, first_queries, strict=True)]

        def join(values: Sequence[Any]) -> Any:
            if values[0] is None:
                return None
            return np.concatenate(values) if isinstance(values[0], np.ndarray) else pa.concat_arrays(values)

        return cls(*map(join, zip(*(vars(part).values() for part in parts), strict=True)))
