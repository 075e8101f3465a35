"""Read SVMlight and LETOR files as the columns `label`, `qid` and `f1` to `fN`. An omitted feature is 0."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.arrow import map_batches
from rec_spark.lake.columns import as_valid_text
from rec_spark.sources.downloads import Cache
from rec_spark.sources.files import COMPRESSED, File, list_files, load
from rec_spark.sources.identity import with_file_position
from rec_spark.sources.parsing import FAULT, POSITION

MAX_FEATURES = 10_000
_NUMBER = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_LINE = rf"^{_NUMBER}(?:\s++qid:\S++)?+(?:\s++\d{{1,9}}+:{_NUMBER})*+$"
_GROUP_SIZE_SUFFIXES = (".query", ".group")


def holds_group_sizes(file: File) -> bool:
    return file.name.endswith(_GROUP_SIZE_SUFFIXES)


def with_sizes_stamp(file: File) -> File:
    """Return the file, marked so that it counts as changed whenever the file of group sizes beside it changes."""
    sizes = _sizes_beside(file)
    if sizes is None:
        return file
    return replace(file, changed=f"{file.changed}, {sizes.name} {sizes.size} {sizes.changed}")


def read_svmlight(
    spark: SparkSession, files: list[File], *, wanted: Collection[str], cache: Cache
) -> tuple[DataFrame, dict[str, str]]:
    """Return the rows, and each file's path by the path that Spark reads."""
    paths = {_with_query_ids(file, cache): file.path for file in files}
    line = F.regexp_replace("value", r"^\s+|\s*(#.*)?$", "")
    lines = with_file_position(load(spark.read.format("text"), "", list(paths))).withColumn("line", line)
    lines = lines.where(F.col("line") != "")
    valid = F.col("line").rlike(_LINE)
    is_undecoded = F.col("line").contains("\ufffd") & (as_valid_text("value") != F.col("value"))
    reason = F.when(~valid, "it is not `label qid:1 1:0.5 ...`: ").when(is_undecoded, "it is not text in utf-8: ")
    parsed = lines.select(
        F.when(valid, F.regexp_extract("line", r"^(\S+)", 1)).alias("label"),
        F.nullif(F.regexp_extract("line", r"qid:(\S+)", 1), F.lit("")).alias("qid"),
        F.concat(reason, as_valid_text("value")).alias(FAULT),
        POSITION,
        F.when(valid, F.regexp_extract_all("line", F.lit(r"\s(\d+):"), 1)).cast("array<int>").alias("indices"),
        F.when(valid, F.regexp_extract_all("line", F.lit(r"\s\d+:(\S+)"), 1)).cast("array<double>").alias("values"),
    )
    index_bounds = parsed.agg(F.min(F.array_min("indices")), F.max(F.array_max("indices"))).collect()[0]
    # A file to score or validate on may happen to omit the last features that the model reads.
    wanted_indices = [int(name[1:]) for name in wanted if re.fullmatch(r"f\d+", name)]
    indices = [1, *wanted_indices, *(bound for bound in index_bounds if bound is not None)]
    first, last = min(indices), max(indices)
    if last > MAX_FEATURES:
        raise RecSparkError(
            f"{files[0].path} has the feature {last:,}, and the limit is {MAX_FEATURES:,} dense features."
        )
    features = ", ".join(f"f{index} double" for index in range(first, last + 1))
    position = f"{POSITION} {parsed.schema[POSITION].dataType.simpleString()}"
    schema = f"label string, qid string, {FAULT} string, {position}, {features}"
    return map_batches(parsed, partial(_to_dense, first, last), schema), paths


def _to_dense(first: int, last: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Turn each row's sparse `indices` and `values` into one column for each feature from `first` to `last`."""
    kept_names = ["label", "qid", FAULT, POSITION]
    names = [*kept_names, *(f"f{index}" for index in range(first, last + 1))]
    for batch in batches:
        value_counts = pc.list_value_length(batch["indices"]).fill_null(0).to_numpy()
        row_of_value = np.repeat(np.arange(batch.num_rows), value_counts)
        feature_of_value = batch["indices"].flatten().to_numpy() - first
        dense = np.zeros((last - first + 1, batch.num_rows))
        dense[feature_of_value, row_of_value] = batch["values"].flatten().to_numpy()
        yield pa.record_batch([*(batch[name] for name in kept_names), *map(pa.array, dense)], names)


def _sizes_beside(file: File) -> File | None:
    candidates = [COMPRESSED.sub("", file.path) + suffix for suffix in _GROUP_SIZE_SUFFIXES]
    return next((list_files(path)[0] for path in candidates if storage.exists(path)), None)


def _with_query_ids(file: File, cache: Cache) -> str:
    """Return the file's path or, if it has a file of group sizes, that of a copy with a `qid` on each line.

    LightGBM and XGBoost keep each query's number of rows in such a file, beside the rows.
    """
    sizes = _sizes_beside(file)
    if sizes is None:
        return file.path

    def write(copy: IO[bytes]) -> None:
        with storage.open_text(file.path) as lines, storage.open_text(sizes.path) as counts:
            queries = (number for number, count in enumerate(filter(str.strip, counts), 1) for _ in range(int(count)))
            rows = (line for line in lines if line.partition("#")[0].strip())
            try:
                for row, query in zip(rows, queries, strict=True):
                    label, *rest = row.split()
                    copy.write(" ".join([label, f"qid:{file.name.replace(' ', '_')}-{query}", *rest]).encode() + b"\n")
            except ValueError:
                raise RecSparkError(f"The counts in {sizes.path} do not add up to the rows of {file.path}.") from None

    return cache.staged((file, sizes), COMPRESSED.sub("", file.name), write)
