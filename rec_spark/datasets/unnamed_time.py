"""Find a column `timestamp` that the config does not name, so that a timed log is not split at random."""

from pyspark.sql.types import AtomicType

from rec_spark.config.columns import names_of
from rec_spark.config.root import DEFAULT_TIME_COLUMN
from rec_spark.datasets.opening import main_source_of, source_reader
from rec_spark.features.time_parsing import parse_times
from rec_spark.sources.spark_values import parsed_time
from rec_spark.workspace.context import Context

_FIRST_ROWS = 10_000


def has_unnamed_time(context: Context) -> bool:
    """Whether the source has that column, most of its first values are times, and not all its times are the same."""
    config, name = context.config, DEFAULT_TIME_COLUMN
    reader = source_reader(context, wanted=[*names_of(config.required_columns()), name], numbers=config.number_patterns)
    source = reader.open(main_source_of(context))
    if name not in source.frame.columns or not isinstance(source.frame.schema[name].dataType, AtomicType):
        return False
    form = source.with_time_settled(name, earlier=None).value_format.time
    batches = source.in_tasks([name]).head(_FIRST_ROWS)
    parsed = [parse_times(batch[name], form) for batch in batches]
    times = [micros for each in parsed for micros in each.local[each.is_valid].tolist()]
    if 2 * len(times) <= sum(batch.num_rows for batch in batches):
        return False
    every_time = source.frame.select(parsed_time(source.frame, name, form).alias(name)).dropna()
    return len(set(times)) > 1 or every_time.distinct().limit(2).count() > 1
