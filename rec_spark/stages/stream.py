"""`stream`: check its output, and trigger it once or every `serving.every`."""

import time

from pyspark.sql import SparkSession

from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import VERSION
from rec_spark.errors import RecSparkError
from rec_spark.family import CanStream
from rec_spark.lake import tables
from rec_spark.serving.runtime import check_top
from rec_spark.sources.destination import Destination
from rec_spark.stages.outputs import checked_output
from rec_spark.workspace.context import Context


def stream(
    context: Context,
    family: CanStream,
    *,
    once: bool,
    output: str | None,
    top: int,
    overwrite: bool,
    config_file: str | None,
) -> None:
    config = context.config
    assert isinstance(config, RecommenderConfig)
    if not config.serving.live:
        raise RecSparkError(
            "`stream` is for a model that follows it. Set `serving.live: true`, and run `rec-spark run`."
        )
    check_top(top)
    destination, is_ours = Destination(output) if output else None, False
    if destination:
        if destination.is_csv:
            raise RecSparkError("`stream` merges rows into its output, so that must be a Delta path or a table.")
        is_ours = _is_list_table(context.spark, destination)
        checked_output(context, destination, {}, config_file=config_file, overwrite=overwrite or is_ours)
    trigger = family.stream_trigger(destination, top=top, is_ours=is_ours)
    while True:
        started = time.monotonic()
        trigger()
        if once:
            return
        time.sleep(max(started + seconds(config.serving.every) - time.monotonic(), 0))


def _is_list_table(spark: SparkSession, destination: Destination) -> bool:
    """Whether the destination has the columns that `stream` writes. A merge into it then loses no other rows."""
    if not tables.exists(spark, destination.location, in_catalog=destination.in_catalog):
        return False
    columns = tables.latest(spark, destination.location, in_catalog=destination.in_catalog).read(spark).columns
    return columns[1:] == ["items", "scores", VERSION, "listed_at"]
