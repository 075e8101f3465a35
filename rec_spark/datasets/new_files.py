"""Incremental ingest: find the files that are new since the last ingest, so that only those are read."""

from rec_spark.features.time_forms import TimeForm
from rec_spark.lake import own_tables
from rec_spark.lake.columns import normalized_name
from rec_spark.sources.files import File, partition_columns
from rec_spark.sources.periods import Timeline
from rec_spark.sources.times import settled_form
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, fingerprint


class NewFiles:
    """Chooses the files to read. The raw table mirrors the source, so if one has changed or gone, all are read."""

    def __init__(self, context: Context, last: IngestManifest | None) -> None:
        self._context = context
        self._last = last
        self.known: tuple[str, ...] = ()
        """The fingerprints of the files whose rows the raw table already holds, and keeps."""
        self.new: tuple[str, ...] = ()
        """The fingerprints of the files whose rows are to be added."""

    def choose(self, folder: str, files: list[File]) -> list[File]:
        """Return the files to read, and record them in `known` and `new`."""
        fingerprints = {file: fingerprint(file) for file in files}
        if self._last and set(self._last.files) <= set(fingerprints.values()) and self._can_append(self._last):
            self.known = self._last.files
        known = set(self.known)
        files_in_period = self._in_period(folder, files)
        new_files = [file for file in files_in_period if fingerprints[file] not in known]
        if known:
            # An empty file has nothing to append.
            new_files = [file for file in new_files if file.size]
        self.new = tuple(fingerprints[file] for file in new_files)
        if new_files:
            return new_files
        # With nothing new, one file still has to show the columns. An empty one could not.
        candidates = files_in_period or files
        return [next((file for file in candidates if file.size), candidates[0])]

    def _can_append(self, last: IngestManifest) -> bool:
        context = self._context
        table = context.resolved(last.sources["train"].table)
        if (
            not last.files
            or last.reading != IngestManifest.read_options_fingerprint(context.config)
            or context.config.data.limit
        ):
            return False
        # New rows are numbered after the earlier ones of their keys, so the table must have all of those.
        key = last.row_key
        has_every_row = not context.config.data.sample or key is None or key.has_time or key.is_explicit
        return has_every_row and own_tables.appendable(table) is not None

    def _in_period(self, folder: str, files: list[File]) -> list[File]:
        """If the folder is partitioned by the time column, keep only the files of the partitions in the period."""
        config = self._context.config
        times = [_partition_value(folder, file, config.time_column or "") for file in files]
        if not (config.data.window or config.data.as_of) or None in times:
            return files
        distinct_times = self._context.spark.createDataFrame([(time,) for time in set(times)], "time string")
        earlier = self._last.time_forms.get("train") if self._last else None
        form = settled_form(distinct_times, "time", TimeForm.declared_in(config.data), earlier=earlier)
        timeline = Timeline(distinct_times, "time", config.data, form)
        times_in_period = {row.time for row in timeline.within(timeline.period()).collect()}
        return [file for file, time in zip(files, times, strict=True) if time in times_in_period]


def _partition_value(folder: str, file: File, name: str) -> str | None:
    values = {normalized_name(key): value for key, value in partition_columns(folder, file.path).items()}
    return values.get(normalized_name(name))
