"""Taking what is new in a stream, with Spark's Structured Streaming."""

from urllib.parse import parse_qsl, urlsplit

import pyspark
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.installation import spark_release
from rec_spark.lake.spark_versions import scala_version
from rec_spark.lake.tables import Snapshot, table_name

_TOPIC_SCHEME = "kafka://"
_MESSAGES_PER_BATCH = 2_000_000


def is_topic(source: object) -> bool:
    return isinstance(source, str) and source.startswith(_TOPIC_SCHEME)


def topic_stream(spark: SparkSession, source: str) -> DataFrame:
    """Read `kafka://host:port/topic`. The URL's query has further options of Spark's Kafka source."""
    url = urlsplit(source)
    if not (url.netloc and url.path.strip("/")):
        raise RecSparkError(f"A topic is written kafka://host:port/topic, and not {storage.without_secrets(source)}.")
    options = {
        "kafka.bootstrap.servers": url.netloc,
        "subscribe": url.path.strip("/"),
        "startingOffsets": "earliest",
        "maxOffsetsPerTrigger": str(_MESSAGES_PER_BATCH),
    }
    try:
        messages = spark.readStream.format("kafka").options(**options | dict(parse_qsl(url.query))).load()
    except AnalysisException as error:
        if "find data source" not in str(error).lower():
            raise
        raise RecSparkError(
            f"This Spark session cannot read Kafka. Start it with --packages {kafka_package()}."
        ) from None
    return messages.select(F.col("value").cast("string"))


def table_stream(spark: SparkSession, snapshot: Snapshot) -> DataFrame:
    """Read the rows that a Delta table gains after a version. A commit that rewrites a file gives its rows again."""
    reader = spark.readStream.format("delta").options(startingVersion=str(snapshot.version + 1), ignoreChanges="true")
    return (
        reader.table(table_name(snapshot.location))
        if snapshot.in_catalog
        else reader.load(storage.for_spark(snapshot.location))
    )


def take_batches(stream: DataFrame, folder: str) -> list[str]:
    """Store what is new in a folder of Parquet files for each batch, and return all such folders in their order.

    The caller removes each once it has used it. One that a kill has left is returned again. This trigger is the only
    one that serverless compute has, and the function that stores a batch needs nothing of the driver's.
    """
    inbox = storage.join(folder, "inbox")
    target = storage.for_spark(inbox)

    def store(batch: DataFrame, number: int) -> None:
        batch.write.mode("overwrite").parquet(f"{target}/{number:012}")

    writer = stream.writeStream.foreachBatch(store).option(
        "checkpointLocation", storage.for_spark(f"{folder}/checkpoint")
    )
    query = writer.trigger(availableNow=True).start()
    try:
        query.awaitTermination()
    finally:
        query.stop()
    return [storage.join(inbox, name) for name in storage.children(inbox)]


def kafka_package() -> str:
    release = spark_release(pyspark.__version__)
    return f"org.apache.spark:spark-sql-kafka-0-10_{scala_version(release)}:{pyspark.__version__}"
