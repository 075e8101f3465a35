"""A two-tower model's items: as rows with their features, and as the vectors that retrieval searches."""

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
from rec_spark.serving import items as stored
from rec_spark.serving.items import Catalogue

SHARE = "_rec_spark_share"


def catalogue_of(rows: DataFrame, columns: Sequence[str], *, time: str | None, share: Column) -> DataFrame:
    """A row for each item, whose id is the first of `columns`: the latest of the others, and its `SHARE`.

    `share` is a row's share of the training split's weight.
    """
    item, *others = columns
    known = rows.where(column(item).isNotNull())
    return known.groupBy(column(item)).agg(*latest(others, time=time), F.sum(share).alias(SHARE))


def with_item_shares(rows: DataFrame, catalogue: DataFrame, columns: Sequence[str], *, rarest: float) -> DataFrame:
    """`rows` with their items' shares, and then the catalogue's own rows, as a part of their own."""
    shared = SideTable("the catalogue", catalogue, columns[:1]).joined_to(rows, [SHARE]).fillna(rarest, [SHARE])
    own = catalogue.withColumns({SPLIT: F.lit(CATALOGUE), ROW_HASH: F.xxhash64(column(columns[0]))})
    return shared.unionByName(own, allowMissingColumns=True)


def write_items(
    items: DataFrame, columns: Sequence[str], vectors: Callable[[Columns], np.ndarray], folder: str
) -> None:
    """Store the `vectors` of rows that have `columns`, the id first, and `SHARE`. A task holds one part."""
    size, names = items.count(), list(columns)
    if not size:
        raise RecSparkError("There are no items to recommend.")
    part = F.pmod(F.xxhash64(column(names[0]), F.lit("part")), F.lit(math.ceil(size / stored.ITEMS_PER_PART)))

    def write(rows: pa.Table) -> pa.Table:
        *own, shares, parts = (values.combine_chunks() for values in rows.columns)
        stored.write_part(
            folder, parts[0].as_py(), own[0], shares.to_numpy(), vectors(dict(zip(names, own, strict=True)))
        )
        return pa.table({"part": parts[:1]})

    rows = with_positional_names(items, [*names, F.coalesce(SHARE, F.lit(0.0)), part])
    parts = sorted(row[0] for row in rows.groupBy(rows.columns[-1]).applyInArrow(write, "part long").collect())
    id_type = items.schema[names[0]].dataType.simpleString()
    Catalogue(column=names[0], id_type=id_type, parts=tuple(parts), size=size).write(
        storage.join(folder, stored.FILE_NAME)
    )
