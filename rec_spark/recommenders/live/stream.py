"""Following the config's source, and adding its events to the live state that served models read."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.arrivals import arrivals
from rec_spark.datasets.forgotten import forgotten_in, traces_since, without_forgotten
from rec_spark.datasets.inference_inputs import current_side_tables, rows_of_any_time
from rec_spark.datasets.opening import source_reader
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column
from rec_spark.lake.data_files import in_tables, read_file
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.tasks import ArrowRows
from rec_spark.past.events import Events
from rec_spark.past.state_building import as_state_events, newest_plausible, write_base
from rec_spark.recommenders.live.list_table import ListTable
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.records import Document
from rec_spark.state.counting import EVENTS, StateSettings
from rec_spark.state.live import POINTER, LiveManifest
from rec_spark.state.segments import Segment
from rec_spark.state.writing import LiveWriter
from rec_spark.terminal import readable_duration, say, warn
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.locking import in_turn
from rec_spark.workspace.manifests import fingerprint, new_id
from rec_spark.workspace.model_copies import model_with_alias
from rec_spark.workspace.omissions import Omissions

# The driver counts so many events at a time.
_EVENTS_PER_INCREMENT = 300_000
# The clocks of the machines that run `ingest` and `stream` may differ by this much.
_CLOCK_MARGIN_SECONDS = 60


class StreamRun(Document):
    """The MLflow run that every trigger logs to."""

    mlflow_run: str
    triggers: int = 0


@dataclass
class Stream:
    context: Context
    config: RecommenderConfig
    lists: ListTable | None = None
    _champion: tuple[str, StoredRecommender] | None = None

    @cached_property
    def _writer(self) -> LiveWriter:
        return LiveWriter(self.context.path(layout.LIVE))

    def trigger(self) -> dict[str, float]:
        """Take in what has arrived. The lock is held only meanwhile, so `forget` and `clean` can run between two."""
        context, writer, started = self.context, self._writer, time.perf_counter()
        version, model = self._model()
        with in_turn(writer.folder):
            ingested = context.ingested_for_inference()
            self._rebase_if_needed(Segment(str(model.bundle.state)).settings)
            self._follow_side_tables(model)
            settings, new_count = writer.state.settings, 0
            for rows in arrivals(context, ingested):
                events = Events.of(rows, self.config, settings.user, settings.item)
                for table in self._in_chunks(as_state_events(events, settings, newest=2**62)):
                    new_count += writer.add(table)
                    if self.lists:
                        self.lists.merge(model, version, table["user"].combine_chunks().unique())
                    writer.compact()
            if self.lists and not self.lists.is_ours:
                self.lists.merge(model, version, pa.array([], pa.string()))
            writer.remove_unused()
            figures = {
                "events": new_count,
                "events_per_second": new_count / (time.perf_counter() - started),
                "lag_seconds": time.time() - writer.state.clock / 1e6,
            }
            self._report(figures)
        return figures

    def erase(self) -> None:
        """Build the state again without the forgotten ids, and remove every file that had them."""
        writer = self._writer
        if writer.manifest is None:
            return
        with in_turn(writer.folder):
            self._rebase_if_needed(writer.state.settings)
            manifest = writer.manifest
            assert manifest is not None
            from rec_spark.serving.erasing import Eraser

            forgotten = forgotten_in(self.context)
            eraser = Eraser(traces_since(self.context, None), forgotten.separators if forgotten else {})
            for increment in manifest.in_base:
                eraser.erase_rows(storage.join(writer.folder, increment.folder))
            if manifest.tables:
                self._follow_side_tables(self._model()[1])
            writer.remove_unused()

    def _model(self) -> tuple[str, StoredRecommender]:
        context = self.context
        version = context.tracking.version_with(context.tracking.alias)
        if self._champion is None or self._champion[0] != version:
            if (champion := model_with_alias(context, context.tracking.alias)) is None:
                raise RecSparkError(
                    "`stream` keeps a registered model's past up to date, and there is none. Run `rec-spark run`."
                )
            model = StoredRecommender(champion.bundle(context), self.config)
            if not (model.bundle.state and storage.exists(storage.join(model.bundle.state, POINTER))):
                if self._champion:
                    # After a rollback to such a version, the later ones must still find the state up to date.
                    return self._champion
                raise RecSparkError(
                    f"Version {champion.version} does not follow a stream. "
                    "Set `serving.live: true`, and run `rec-spark refresh`."
                )
            self._champion = champion.version, model
        return self._champion

    def _rebase_if_needed(self, settings: StateSettings) -> None:
        """Build the base from the last ingest, and from the increments that came too late for that."""
        context, writer = self.context, self._writer
        ingested, forgotten, manifest = context.ingested_for_inference(), forgotten_in(context), writer.manifest
        built_from = fingerprint(ingested.id, settings, forgotten and forgotten.fingerprint)
        if manifest and manifest.built_from == built_from and not writer.is_crowded:
            return
        increments = (*manifest.in_base, *manifest.increments) if manifest else ()
        unread = tuple(each for each in increments if each.written_at > ingested.read_at - _CLOCK_MARGIN_SECONDS)
        events = Events.of(rows_of_any_time(context), self.config, settings.user, settings.item)
        clock = newest_plausible(events)
        rows = as_state_events(events, settings, newest=clock)
        if unread:
            folders = [storage.join(writer.folder, each.folder) for each in unread]
            pieces = [(partial(_events_in, folder), storage.size(folder)) for folder in folders]
            later = (
                ArrowRows.of_pieces(context.spark, pieces)
                .frame(rows.schema)
                .toDF(settings.user, settings.item, *_OTHER_NAMES)
            )
            rows = rows.union(without_forgotten(context, later).select(*map(column, later.columns)))
            clock = max(clock, writer.state.clock)
        name, folder = writer.new_folder()
        write_base(rows, settings, folder, clock=clock)
        tables = manifest.model_dump(include={"tables", "tables_from"}) if manifest else {}
        writer.publish(LiveManifest(base=name, in_base=unread, built_from=built_from, **tables))
        say(f"The state has a new base of {writer.state.event_count:,} events.")

    def _follow_side_tables(self, model: StoredRecommender) -> None:
        context, writer = self.context, self._writer
        reader, forgotten = source_reader(context, wanted=(), numbers=()), forgotten_in(context)
        # A view has no identity, and is read again each time.
        identities = [
            replace(reader, data=join).locate(join.source).identity or new_id() for join in self.config.data.joins
        ]
        tables_from, manifest = fingerprint(identities, forgotten and forgotten.fingerprint), writer.manifest
        if not identities or manifest is None or manifest.tables_from == tables_from:
            return
        name, folder = writer.new_folder()
        try:
            with context.scratch() as scratch:
                write_keyed_store(current_side_tables(context, model.event_columns), folder, scratch=scratch)
        except RecSparkError as error:
            # It may be half written. The last one stays, and the next trigger tries again.
            warn(f"The side tables stay as they were: {error}")
            return
        writer.publish(manifest.model_copy(update={"tables": name, "tables_from": tables_from}))

    def _in_chunks(self, events: DataFrame) -> Iterator[pa.Table]:
        with self.context.scratch() as scratch:
            events.write.parquet(storage.for_spark(scratch))
            paths = [storage.join(scratch, name) for name in storage.children(scratch) if name.endswith(".parquet")]
            batches = (batch for path in paths for batch in read_file(path))
            for table in in_tables(batches, most_rows=_EVENTS_PER_INCREMENT):
                yield table.cast(EVENTS)

    def _report(self, figures: Mapping[str, float]) -> None:
        tracking, path = self.context.tracking, self.context.path(layout.LIVE, "run.json")
        say(
            f"Took in {figures['events']:,} new events, at {figures['events_per_second']:,.0f} a second. "
            f"The newest event is {readable_duration(round(figures['lag_seconds']))} old."
        )
        with Omissions().optional("the figures in MLflow"):
            run = StreamRun.read_if_present(path)
            if run is None or not tracking.has_run(run.mlflow_run):
                run = StreamRun(mlflow_run=tracking.start_run({}, name="stream"))
                tracking.client.set_terminated(run.mlflow_run)
            tracking.log_values(
                run.mlflow_run, {f"stream/{name}": value for name, value in figures.items()}, step=run.triggers
            )
            run.model_copy(update={"triggers": run.triggers + 1}).write(path)


_OTHER_NAMES = [f"_rec_spark_{name}" for name in EVENTS.names[2:]]


def _events_in(folder: str) -> Iterator[pa.RecordBatch]:
    for events in Segment(folder).all_events():
        yield from events.to_batches()
