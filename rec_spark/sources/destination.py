"""Write results to a Delta table or to one CSV file."""

import csv
import io
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.columns import column
from rec_spark.sources.earlier_output import MARK
from rec_spark.sources.files import format_by_name, is_catalog_table
from rec_spark.sources.formulas import escaped_name, escaped_text

Partition = str | Mapping[str, object] | None
"""`column=value`, or a mapping of one column to its value."""


def partition_text(partition: Partition) -> str | None:
    if partition is None or isinstance(partition, str):
        return partition
    if isinstance(partition, Mapping) and len(partition) == 1:
        ((key, value),) = partition.items()
        if re.fullmatch(r"\w+", str(key)) and value is not None:
            return f"{key}={value}"
    raise RecSparkError(
        f"`partition` takes one column and its value, as in {{'day': '2025-01-31'}}, not {partition!r}."
    )


@dataclass(frozen=True)
class Destination:
    """A Delta path, a catalog table or a CSV file. A path that holds other data is refused before any work starts."""

    name: str
    partition: str | None = None
    """If given as `column=value`, that column is added, and only the rows with that value are replaced."""

    def __post_init__(self) -> None:
        path = storage.absolute(self.name)
        filesystem, name = storage.locate(path)
        if self.partition is not None and (self.is_csv or not re.fullmatch(r"\w+=.+", self.partition)):
            raise RecSparkError("--partition takes column=value, such as day=2025-01-31, and needs a Delta output.")
        if self.is_csv:
            if filesystem.isdir(name):
                raise RecSparkError(f"{self.name} is a folder, so a CSV file cannot be written there.")
        elif format_by_name(os.path.basename(path)) or path.endswith((".txt", ".gz", ".xlsx")):
            raise RecSparkError(
                f"The output is a Delta path, a table, or a file that ends in .csv, and not {self.name}."
            )
        elif (filesystem.isfile(name) or storage.children(path)) and not tables.is_delta(path):
            raise RecSparkError(f"{self.name} is not a Delta table, and is not empty. Choose another output.")

    @property
    def in_catalog(self) -> bool:
        return is_catalog_table(self.name)

    @property
    def example_files(self) -> list[str]:
        """Names like those of the files that a write creates in the table's folder. A CSV output has none."""
        if self.is_csv:
            return []
        data_file = f"part-00000-{uuid.UUID(int=0)}-c000.snappy.parquet"
        return [storage.join(self.partition or "", data_file), f"_delta_log/{0:020d}.json"]

    def write(self, frame: DataFrame, *, scratch: str) -> None:
        """Replace the destination's rows atomically, once all the new ones are computed."""
        location, options = self.location, {"userMetadata": MARK}
        if self.is_csv:
            _write_csv(frame, storage.absolute(self.name), storage.join(scratch, uuid.uuid4().hex))
            return
        in_catalog = self.in_catalog
        key, _, value = (self.partition or "").partition("=")
        if key.lower() in map(str.lower, frame.columns):
            raise RecSparkError(f"The rows have a column named {key!r} already. Give --partition another.")
        if key:
            frame = frame.withColumn(key, F.lit(value))
        if key and tables.exists(frame.sparkSession, location, in_catalog=in_catalog):
            tables.replace_partition(frame, location, in_catalog=in_catalog, column=key, value=value, options=options)
        else:
            tables.replace_rows(frame, location, in_catalog=in_catalog, partition_by=key, options=options)

    @property
    def location(self) -> str:
        return self.name if self.in_catalog else storage.absolute(self.name)

    @property
    def is_csv(self) -> bool:
        return self.name.lower().endswith(".csv")


def _write_csv(frame: DataFrame, path: str, parts_folder: str) -> None:
    """Let Spark's tasks write part files in parallel, and then concatenate them into one file."""
    lines = frame.select(F.concat_ws(",", *(F.coalesce(_csv_cell(field), F.lit("")) for field in frame.schema)))
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(map(escaped_name, frame.columns))
    try:
        lines.write.text(storage.for_spark(parts_folder))
        part_names = [name for name in storage.children(parts_folder) if name.startswith("part-")]
        with storage.atomic_write(path) as file:
            file.write(header.getvalue().encode())
            for name in sorted(part_names, key=_partition_order):
                with storage.open_file(storage.join(parts_folder, name)) as part_file:
                    shutil.copyfileobj(part_file, file)
    finally:
        storage.remove(parts_folder)


def _partition_order(shard_file_name: str) -> tuple[int, str]:
    partition_number = int(shard_file_name.split("-")[1])
    return partition_number, shard_file_name


def _csv_cell(field: T.StructField) -> Column:
    value = column(field.name)
    if isinstance(field.dataType, T.StringType):
        return _quoted(escaped_text(value))
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return _quoted(F.to_json(value))
    if isinstance(field.dataType, T.BinaryType):
        return _quoted(F.base64(value))
    if isinstance(field.dataType, T.TimestampType | T.TimestampNTZType):
        return F.to_csv(F.struct(value))
    return _quoted(value.cast("string")) if isinstance(field.dataType, T.UserDefinedType) else value.cast("string")


def _quoted(text: Column) -> Column:
    """Quote as Spark's CSV writer does, and also where white space at either end would be lost on reading."""
    in_quotes = F.concat(F.lit('"'), F.replace(text, F.lit('"'), F.lit('""')), F.lit('"'))
    return F.when(text.rlike(r'[,"\r\n]|^[\x00-\x20]|[\x00-\x20]$'), in_quotes).otherwise(text)
