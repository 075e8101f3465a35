"""Giving each counted id its row of its embedding table, and writing the vocabulary's shards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Window
from pyspark.sql import functions as F

from rec_spark.features.encoder import shared_encoder
from rec_spark.features.frequencies import frequency_classes
from rec_spark.features.vocabulary import SCHEMA, with_digests, write_shard
from rec_spark.recommenders.fitting.id_frequencies import IdFrequencies, read_bucket


def write_vocabulary(
    counts: IdFrequencies,
    *,
    first_free_indices: Sequence[int],
    table_sizes: Sequence[int],
    column_counts: Sequence[int],
    part_bits: int,
    folder: str,
    parent_folder: str | None,
) -> list[int]:
    """Number each feature's ids by falling count and then by hash, and return the numbers of the shards written.

    No task sees all of a feature's ids. Spark sums only the sizes of the classes of ids that share a bucket and a
    count, which tells each class its first number.
    """
    classes_so_far = (
        Window.partitionBy("feature").orderBy(F.desc("count"), "bucket").rowsBetween(Window.unboundedPreceding, 0)
    )
    classes = counts.classes.withColumns(
        {
            "start": F.sum("size").over(classes_so_far) - F.col("size"),
            "part": F.shiftright("bucket", counts.bucket_bits - part_bits).cast("long"),
        }
    )
    if parent_folder:
        # A shard with no new ids still takes those of the parent.
        every_part = classes.sparkSession.range(2**part_bits, numPartitions=1).toDF("part")
        classes = classes.unionByName(every_part, allowMissingColumns=True)
    writer = _ShardWriter(
        counts.folder, first_free_indices, table_sizes, column_counts, part_bits, folder, parent_folder
    )

    def write(shard_classes: pa.Table) -> pa.Table:
        return writer.write(shard_classes)

    written = classes.repartition(2**part_bits, "part").groupBy("part").applyInArrow(write, "part long")
    return sorted(row["part"] for row in written.collect())


@dataclass(frozen=True)
class _ShardWriter:
    counts_folder: str
    first_free_indices: Sequence[int]
    table_sizes: Sequence[int]
    column_counts: Sequence[int]
    part_bits: int
    folder: str
    parent_folder: str | None

    def write(self, classes: pa.Table) -> pa.Table:
        """Write the shard of these classes, and return its number unless it has no entries."""
        part = classes["part"][0].as_py()
        buckets = classes["bucket"].drop_null().unique().to_pylist()
        tables = [
            self._numbered(bucket, classes.filter(pc.equal(classes["bucket"], bucket))) for bucket in sorted(buckets)
        ]
        if self.parent_folder:
            tables.append(shared_encoder(self.parent_folder).vocabulary.entries_of(part, part_bits=self.part_bits))
        entries = pa.concat_tables(tables)
        if entries.num_rows:
            write_shard(self.folder, part, entries)
        return classes.select(["part"]).slice(0, min(entries.num_rows, 1))

    def _numbered(self, bucket: int, classes: pa.Table) -> pa.Table:
        """Return a bucket's entries with their indices, without those for which their table has no room."""
        entries = read_bucket(self.counts_folder, bucket)
        _, order = frequency_classes(entries)
        classes = classes.sort_by([("feature", "ascending"), ("count", "descending")])
        sizes, starts = classes["size"].to_numpy(), classes["start"].to_numpy()
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        features = entries["feature"].to_numpy()
        indices = ranks + np.array(self.first_free_indices)[features]
        fits = indices < np.array(self.table_sizes)[features]
        entries = entries.append_column("index", [indices]).filter(fits)
        return with_digests(entries, self.column_counts).select(SCHEMA.names).cast(SCHEMA)
