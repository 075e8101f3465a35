"""Number the rows that share a key, in the order of the files. A file is written again only if a number changes."""

import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.lake.blocks import blocks_of, tables_by_bucket
from rec_spark.lake.data_files import DataFile, read_file, write_file
from rec_spark.lake.tasks import ArrowRows
from rec_spark.sources.identity import KEY_HASH, OCCURRENCE

_KEYS_PER_BUCKET = 2_000_000


def numbers_within(keys: np.ndarray) -> np.ndarray:
    """Return for each row the number of earlier rows with its key."""
    order = np.argsort(keys, kind="stable")
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.arange(len(keys)) - _first_equal(keys[order])
    return numbers


def numbered_across(
    spark: SparkSession, files: Sequence[DataFile], *, earlier: Sequence[DataFile], time: str | None
) -> list[DataFile]:
    """Given files that are each numbered by themselves, continue the numbers from file to file, after `earlier`."""
    every_file = [*earlier, *files]
    if len(every_file) < 2 or not files:
        return list(files)
    bucket_count = math.ceil(sum(file.rows for file in every_file) / _KEYS_PER_BUCKET)
    pieces = [
        (partial(_counts_of_keys, file.path, number - len(earlier), bucket_count), 16 * file.rows)
        for number, file in enumerate(every_file)
    ]
    starts = ArrowRows.of_pieces(spark, pieces).shuffled(bucket_count).then(_first_numbers)
    results = starts.shuffled(math.ceil(len(files) / 4)).results(partial(_rewrite, files, time))
    numbered = list(files)
    for number, fields in (each for result in results for each in result):
        storage.remove(files[number].path)
        numbered[number] = DataFile(*fields)
    return numbered


def _counts_of_keys(path: str, number: int, bucket_count: int) -> Iterator[pa.RecordBatch]:
    """Yield each key of a file with the number that its next row would get. An earlier file's `number` is negative."""
    rows = pa.Table.from_batches(list(read_file(path, [KEY_HASH, OCCURRENCE])))
    last = rows.group_by(KEY_HASH, use_threads=False).aggregate([(OCCURRENCE, "max")])
    keys, counts = last[KEY_HASH].to_numpy(), last[f"{OCCURRENCE}_max"].to_numpy() + 1
    table = pa.table({"key": keys, "count": counts.astype(np.int64), "file": np.full(len(keys), number, np.int32)})
    yield blocks_of(table, keys % bucket_count)


def _first_numbers(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield, by file, the keys whose first row there is not their first of all."""
    for _, table in tables_by_bucket(batches):
        keys = np.sort(table["key"].to_numpy())
        table = table.filter(pc.is_in(table["key"], pa.array(keys[1:][keys[1:] == keys[:-1]])))
        is_earlier = pc.less(table["file"], 0)
        # The earlier files are numbered already, so only their highest number counts.
        last = (
            table.filter(is_earlier).group_by("key", use_threads=False).aggregate([("count", "max"), ("file", "max")])
        )
        last = last.select(["key", "count_max", "file_max"]).rename_columns(table.column_names)
        table = pa.concat_tables([last, table.filter(pc.invert(is_earlier))]).sort_by(
            [("key", "ascending"), ("file", "ascending")]
        )
        keys, counts, numbers = (values.to_numpy() for values in table.columns)
        before = np.cumsum(counts) - counts
        starts = before - before[_first_equal(keys)]
        if (moves := starts > 0).any():
            yield blocks_of(pa.table({"key": keys[moves], "start": starts[moves]}), numbers[moves])


def _rewrite(
    files: Sequence[DataFile], time: str | None, batches: Iterable[pa.RecordBatch]
) -> list[tuple[int, DataFile]]:
    written = []
    for number, starts in tables_by_bucket(batches):
        path = files[number].path
        rows = pa.Table.from_batches(list(read_file(path)))
        shifts = starts["start"].take(pc.index_in(rows[KEY_HASH], starts["key"].chunk(0))).fill_null(0)
        rows = rows.set_column(rows.column_names.index(OCCURRENCE), OCCURRENCE, pc.add(rows[OCCURRENCE], shifts))
        written.append((number, write_file(posixpath.dirname(path), rows, time=time)))
    return written


def _first_equal(sorted_keys: np.ndarray) -> np.ndarray:
    """Return for each key the position of the first that equals it."""
    is_first = np.concatenate([[True], sorted_keys[1:] != sorted_keys[:-1]])[: len(sorted_keys)]
    return np.maximum.accumulate(np.where(is_first, np.arange(len(sorted_keys)), 0))
