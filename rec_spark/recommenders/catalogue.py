"""A retriever's items: as rows with their features, and as the vectors that retrieval searches."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import column
from rec_spark.lake.encoded_table import CATALOGUE
from rec_spark.lake.joins import SideTable
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.recommenders.history import latest
from rec_spark.serving.items import FILE_NAME, ITEMS_PER_SHARD, Catalogue, write_shard

# An item's share of the total weight of the training split.
SHARE = "_rec_spark_share"


def catalogue_of(rows: DataFrame, columns: Sequence[str], *, time: str | None, share: Column) -> DataFrame:
    """Return one row per item, with its id (the first of `columns`), the latest values of the others, and `SHARE`.

    `share` is one row's share of the total weight of the training split.
    """
    item, *feature_columns = columns
    rows_with_item = rows.where(column(item).isNotNull())
    return rows_with_item.groupBy(column(item)).agg(*latest(feature_columns, time=time), F.sum(share).alias(SHARE))


def with_item_shares(rows: DataFrame, catalogue: DataFrame, *, item: str, default_share: float) -> DataFrame:
    """Add each item's `SHARE` to `rows`, and append the catalogue's rows as a split of their own."""
    with_shares = SideTable("the catalogue", catalogue, [item]).joined_to(rows, [SHARE]).fillna(default_share, [SHARE])
    catalogue_rows = catalogue.withColumns({SPLIT: F.lit(CATALOGUE), ROW_HASH: F.xxhash64(column(item))})
    return with_shares.unionByName(catalogue_rows, allowMissingColumns=True)


def write_items(
    items: DataFrame, columns: Sequence[str], vectors: Callable[[Columns], np.ndarray], folder: str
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

    def store_shard(rows: pa.Table) -> pa.Table:
        *feature_arrays, shares, shard_numbers = (values.combine_chunks() for values in rows.columns)
        features = dict(zip(names, feature_arrays, strict=True))
        write_shard(folder, shard_numbers[0].as_py(), features[item], shares.to_numpy(), vectors(features))
        return pa.table({"part": shard_numbers[:1]})

    rows = with_positional_names(items, [*names, F.coalesce(SHARE, F.lit(0.0)), shard])
    shard_column = rows.columns[-1]
    written = rows.groupBy(shard_column).applyInArrow(store_shard, "part long").collect()
    catalogue = Catalogue(
        column=item,
        id_type=items.schema[item].dataType.simpleString(),
        parts=tuple(sorted(row["part"] for row in written)),
        size=item_count,
    )
    catalogue.write(storage.join(folder, FILE_NAME))
