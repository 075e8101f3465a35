"""The rows that have come into the config's source since `stream` last looked, parsed as `ingest` parses them.

A row may come more than once, since a state takes an event only once.
"""

import posixpath
from collections.abc import Iterator

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.new_files import NewFiles
from rec_spark.datasets.opening import main_source_of, open_sources, source_reader
from rec_spark.datasets.stream_rejects import append_rejects
from rec_spark.datasets.topic import land_messages
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.parquet import read_parquet
from rec_spark.lake.streams import is_topic, table_stream, take_batches
from rec_spark.records import Document
from rec_spark.sources.files import File
from rec_spark.sources.reader import SourceFiles
from rec_spark.sources.rejects import rejected_rows
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, fingerprint


class Progress(Document):
    files: tuple[str, ...] = ()
    """The fingerprints of the files that the stream has read, and `ingest` has not."""
    table: tuple[str, int] | None = None
    """The id of the Delta table, and the last version that has been read."""


class _ChosenFiles(NewFiles):
    def __init__(self, files: list[File]) -> None:
        self._files = files

    def choose(self, folder: str, files: list[File]) -> list[File]:
        return self._files


def arrivals(context: Context, ingested: IngestManifest) -> Iterator[DataFrame]:
    """Yield the new readable rows, in batches. A batch counts as read once the caller asks for the next."""
    data, path = context.config.data, context.path(layout.LIVE, "progress.json")
    if data.sample or data.limit or context.source is not None:
        raise RecSparkError(
            "`stream` follows data.source itself, with no data.sample or data.limit, and no frame in its place."
        )
    if is_topic(data.source):
        land_messages(context)
    progress = Progress.read_if_present(path) or Progress()
    located = source_reader(context, wanted=(), numbers=()).locate(main_source_of(context))
    if isinstance(located, SourceFiles):
        files = {
            fingerprint(file): file for file in NewFiles(context, None).choose(located.path, located.files) if file.size
        }
        unknown = files.keys() - set(ingested.files)
        if new_files := [files[each] for each in sorted(unknown - set(progress.files))]:
            yield from _rows_of_files(context, ingested, new_files)
            Progress(files=tuple(sorted(unknown))).write(path)
        return
    pinned = ingested.sources["train"]
    if located.snapshot is None or pinned.is_copy:
        raise RecSparkError(
            f"`stream` follows files, a Delta table or a Kafka topic, and {located.name} is none of them."
        )
    table = tables.table_id(context.spark, located.snapshot), located.snapshot.version
    if table == progress.table or located.snapshot.version <= pinned.table.version:
        return
    # After each ingest, the stream starts again from the version that it has pinned.
    folder = context.path(layout.LIVE, "source", name := fingerprint(table[0], pinned.table))
    for batch in take_batches(table_stream(context.spark, pinned.table), folder):
        rows = read_parquet(context.spark, batch, schema=located.snapshot.read(context.spark).schema)
        reading = context.with_config(context.config)
        reading.source = rows
        yield _readable(reading, ingested, None)
        storage.remove(batch)
    for earlier in set(storage.children(posixpath.dirname(folder))) - {name}:
        storage.remove(storage.join(posixpath.dirname(folder), earlier))
    Progress(table=table).write(path)


def _rows_of_files(context: Context, ingested: IngestManifest, files: list[File]) -> Iterator[DataFrame]:
    """A file that cannot be read at all is rejected whole, and the others are read without it."""
    try:
        rows = _readable(context, ingested, _ChosenFiles(files))
    except RecSparkError as error:
        if len(files) == 1:
            reject = [(storage.without_secrets(files[0].path), f"it cannot be read: {error}", "{}")]
            append_rejects(context, context.spark.createDataFrame(reject, "source string, reason string, row string"))
        for file in files if len(files) > 1 else ():
            yield from _rows_of_files(context, ingested, [file])
        return
    yield rows


def _readable(context: Context, ingested: IngestManifest, files: NewFiles | None) -> DataFrame:
    opened = open_sources(context, new_files=files, time_forms=ingested.time_forms)["train"]
    if opened.audit.rejected:
        append_rejects(context, rejected_rows(opened.rows, opened.fault, source=opened.source.name))
    return without_forgotten(context, with_ids_respelled(opened.readable, ingested.id_forms))
