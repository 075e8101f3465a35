"""Results to a Delta table, or to one CSV file."""

import csv
import io
import os
import re
import shutil
import uuid
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.columns import column
from rec_spark.sources.files import format_by_name, looks_like_table
from rec_spark.sources.formulas import escaped_name, escaped_text


@dataclass(frozen=True)
class Destination:
    """A Delta path, a table or a CSV file. One whose contents would be lost is refused here, before any work."""

    name: str
    partition: str | None = None
    """`column=value`: add that column, and replace only the rows that have that value."""

    def __post_init__(self) -> None:
        path = storage.absolute(self.name)
        filesystem, name = storage.locate(path)
        if self.partition is not None and (self._is_csv or not re.fullmatch(r"\w+=.+", self.partition)):
            raise RecSparkError("--partition takes column=value, such as day=2025-01-31, and needs a Delta output.")
        if self._is_csv:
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
        return looks_like_table(self.name) and not storage.exists(storage.absolute(self.name))

    @property
    def example_files(self) -> list[str]:
        """Names like those that a write makes in the table's folder. A CSV file has none."""
        if self._is_csv:
            return []
        rows = f"part-00000-{uuid.UUID(int=0)}-c000.snappy.parquet"
        return [storage.join(self.partition or "", rows), f"_delta_log/{0:020d}.json"]

    def write(self, frame: DataFrame, *, scratch: str) -> None:
        """Replace the rows in one step, once all are computed."""
        path = storage.absolute(self.name)
        if self._is_csv:
            return _write_csv(frame, path, storage.join(scratch, uuid.uuid4().hex))
        in_catalog = self.in_catalog
        location = self.name if in_catalog else path
        key, _, value = (self.partition or "").partition("=")
        if key.lower() in map(str.lower, frame.columns):
            raise RecSparkError(f"The rows have a column named {key!r} already. Give --partition another.")
        frame = frame.withColumn(key, F.lit(value)) if key else frame
        if key and tables.exists(frame.sparkSession, location, in_catalog=in_catalog):
            tables.replace_partition(frame, location, in_catalog=in_catalog, column=key, value=value)
        else:
            tables.overwrite(frame, location, in_catalog=in_catalog, partition_by=key)
        return None

    @property
    def _is_csv(self) -> bool:
        return self.name.lower().endswith(".csv")


def _write_csv(frame: DataFrame, path: str, parts: str) -> None:
    """Tasks write parts in parallel, which are then streamed into one file."""
    cells = frame.select(*(_cell(field).alias(f"c{place}") for place, field in enumerate(frame.schema)))
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(map(escaped_name, frame.columns))
    try:
        cells.write.csv(parts, escape='"', emptyValue="", ignoreLeadingWhiteSpace=False, ignoreTrailingWhiteSpace=False)
        names = [name for name in storage.children(parts) if name.startswith("part-")]
        with storage.replacing(path) as file:
            file.write(header.getvalue().encode())
            for name in sorted(names, key=lambda name: (int(name.split("-")[1]), name)):
                with storage.open_file(storage.join(parts, name)) as part:
                    shutil.copyfileobj(part, file)
    finally:
        storage.remove(parts)


def _cell(field: T.StructField) -> Column:
    value = column(field.name)
    if isinstance(field.dataType, T.StringType):
        return escaped_text(value)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(value)
    return F.base64(value) if isinstance(field.dataType, T.BinaryType) else value
