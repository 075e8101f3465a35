"""A Kafka topic of JSON events. Its messages are landed as files, which `ingest` and `stream` then read as any others.

A file is named for its batch, so landing a batch again after a kill replaces it, and no message is stored twice.
"""

import posixpath
import shutil
from contextlib import suppress

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from rec_spark import storage
from rec_spark.config.columns import is_glob, names_of
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.stream_rejects import append_rejects
from rec_spark.errors import RecSparkError
from rec_spark.lake.parquet import path_to_read, read_parquet
from rec_spark.lake.streams import take_batches, topic_stream
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.reader import Source
from rec_spark.sources.values import ValueFormat
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.locking import in_turn
from rec_spark.workspace.manifests import IngestManifest, fingerprint

_MESSAGE = "_rec_spark_message"


def landed_folder(context: Context) -> str:
    return context.path(layout.TOPIC, _name(context), "events")


def land_messages(context: Context) -> None:
    folder, source = context.path(layout.TOPIC, _name(context)), str(context.config.data.source)
    with in_turn(context.path(layout.TOPIC)):
        for batch in take_batches(topic_stream(context.spark, source), folder):
            rows = _parsed(context, read_parquet(context.spark, batch, schema=StructType().add("value", "string")))
            if not (rejected := rows.where(F.col(FAULT).isNotNull())).isEmpty():
                name = F.lit(storage.without_secrets(source))
                row = F.to_json(F.struct(F.col(_MESSAGE).alias("message")))
                append_rejects(
                    context, rejected.select(name, F.concat(F.lit("it "), FAULT), row).toDF("source", "reason", "row")
                )
            path = storage.join(landed_folder(context), f"{posixpath.basename(batch)}.json")
            _write_lines(context, without_forgotten(context, rows.where(F.col(FAULT).isNull())), path)
            storage.remove(batch)


def erase_landed(context: Context) -> None:
    """Write each landed file that has forgotten ids again without their messages."""
    with in_turn(context.path(layout.TOPIC)):
        folder = landed_folder(context)
        for path in (storage.join(folder, name) for name in storage.children(folder)):
            rows = _parsed(context, context.spark.read.text(path_to_read(path)))
            if (kept := without_forgotten(context, rows)).count() < rows.count():
                _write_lines(context, kept, path)


def _name(context: Context) -> str:
    return fingerprint(storage.without_secrets(str(context.config.data.source)))


def _parsed(context: Context, messages: DataFrame) -> DataFrame:
    """Return each message on one line, with the fields that the config reads, and any reason to reject it."""
    config, text = context.config, F.regexp_replace(F.trim("value"), r"[\r\n]", " ")
    fields = F.map_entries(F.when(text.startswith("{"), F.from_json(text, "map<string, string>")))
    rows = messages.where(F.trim("value") != "").select(text.alias(_MESSAGE), fields.alias(FAULT))
    wanted = [each for each in config.required_columns() if not is_glob(each.name)]

    def field(name: str) -> Column:
        return F.try_element_at(F.filter(FAULT, lambda entry: F.lower(F.trim(entry["key"])) == name.lower()), F.lit(1))[
            "value"
        ]

    fault = F.when(F.col(FAULT).isNull(), "is not a JSON object").alias(FAULT)
    rows = rows.select(_MESSAGE, fault, *(field(name).alias(name) for name in names_of(wanted)))
    # A side table may supply any column but the time.
    checked = [
        each for each in wanted if each.kind != "vector" and (not config.data.joins or each.kind in ("time", "number"))
    ]
    ingested = context.last_manifest(IngestManifest)
    source = Source("the topic", rows, ValueFormat.declared_in(config.data))
    with suppress(RecSparkError):
        source = source.with_time_settled(
            config.time_column, earlier=ingested.time_forms.get("train") if ingested else None
        )
    reason = ParsedRows(rows.drop(FAULT), checked, source.value_format).fault
    return rows.withColumn(FAULT, F.coalesce(F.col(FAULT), F.concat(F.lit("has a fault: "), reason)))


def _write_lines(context: Context, rows: DataFrame, path: str) -> None:
    with context.scratch() as parts:
        rows.select(_MESSAGE).write.text(storage.for_spark(parts))
        paths = [storage.join(parts, name) for name in storage.children(parts) if name.startswith("part-")]
        if not sum(map(storage.size, paths)):
            storage.remove(path)
            return
        with storage.atomic_write(path) as file:
            for part in paths:
                with storage.open_file(part) as lines:
                    shutil.copyfileobj(lines, file)
