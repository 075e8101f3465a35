"""Find out what a destination holds already, and whether rec_spark wrote it."""

import csv
import io
from dataclasses import dataclass

from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.lake import tables

MARK = "rec_spark output"
"""The user metadata of each Delta commit that writes results. Unlike a table's property, it is no other writer's."""
_ADDS_ROWS = "operation RLIKE '^(WRITE|CREATE|REPLACE|MERGE|STREAMING|COPY|CLONE|CONVERT)'"
_OVERWRITES = "operationParameters['mode'] = 'Overwrite' OR operation RLIKE 'TABLE AS SELECT'"
# The csv module refuses a longer field.
_SAMPLE_BYTES = 2**17


@dataclass(frozen=True)
class EarlierOutput:
    columns: tuple[str, ...] = ()
    partition_columns: tuple[str, ...] = ()
    is_marked: bool = False
    resembles_ours: bool = False
    """Whether it has a model's version and was written in one go, and not appended to as an archive would be."""


def earlier_table(spark: SparkSession, location: str, *, in_catalog: bool) -> EarlierOutput | None:
    if not tables.exists(spark, location, in_catalog=in_catalog):
        return None
    table = tables.identifier(location, in_catalog)
    if in_catalog:
        described = spark.sql(f"DESCRIBE TABLE EXTENDED {table}").collect()
        if not any(key == "Provider" and value.lower() == "delta" for key, value, *_ in described):
            return EarlierOutput()
    writes = spark.sql(f"DESCRIBE HISTORY {table}").where(_ADDS_ROWS).orderBy("version", ascending=False)
    last_write = writes.selectExpr("userMetadata", f"{_OVERWRITES} AS overwrites").first()
    columns = tuple(tables.latest(spark, location, in_catalog=in_catalog).read(spark).columns)
    return EarlierOutput(
        columns=columns,
        partition_columns=tuple(spark.sql(f"DESCRIBE DETAIL {table}").collect()[0]["partitionColumns"]),
        is_marked=last_write is not None and last_write["userMetadata"] == MARK,
        resembles_ours=bool(last_write and last_write["overwrites"]) and any(map(_is_version, columns)),
    )


def earlier_csv(path: str) -> EarlierOutput | None:
    """Look at a file's first and last lines only. An empty file, as `mktemp` makes, counts as none."""
    if not storage.exists(path) or not (size := storage.size(path)):
        return None
    head = storage.read_range(path, 0, _SAMPLE_BYTES).decode(errors="replace")
    tail = storage.read_range(path, max(size - _SAMPLE_BYTES, 0), size).decode(errors="replace")
    rows = csv.reader(io.StringIO(head, newline=""))
    header, first_row = next(rows), next(rows, [])
    # A row that reaches the sample's end may have been cut short, and then tells nothing.
    is_cut = size > _SAMPLE_BYTES and next(rows, None) is None
    has_one_version = is_cut or not first_row or tail.endswith(f",{first_row[-1]}\n")
    return EarlierOutput(tuple(header), resembles_ours=bool(header) and _is_version(header[-1]) and has_one_version)


def _is_version(name: str) -> bool:
    return name == "model_version" or name.endswith("_model_version")
