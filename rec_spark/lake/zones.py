"""The time zone of a Spark session, which may be the user's and differ from the pipeline's."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark.lake.columns import column

ZONE_SETTING = "spark.sql.session.timeZone"
_NAMES_OF_UTC = ("Etc/UTC", "GMT", "Z", "+00:00")


def session_zone(spark: SparkSession) -> str:
    zone = str(spark.conf.get(ZONE_SETTING))
    return "UTC" if zone in _NAMES_OF_UTC else zone


def midnights_as_dates(frame: DataFrame, name: str, zone: str) -> DataFrame:
    """Turn a column of timestamps into dates if all are midnights in `zone`, as a session in that zone makes them."""
    if dict(frame.dtypes).get(name) != "timestamp":
        return frame
    local = F.convert_timezone(F.lit(session_zone(frame.sparkSession)), F.lit(zone), column(name).cast("timestamp_ntz"))
    day = local.cast("date")
    return frame.withColumn(name, day) if frame.where(local != day.cast("timestamp_ntz")).isEmpty() else frame
