"""The table of the rows that a stream could not read. One of them never stops it."""

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.datasets.forgotten import rejects_without_forgotten
from rec_spark.lake import delta_log, own_tables
from rec_spark.lake.data_files import write_files
from rec_spark.lake.delta_log import TableFiles
from rec_spark.lake.tables import Snapshot
from rec_spark.lake.tasks import ArrowRows
from rec_spark.terminal import warn
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context

STREAM_REJECTS = f"{layout.TABLES}/stream_rejects"


def append_rejects(context: Context, rejected: DataFrame) -> None:
    """`rejected` has `source`, `reason` and `row`."""
    location = context.path(STREAM_REJECTS)
    rows = rejects_without_forgotten(context, rejected)
    with own_tables.new_files(location) as folder:
        files = write_files(ArrowRows.of_frame(rows), folder)
        versions = delta_log.versions(location)
        if versions and own_tables.appendable(last := Snapshot(location=location, version=versions[-1])):
            own_tables.append(last, files)
        else:
            own_tables.commit(context.spark, location, TableFiles(rows.schema, files))
    if count := sum(file.rows for file in files):
        warn(f"{count:,} rows cannot be read, and are in {storage.without_secrets(location)}.")
