"""Storing items as the vectors that a search reads, with or without a trend."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import column
from rec_spark.lake.shards import write_shards
from rec_spark.lake.workers import ALL_WORKERS, Workers
from rec_spark.past.trend import SHARE
from rec_spark.serving.items import FILE_NAME, ITEMS_PER_SHARD, Catalogue, Trend, write_shard


def write_items(
    items: DataFrame,
    columns: Sequence[str],
    vectors: Callable[[Columns], np.ndarray],
    folder: str,
    *,
    trend: Trend | None = None,
    workers: Workers = ALL_WORKERS,
) -> None:
    """Compute the items' vectors and store them in `folder`, in shards that each fit in one task's memory.

    `items` has `SHARE` and the `columns` that `vectors` reads, of which the first is the id.
    """
    item_count = items.count()
    if not item_count:
        raise RecSparkError("There are no items to recommend.")
    names = list(columns)
    item = names[0]
    shard = F.pmod(F.xxhash64(column(item), F.lit("part")), F.lit(math.ceil(item_count / ITEMS_PER_SHARD)))

    def store_shard(number: int, rows: pa.Table) -> None:
        *feature_arrays, shares = rows.to_batches()[0].columns
        features = dict(zip(names, feature_arrays, strict=True))
        item_vectors = vectors(features)
        if trend:
            item_vectors = trend.item_vectors(item_vectors, shares.to_numpy())
        write_shard(folder, number, features[item], shares.to_numpy(), item_vectors)

    rows = with_positional_names(items, [*names, F.coalesce(SHARE, F.lit(0.0)), shard])
    catalogue = Catalogue(
        column=item,
        id_type=items.schema[item].dataType.simpleString(),
        parts=write_shards(rows, store_shard, workers=workers),
        size=item_count,
        trend=trend,
    )
    catalogue.write(storage.join(folder, FILE_NAME))
