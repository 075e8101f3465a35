"""Which of a source's files are new since the last ingest, and so are all that has to be read."""

from rec_spark.config.root import LabelledConfig
from rec_spark.lake import tables
from rec_spark.lake.columns import normalized_name
from rec_spark.sources.files import File, partition_columns
from rec_spark.sources.identity import KEY_HASH
from rec_spark.sources.periods import Timeline
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, fingerprint


class NewFiles:
    """The raw table mirrors the source: if a file that it holds has changed or gone, all are read again."""

    def __init__(self, context: Context, last: IngestManifest | None) -> None:
        self._context, self._last = context, last
        self.known: tuple[str, ...] = ()
        """The files whose rows the table holds and keeps."""
        self.new: tuple[str, ...] = ()

    def choose(self, folder: str, files: list[File]) -> list[File]:
        prints = {file: fingerprint(file) for file in files}
        if self._last and set(self._last.files) <= set(prints.values()) and self._can_append(self._last):
            self.known = self._last.files
        known, wanted = set(self.known), self._in_period(folder, files)
        new = [file for file in wanted if prints[file] not in known and (file.size or not known)]
        self.new = tuple(prints[file] for file in new)
        # With nothing new, one file still has to show the columns.
        return new or [max(wanted or files, key=lambda file: bool(file.size))]

    def _can_append(self, last: IngestManifest) -> bool:
        context = self._context
        table = context.resolved(last.sources["train"].table)
        if not last.files or last.reading != IngestManifest.reading_of(context.config) or context.config.data.limit:
            return False
        if isinstance(context.config, LabelledConfig) and not self._can_continue_numbering(last):
            return False
        # A run that was killed after its append has left a version that no manifest names.
        return tables.is_delta(table.location) and tables.latest(context.spark, table.location) == table

    def _can_continue_numbering(self, last: IngestManifest) -> bool:
        """New rows are numbered after the table's rows with the same key, so the table must have all of those."""
        key = last.row_key
        table = self._context.resolved(last.sources["train"].table)
        if key is None or not tables.is_delta(table.location):
            return False
        has_all = not self._context.config.data.sample or key.has_time or key.is_explicit
        return has_all and KEY_HASH in table.read(self._context.spark).columns

    def _in_period(self, folder: str, files: list[File]) -> list[File]:
        """Where the time is a partition of the folder, the others' files are not even opened."""
        config = self._context.config
        name = normalized_name(config.time_column or "")
        times = [
            {normalized_name(key): own for key, own in partition_columns(folder, file.path).items()}.get(name)
            for file in files
        ]
        if not (config.data.window or config.data.as_of) or None in times:
            return files
        timeline = Timeline(
            self._context.spark.createDataFrame([(own,) for own in set(times)], "t string"), "t", config.data
        )
        inside = {row[0] for row in timeline.within(timeline.period()).collect()}
        return [file for file, own in zip(files, times, strict=True) if own in inside]
