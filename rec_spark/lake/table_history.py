"""Which earlier versions of a user's Delta table can be read."""

from datetime import date

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from rec_spark.lake.columns import column
from rec_spark.lake.faults import is_missing_file
from rec_spark.lake.tables import Snapshot, VersionGoneError, identifier


def is_readable(spark: SparkSession, table: Snapshot) -> bool:
    """Whether a version's rows are still there. After a vacuum the log may describe a version whose files are gone."""
    try:
        frame = table.read(spark)
        if not table.has_latest_rows(spark):
            # The log alone could answer a count, so every file is made to give a value.
            frame.agg(F.max(F.hash(column(frame.columns[0]).cast("string")))).collect()
    except VersionGoneError:
        return False
    except (PySparkException, Py4JJavaError) as error:
        if not is_missing_file(error):
            raise
        return False
    return True


def last_version_on(spark: SparkSession, table: Snapshot, day: date) -> int | None:
    """Return the last version of that day, or None if the table is younger or that version is gone."""
    history = spark.sql(f"DESCRIBE HISTORY {identifier(table.location, table.in_catalog)}")
    version = history.where(F.to_date("timestamp") <= F.lit(day)).agg(F.max("version")).collect()[0][0]
    if version is None or not is_readable(spark, table.model_copy(update={"version": version})):
        return None
    return version
