"""Results to a Delta table, or to one CSV file."""

import csv
import io
import os
import re
import shutil
import uuid

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.columns import column
from rec_spark.lake.files import format_by_name, looks_like_table

# What a spreadsheet would run as a formula. A plain number with a sign is not one.
_FORMULA = r"^(?![-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$)[-+=@\t\r]"


def check_destination(destination: str) -> None:
    """Refuse, before any work, a destination whose contents would be lost or whose name would mislead."""
    path = storage.absolute(destination)
    filesystem, name = storage.locate(path)
    if _is_csv(destination):
        if filesystem.isdir(name):
            raise RecSparkError(f"{destination} is a folder, so a CSV file cannot be written there.")
    elif format_by_name(os.path.basename(path)) or path.endswith((".txt", ".gz", ".xlsx")):
        raise RecSparkError(f"The output is a Delta path, a table, or a file that ends in .csv, and not {destination}.")
    elif (filesystem.isfile(name) or storage.children(path)) and not tables.is_delta(path):
        raise RecSparkError(f"{destination} is not a Delta table, and is not empty. Choose another output.")


def write_output(frame: DataFrame, destination: str, *, scratch: str) -> None:
    """Replace `destination` with the frame's rows, in one step, once all are computed."""
    path = storage.absolute(destination)
    if _is_csv(destination):
        _write_csv(frame, path, storage.join(scratch, uuid.uuid4().hex))
    elif looks_like_table(destination) and not storage.exists(path):
        tables.overwrite(frame, destination, in_catalog=True)
    else:
        tables.overwrite(frame, path)


def _is_csv(destination: str) -> bool:
    return destination.lower().endswith(".csv")


def _write_csv(frame: DataFrame, path: str, parts: str) -> None:
    """Tasks write parts in parallel, which are then streamed into one file."""
    cells = frame.select(*(_cell(field).alias(f"c{place}") for place, field in enumerate(frame.schema)))
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(
        f"'{name}" if re.match(_FORMULA, name) else name for name in frame.columns
    )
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
        return F.when(value.rlike(_FORMULA), F.concat(F.lit("'"), value)).otherwise(value)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(value)
    return F.base64(value) if isinstance(field.dataType, T.BinaryType) else value
