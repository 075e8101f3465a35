"""Find a column `timestamp` that the config does not name, so that a timed log is not split at random."""

from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType

from rec_spark.config.columns import names_of
from rec_spark.config.root import DEFAULT_TIME_COLUMN
from rec_spark.datasets.opening import main_source_of, source_reader
from rec_spark.lake.columns import column
from rec_spark.sources.times import parse_time
from rec_spark.workspace.context import Context

_FIRST_ROWS = 10_000


def has_unnamed_time(context: Context) -> bool:
    """Whether the source has that column, most of its first values are times, and not all its times are the same."""
    config, name = context.config, DEFAULT_TIME_COLUMN
    reader = source_reader(context, wanted=[*names_of(config.required_columns()), name], numbers=config.number_patterns)
    source = reader.open(main_source_of(context))
    if name not in source.frame.columns or not isinstance(data_type := source.frame.schema[name].dataType, AtomicType):
        return False
    time, _ = parse_time(column(name), data_type, source.with_time_settled(name, earlier=None).value_format.time)
    times = source.frame.select(F.unix_micros(time).alias("micros"))
    first, count, total = times.limit(_FIRST_ROWS).agg(F.min("micros"), F.count("micros"), F.count("*")).collect()[0]
    return 2 * count > total and not times.where(F.col("micros") != first).isEmpty()
