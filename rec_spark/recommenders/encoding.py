"""Encoding rows with the fitted features on Spark, and summing up the encoded table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.features import layout
from rec_spark.features.encoder import columns_of, shared_encoder
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.lake.arrow import TOTALS, ArrowMap, collect_totals, large_batches, totals_batch, with_positional_names
from rec_spark.lake.encoded_table import PARTITION, SORT_SCHEMA, sort_columns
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


def encode(
    rows: DataFrame,
    features: FittedFeatures,
    *,
    folder: str,
    targets: Mapping[str, Column],
    list_key: Column | None,
    seed: int,
    key_lists: Mapping[str, Column] | None = None,
) -> ArrowMap:
    """Return the encoded feature columns of `rows`, then the `targets`, the packed `key_lists` and the sort keys."""
    bags = layout.bag_columns(features)
    types = layout.column_types(features)
    feature_fields = [f"{name} {'binary' if name in bags else _SQL_TYPES[dtype]}" for name, dtype in types.items()]
    target_fields = [f"{name} float" for name in targets]
    key_lists = key_lists or {}
    schema = ", ".join([*feature_fields, *target_fields, *(f"{name} binary" for name in key_lists), SORT_SCHEMA])
    passed_through = {name: value.cast("float") for name, value in targets.items()}
    passed_through |= {**key_lists, **sort_columns(seed, list_key)}
    inputs = with_positional_names(rows, [*features.columns, *passed_through.values()])
    return ArrowMap(inputs, partial(_encode, folder, list(types), list(passed_through)), schema)


def split_totals(encoded: DataFrame, *, id_columns: Sequence[str]) -> dict[str, SplitTotals]:
    """Count each split's rows and sum its labels. In the validation split, also count the unknown ids."""
    # Each split has a pair of totals for the label (rows, sum), and then a pair for each id column (ids, unknown ids).
    shape = (len(SPLITS), 1 + len(id_columns), 2)

    def sum_totals(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros(shape)
        for batch in batches:
            for split_name in batch[PARTITION].unique().to_pylist():
                rows = batch.filter(pc.equal(batch[PARTITION], split_name))
                label_totals, *id_totals = totals[SPLITS.index(split_name)]
                labels = unpack(rows[LABEL], "float32")
                label_totals += len(labels), labels.sum(dtype=np.float64)
                if split_name == "validation":
                    for name, column_totals in zip(id_columns, id_totals, strict=True):
                        ids = unpack(rows[name], "int32")
                        column_totals += len(ids), np.sum(ids == UNKNOWN_INDEX)
        yield totals_batch(totals.ravel())

    # The splits are scanned separately, so that only the validation split's ids are read.
    validation = encoded.where(F.col(PARTITION) == "validation").select(PARTITION, LABEL, *id_columns)
    others = encoded.where(F.col(PARTITION).isin("train", "test")).select(PARTITION, LABEL)
    task_totals = validation.mapInArrow(sum_totals, TOTALS).unionByName(others.mapInArrow(sum_totals, TOTALS))
    totals_by_split = {}
    for split_name, totals in zip(SPLITS, collect_totals(task_totals, math.prod(shape)).reshape(shape), strict=True):
        row_count, label_sum = totals[0]
        id_counts, unknown_counts = totals[1:].T
        totals_by_split[split_name] = SplitTotals(int(row_count), label_sum, id_counts, unknown_counts)
    return totals_by_split


def _encode(
    folder: str, names: list[str], passed_through: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    encoder = shared_encoder(folder)
    bags = layout.bag_columns(encoder.features)
    for batch in large_batches(batches):
        encoded = encoder.encode(columns_of(batch, encoder.features.columns))
        arrays = [
            pack(encoded[name], encoded[bags[name]]) if name in bags else pa.array(encoded[name]) for name in names
        ]
        passed_arrays = [_packed_if_list(array) for array in batch.columns[-len(passed_through) :]]
        yield pa.record_batch([*arrays, *passed_arrays], [*names, *passed_through])


def _packed_if_list(array: pa.Array) -> pa.Array:
    if not pa.types.is_list(array.type):
        return array
    return pack(array.flatten().to_numpy(), pc.list_value_length(array).fill_null(0).to_numpy())
