"""A session's settings, of which serverless compute refuses to read or to change all but a few."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession


def setting(spark: SparkSession, key: str, default: str = "") -> str:
    """Return a setting, or the default if it is not set or the platform refuses to tell."""
    try:
        return spark.conf.get(key, None) or default
    except PySparkException:
        return default


@contextmanager
def with_settings(spark: SparkSession, settings: Mapping[str, str], *, only_for_speed: bool = False) -> Iterator[None]:
    """Change some settings for this block only, since the session may be the user's.

    With `only_for_speed`, those that the platform refuses stay as they are.
    """
    with ExitStack() as stack:
        for key, value in settings.items():
            try:
                previous_value = spark.conf.get(key, None)
                spark.conf.set(key, value)
            except PySparkException:
                if not only_for_speed:
                    raise
                continue
            if previous_value is None:
                stack.callback(spark.conf.unset, key)
            else:
                stack.callback(spark.conf.set, key, previous_value)
        yield
