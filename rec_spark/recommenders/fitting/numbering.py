"""Giving each counted id its row of its embedding table, and writing the vocabulary's shards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.encoder import shared_encoder
from rec_spark.features.frequencies import frequency_classes
from rec_spark.features.vocabulary import SCHEMA, with_digests, write_shard
from rec_spark.lake.arrow_ipc import from_block
from rec_spark.lake.blocks import blocks_batch, blocks_by_bucket, blocks_of
from rec_spark.lake.tasks import ArrowRows, Read
from rec_spark.recommenders.fitting.id_frequencies import IdFrequencies, read_bucket, read_classes

_IDS_WORTH_A_TASK = 200_000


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

    No task sees all of a feature's ids. Each class of ids knows its first rank.
    """
    writer = _ShardWriter(
        counts.folder, first_free_indices, table_sizes, column_counts, part_bits, folder, parent_folder
    )
    shift = counts.bucket_bits - part_bits
    # A feature has far fewer classes than ids.
    pieces: list[tuple[Read, int]] = [
        (partial(_classes_by_shard, counts.folder, index, shift), 4 * size)
        for index, size in counts.sizes.items()
        if size
    ]
    # A shard with no new ids still takes those of the parent.
    pieces.append((lambda: [blocks_batch(dict.fromkeys(range(2**part_bits), b" "))], 0))
    classes = replace(
        ArrowRows.of_pieces(counts.spark, pieces), is_small=sum(table_sizes) <= _IDS_WORTH_A_TASK and not part_bits
    )
    return sorted(part for parts in classes.shuffled(2**part_bits).results(writer.write_all) for part in parts)


def _classes_by_shard(folder: str, feature: int, shift: int) -> list[pa.RecordBatch]:
    classes = read_classes(folder, feature)
    return [blocks_of(classes, classes["bucket"].to_numpy() >> shift)]


@dataclass(frozen=True)
class _ShardWriter:
    counts_folder: str
    first_free_indices: Sequence[int]
    table_sizes: Sequence[int]
    column_counts: Sequence[int]
    part_bits: int
    folder: str
    parent_folder: str | None

    def write_all(self, batches: Iterable[pa.RecordBatch]) -> list[int]:
        """Write each shard from its classes, and return the numbers of those that have entries."""
        written = []
        for part, blocks in blocks_by_bucket(batches):
            tables = []
            if pieces := [from_block(block) for block in blocks if len(block) > 1]:
                classes = pa.concat_tables(pieces)
                for bucket in sorted(classes["bucket"].unique().to_pylist()):
                    tables.append(self._numbered(bucket, classes.filter(pc.equal(classes["bucket"], bucket))))
            if self.parent_folder:
                tables.append(shared_encoder(self.parent_folder).vocabulary.entries_of(part, part_bits=self.part_bits))
            if any(table.num_rows for table in tables):
                write_shard(self.folder, part, pa.concat_tables(tables))
                written.append(part)
        return written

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
