"""Applying the fitted features on Spark, and adding up what the encoded table holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.features import layout
from rec_spark.features.encoder import columns_of, shared_encoder
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.lake.arrow import TOTALS, large_batches, summed, totals_batch, with_positional_names
from rec_spark.lake.encoded_table import PARTITION, SORT_SCHEMA, sort_columns
from rec_spark.readers.packing import pack, unpack
from rec_spark.tasks.task import LABEL

_SQL_TYPES = {"int32": "int", "float32": "float"}


def encode(
    rows: DataFrame,
    features: FittedFeatures,
    *,
    folder: str,
    targets: Mapping[str, Column],
    list_key: Column | None,
    seed: int,
) -> DataFrame:
    """`rows` as the encoded columns, their `targets` and their `sort_columns`."""
    bags = layout.bag_columns(features)
    types = layout.column_types(features)
    own = [f"{name} {'binary' if name in bags else _SQL_TYPES[kind]}" for name, kind in types.items()]
    passed = {name: value.cast("float") for name, value in targets.items()} | sort_columns(seed, list_key)
    schema = ", ".join([*own, *(f"{name} float" for name in targets), SORT_SCHEMA])
    apply = partial(_encode, folder, list(types), list(passed))
    return with_positional_names(rows, [*features.columns, *passed.values()]).mapInArrow(apply, schema)


def split_totals(encoded: DataFrame, *, unknown_in: Sequence[str]) -> dict[str, np.ndarray]:
    """For each split: its rows, the sum of its labels, then each of `unknown_in`'s ids and its unknown ids."""
    parts = {"train": 0, "validation": 1, "test": 2}
    width = 2 + 2 * len(unknown_in)

    def sum_totals(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros((len(parts), width))
        for batch in batches:
            for split_name in batch[PARTITION].unique().to_pylist():
                own = batch.filter(pc.equal(batch[PARTITION], split_name))
                labels = unpack(own[LABEL], "float32")
                totals[parts[split_name], :2] += len(labels), labels.sum(dtype=np.float64)
                for place, name in enumerate(batch.schema.names[2:], 1):
                    ids = unpack(own[name], "int32")
                    totals[parts[split_name], 2 * place : 2 * place + 2] += len(ids), np.sum(ids == UNKNOWN_INDEX)
        yield totals_batch(totals.ravel())

    # Only the validation split's ids are read.
    validation = encoded.where(F.col(PARTITION) == "validation").select(PARTITION, LABEL, *unknown_in)
    others = encoded.where(F.col(PARTITION).isin("train", "test")).select(PARTITION, LABEL)
    both = validation.mapInArrow(sum_totals, TOTALS).unionByName(others.mapInArrow(sum_totals, TOTALS))
    return dict(zip(parts, summed(both, len(parts) * width).reshape(-1, width), strict=True))


def _encode(
    folder: str, names: list[str], passed: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    encoder = shared_encoder(folder)
    bags = layout.bag_columns(encoder.features)
    for batch in large_batches(batches):
        encoded = encoder.encode(columns_of(batch, encoder.features.columns))
        arrays = [
            pack(encoded[name], encoded[bags[name]]) if name in bags else pa.array(encoded[name]) for name in names
        ]
        yield pa.record_batch([*arrays, *batch.columns[-len(passed) :]], [*names, *passed])
