"""The encoded table: what training reads, shuffled and cut into files of a bounded size."""

import math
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
from rec_spark.lake import tables
from rec_spark.lake.arrow import TOTALS, by_position, large_batches, summed, totals_batch, whole_lists
from rec_spark.lake.splits import PART, ROW_HASH
from rec_spark.readers.packing import pack, unpack

SPLIT = "split"
PLACING = f"{SPLIT} string, order long, key long"
# Beside the three splits, the table of a model with implicit feedback has a row for each item.
CATALOGUE = "catalogue"
# A reader holds up to three files.
_BYTES_PER_FILE, _MOST_ROWS_PER_FILE = 48 * 2**20, 500_000
_FILES_PER_TASK = 4
USUAL_BAG_SIZE = 16
_SQL_TYPES = {"int32": "int", "float32": "float"}


def placing(seed: int, list_key: Column | None = None) -> dict[str, Column]:
    """The last columns of rows on their way to `write_encoded`: their split, and the two keys to sort them by."""
    order = F.xxhash64(F.col(ROW_HASH), F.lit(seed))
    return {SPLIT: F.col(PART), "order": order, "key": order if list_key is None else F.xxhash64(list_key, F.lit(seed))}


def encode(
    rows: DataFrame,
    features: FittedFeatures,
    *,
    folder: str,
    targets: Mapping[str, Column],
    list_key: Column | None,
    seed: int,
) -> DataFrame:
    """`rows` as the encoded columns, their `targets` and their `placing`."""
    bags = layout.bag_columns(features)
    types = layout.column_types(features, weighted=layout.WEIGHT in targets)
    own = [
        f"{name} {'binary' if name in bags else _SQL_TYPES[kind]}"
        for name, kind in types.items()
        if name not in targets
    ]
    passed = {name: value.cast("float") for name, value in targets.items()} | placing(seed, list_key)
    schema = ", ".join([*own, *(f"{name} float" for name in targets), PLACING])
    apply = partial(_encode, folder, [name for name in types if name not in targets], list(passed))
    return by_position(rows, [*features.columns, *passed.values()]).mapInArrow(apply, schema)


def write_encoded(
    encoded: DataFrame, location: str, *, rows: int, list_length: float | None = None, packed: float = USUAL_BAG_SIZE
) -> tables.Snapshot:
    """Shuffle and store the rows. With `list_length`, each list becomes one row, which nothing can then cut.

    `packed` is about how many numbers a binary cell holds.
    """
    width = sum(4 * packed if kind == "binary" else 4 for _, kind in encoded.dtypes)
    rows_per_file = min(math.ceil(_BYTES_PER_FILE / width), _MOST_ROWS_PER_FILE)
    shuffled = encoded.repartition(math.ceil(rows / rows_per_file / _FILES_PER_TASK), "key")
    shuffled = shuffled.sortWithinPartitions(SPLIT, "key", "order").drop("order")
    if list_length:
        schema = ", ".join(f"{name} {'string' if name == SPLIT else 'binary'}" for name in shuffled.columns[:-1])
        shuffled = shuffled.mapInArrow(_pack_lists, schema)
    options = tables.PLAIN_FILES | {"maxRecordsPerFile": str(math.ceil(rows_per_file / (list_length or 1)))}
    return tables.overwrite(shuffled.drop("key"), location, partition_by=SPLIT, options=options)


def sums(encoded: DataFrame, *, unknown_in: Sequence[str]) -> dict[str, np.ndarray]:
    """For each split: its rows, the sum of its labels, then each of `unknown_in`'s ids and its unknown ids."""
    parts = {"train": 0, "validation": 1, "test": 2}
    width = 2 + 2 * len(unknown_in)

    def add_up(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        totals = np.zeros((len(parts), width))
        for batch in batches:
            for part in batch[SPLIT].unique().to_pylist():
                own = batch.filter(pc.equal(batch[SPLIT], part))
                labels = unpack(own[layout.LABEL], "float32")
                totals[parts[part], :2] += len(labels), labels.sum(dtype=np.float64)
                for place, name in enumerate(batch.schema.names[2:], 1):
                    ids = unpack(own[name], "int32")
                    totals[parts[part], 2 * place : 2 * place + 2] += len(ids), np.sum(ids == UNKNOWN_INDEX)
        yield totals_batch(totals.ravel())

    # Only the validation split's ids are read.
    validation = encoded.where(F.col(SPLIT) == "validation").select(SPLIT, layout.LABEL, *unknown_in)
    others = encoded.where(F.col(SPLIT).isin("train", "test")).select(SPLIT, layout.LABEL)
    both = validation.mapInArrow(add_up, TOTALS).unionByName(others.mapInArrow(add_up, TOTALS))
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


def _pack_lists(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch, lengths in whole_lists(batches):
        starts = np.cumsum(lengths) - lengths
        arrays = []
        for name, values in zip(batch.schema.names[:-1], batch.columns, strict=False):
            if name == SPLIT:
                arrays.append(values.take(starts))
            elif pa.types.is_binary(values.type):
                sizes = pc.binary_length(values).to_numpy()
                arrays.append(pack(unpack(values, "uint8"), np.add.reduceat(sizes, starts)))
            else:
                arrays.append(pack(values.to_numpy(), lengths))
        yield pa.record_batch(arrays, batch.schema.names[:-1])
