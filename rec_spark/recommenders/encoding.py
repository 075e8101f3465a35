"""Encoding rows with the fitted features on Spark, and summing up the encoded table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from rec_spark.config.data import SPLITS
from rec_spark.datasets.splitting import SplitRows
from rec_spark.features import layout
from rec_spark.features.encoder import shared_encoder
from rec_spark.features.fitted import Columns, FittedFeatures, numbers
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.lake.arrow import large_batches
from rec_spark.lake.data_files import read_file
from rec_spark.lake.encoded_table import partition_files, with_sort_keys
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.lake.tables import Snapshot
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns
from rec_spark.readers.packing import pack, unpack
from rec_spark.tasks.task import LABEL

_SQL_TYPES = {"int32": "int", "float32": "float"}


@dataclass(frozen=True)
class SplitTotals:
    row_count: int
    label_sum: float
    id_counts: np.ndarray
    """The number of ids in each id column. It is counted only for the validation split."""
    unknown_counts: np.ndarray
    """The number of those ids that are not in the vocabulary."""


class Target(NamedTuple):
    """A float column of the encoded table, such as a label or a weight, by the column that it comes from."""

    source: str
    threshold: float | None = None
    missing: float = math.nan
    divisor: float = 1.0

    def of(self, columns: Columns) -> np.ndarray:
        values = numbers(columns[self.source], self.source)
        known = values / self.divisor if self.threshold is None else values >= self.threshold
        return np.where(np.isnan(values), self.missing, known).astype(np.float32)


def encode(
    rows: SplitRows,
    features: FittedFeatures,
    *,
    folder: str,
    targets: Mapping[str, Target],
    seed: int,
    key_lists: Mapping[str, str] | None = None,
) -> tuple[ArrowRows, dict[str, str]]:
    """Return the encoded features, the `targets`, the packed `key_lists` and the sort keys, and the former's types."""
    bags, key_lists = layout.bag_columns(features), key_lists or {}
    types = {
        name: "binary" if name in bags else _SQL_TYPES[dtype] for name, dtype in layout.column_types(features).items()
    }
    names = [*features.columns, *(target.source for target in targets.values()), *key_lists.values(), SPLIT, ROW_HASH]
    names += [rows.list_key] if rows.list_key else []
    encoded = rows.in_tasks(names).then(partial(_encode, folder, targets, key_lists, rows.list_key, seed))
    return encoded, types | dict.fromkeys(targets, "float") | dict.fromkeys(key_lists, "binary")


def split_totals(spark: SparkSession, table: Snapshot, *, id_columns: Sequence[str]) -> dict[str, SplitTotals]:
    """Count each split's rows and sum its labels. In the validation split, also count the unknown ids."""
    # Each split has a pair of totals for the label (rows, sum), and then a pair for each id column (ids, unknown ids).
    shape = (len(SPLITS), 1 + len(id_columns), 2)

    def totals_of(path: str, split_name: str) -> Iterator[pa.RecordBatch]:
        totals = np.zeros(shape)
        names = [LABEL, *(id_columns if split_name == "validation" else ())]
        for batch in read_file(path, names):
            labels, *ids = (unpack(batch[name], "float32" if name == LABEL else "int32") for name in names)
            pairs = [
                (len(labels), labels.sum(dtype=np.float64)),
                *((len(each), np.sum(each == UNKNOWN_INDEX)) for each in ids),
            ]
            totals[SPLITS.index(split_name), : len(pairs)] += pairs
        yield batch_of({"totals": totals.ravel()})

    def added_up(batches: Iterable[pa.RecordBatch]) -> list[float]:
        return sum((batch["totals"].to_numpy() for batch in batches), np.zeros(math.prod(shape))).tolist()

    pieces = [
        (partial(totals_of, file.path, name), file.size if name == "validation" else 4 * file.rows)
        for name, files in partition_files(table).items()
        for file in files
        if name in SPLITS
    ]
    sums = np.sum(ArrowRows.of_pieces(spark, pieces).results(added_up), axis=0).reshape(shape)
    return {
        name: SplitTotals(int(each[0, 0]), each[0, 1], *each[1:].T) for name, each in zip(SPLITS, sums, strict=True)
    }


def _encode(
    folder: str,
    targets: Mapping[str, Target],
    key_lists: Mapping[str, str],
    list_key: str | None,
    seed: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    encoder = shared_encoder(folder)
    bags, names = layout.bag_columns(encoder.features), layout.column_types(encoder.features)
    for batch in large_batches(batches):
        columns = named_columns(batch)
        encoded = encoder.encode(columns)
        arrays = {name: pack(encoded[name], encoded[bags[name]]) if name in bags else encoded[name] for name in names}
        arrays |= {name: target.of(columns) for name, target in targets.items()}
        for name, source in key_lists.items():
            lists = columns[source]
            arrays[name] = pack(lists.flatten().to_numpy(), pc.list_value_length(lists).fill_null(0).to_numpy())
        yield with_sort_keys(
            arrays, columns[SPLIT], columns[ROW_HASH], columns[list_key] if list_key else None, seed=seed
        )
