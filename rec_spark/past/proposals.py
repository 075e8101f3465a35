"""What the counted sources of candidates know: each query's own items, and the items that occur together.

Tasks compute both as sparse matrices, and Spark shuffles blocks of rows between them.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DoubleType, StringType, StructType
from scipy import sparse

from rec_spark.features.groups import best_within
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.lists import flat_values
from rec_spark.lake.arrow import large_batches
from rec_spark.lake.arrow_ipc import from_block
from rec_spark.lake.blocks import blocks_by_bucket, blocks_of, tables_by_bucket
from rec_spark.lake.columns import column
from rec_spark.lake.joins import SideTable
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.tasks import ArrowRows
from rec_spark.lake.xxhash import xxhash64
from rec_spark.past.events import Events

ITEMS_PAIRED = 30
"""Only this many of a user's items are paired, so a bot adds no more pairs than anyone else."""
_NEIGHBOURS = 30
# A pair of rare items has a high cosine by chance. This many imaginary users have neither of the two.
_SHRINKAGE = 10
# These bound a task's memory.
_EVENTS_PER_BUCKET = 3_000_000
_PAIRS_PER_BUCKET = 12_000_000
_BASKETS_PER_PRODUCT = 50_000
_LISTS = (
    StructType().add("key", StringType()).add("items", ArrayType(StringType())).add("scores", ArrayType(DoubleType()))
)


def taken_items(events: Events, *, end: int, half_life: float, top: int, event_count: int) -> DataFrame:
    """Return `key`, a user, with the `top` `items` and their `scores`. A score adds up decayed weights."""
    age = (end - F.unix_micros(column(str(events.time)))) / 1e6
    pairs = events.frame.select(events.user_text, events.item_text, events.weight * F.pow(0.5, age / half_life))
    bucket_count = math.ceil(event_count / _EVENTS_PER_BUCKET) or 1
    rows = ArrowRows.of_frame(pairs.toDF("user", "item", "weight").dropna())
    by_user = rows.then(partial(_weights_by_user, bucket_count)).shuffled(bucket_count)
    return by_user.then(partial(_heaviest_items, top)).frame(_LISTS)


def neighbours(taken: DataFrame, scratch: str) -> DataFrame:
    """Return `key`, an item, with the `items` nearest to it. Their `scores` are the cosines of their sets of users."""
    baskets = taken.select(F.slice("items", 1, ITEMS_PAIRED).alias("items"))
    users = baskets.select(F.explode("items").alias("item")).groupBy("item").count()
    write_keyed_store([SideTable("the items' users", users, ["item"])], f"{scratch}/users", scratch=scratch)
    pair_count = baskets.agg(F.sum(F.array_size("items") * F.array_size("items"))).collect()[0][0] or 1
    bucket_count = math.ceil(pair_count / _PAIRS_PER_BUCKET)
    by_item = ArrowRows.of_frame(baskets).then(partial(_baskets_by_item, bucket_count)).shuffled(bucket_count)
    return by_item.then(partial(_nearest_items, f"{scratch}/users", bucket_count)).frame(_LISTS)


def _summed(rows: pa.RecordBatch) -> tuple[pa.Array, pa.Array, sparse.coo_matrix]:
    """Return the users, the items, and the sum of each pair's weights, in the order of the users."""
    users, items = (rows[name].dictionary_encode() for name in ("user", "item"))
    weights = sparse.csr_matrix((rows["weight"].to_numpy(), (users.indices.to_numpy(), items.indices.to_numpy())))
    return users.dictionary, items.dictionary, weights.tocoo()


def _weights_by_user(bucket_count: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in large_batches(batches):
        users, items, weights = _summed(batch)
        pairs = pa.table({"user": users.take(weights.row), "item": items.take(weights.col), "weight": weights.data})
        yield blocks_of(pairs, (xxhash64(users) % bucket_count)[weights.row])


def _heaviest_items(top: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _, pairs in tables_by_bucket(batches):
        users, items, weights = _summed(pairs.to_batches()[0])
        # Rounding makes a sum the same in whatever order its events came.
        yield _best_lists(users, items, weights.row, weights.col, weights.data.astype(np.float32), top)


def _baskets_by_item(bucket_count: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Send each basket once to each bucket that has one of its items."""
    for batch in (batch for batch in batches if batch.num_rows):
        rows, items = flat_values(batch["items"], pa.string())
        rows, buckets = np.divmod(np.unique(rows * bucket_count + xxhash64(items) % bucket_count), bucket_count)
        yield blocks_of(pa.table({"items": batch["items"].take(rows)}), buckets)


def _nearest_items(users_folder: str, bucket_count: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for bucket, blocks in blocks_by_bucket(batches):
        items, together = pa.array([], pa.string()), sparse.csr_matrix((0, 0), dtype=np.int32)
        # The baskets are added up in portions, since a popular item's grow with the users.
        for baskets in _in_portions(map(from_block, blocks)):
            rows, basket_items = flat_values(baskets, pa.string())
            coded = pa.concat_arrays([items, basket_items]).dictionary_encode()
            items, codes = coded.dictionary, coded.indices.to_numpy()[len(items) :]
            has_item = sparse.csr_matrix((np.ones(len(rows), np.int32), (rows, codes)), (len(baskets), len(items)))
            is_own = sparse.diags((xxhash64(items) % bucket_count == bucket).astype(np.int32), dtype=np.int32)
            together.resize(len(items), len(items))
            together += (is_own @ has_item.T).tocsr() @ has_item
        users = KeyedStore(users_folder).joined_to({"item": items}, ["count"])["count"].fill_null(1).to_numpy()
        pairs = together.tocoo()
        own, others, counts = (each[pairs.row != pairs.col] for each in (pairs.row, pairs.col, pairs.data))
        cosines = counts / (np.sqrt(users[own] * users[others]) + _SHRINKAGE)
        yield _best_lists(items, items, own, others, cosines, _NEIGHBOURS)


def _in_portions(tables: Iterable[pa.Table]) -> Iterator[pa.Array]:
    pending: list[pa.Array] = []
    for table in tables:
        pending += table["items"].chunks
        if sum(map(len, pending)) >= _BASKETS_PER_PRODUCT:
            yield pa.concat_arrays(pending)
            pending = []
    if pending:
        yield pa.concat_arrays(pending)


def _best_lists(
    keys: pa.Array, items: pa.Array, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray, top: int
) -> pa.RecordBatch:
    """Return `_LISTS` from the entries of a matrix of keys by items. The items' hashes break ties."""
    best = best_within(rows, scores, xxhash64(items)[columns], top)
    listed, starts = np.unique(rows[best], return_index=True)
    offsets = pa.array(np.append(starts, len(best)), pa.int32())
    values = (items.take(columns[best]), pa.array(scores[best].astype(np.float64)))
    return pa.record_batch(
        [keys.take(listed), *(pa.ListArray.from_arrays(offsets, each) for each in values)], _LISTS.names
    )
