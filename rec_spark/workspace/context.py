"""The context that every stage receives: the config, the pipeline's folder, Spark and MLflow."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from pyspark.sql import DataFrame, SparkSession

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config import Config
from rec_spark.errors import RecSparkError
from rec_spark.lake import own_tables
from rec_spark.lake.executors import probe_executors, require_shared
from rec_spark.lake.parquet import materialized
from rec_spark.lake.session import get_session, is_connect, is_local
from rec_spark.lake.settings import setting, with_settings
from rec_spark.lake.tables import Snapshot, storable
from rec_spark.lake.zones import ZONE_SETTING, session_zone
from rec_spark.terminal import say
from rec_spark.workspace import layout
from rec_spark.workspace.manifests import IngestManifest, Manifest, Parent, PreparedData, TrainedModel, new_id

if TYPE_CHECKING:
    from rec_spark.workspace.tracking import Tracking

AnyManifest = TypeVar("AnyManifest", bound=Manifest)


class Context:
    def __init__(self, config: Config, *, source: object = None, verbose: bool = False) -> None:
        self.written_config = config
        self.source = source
        self.verbose = verbose
        self.workspace = storage.absolute(config.workspace)
        self.folder = storage.join(self.workspace, config.name)
        self.cache = storage.join(self.workspace, layout.DOWNLOADS)
        self._table_prefix = ""
        self._manifest_folder = self.folder
        self.description = config.name
        self.launcher: Callable[[str], object] | None = None
        self.other_paths: list[str] = []
        """The paths that a command reads or writes, besides the sources in the config."""
        self.require_lock: Callable[[], None] = lambda: None
        """A function that raises if this run's lease has been taken over. It is called before each write."""
        self.callers_zone: str | None = None
        """The session's own time zone, while the pipeline's has replaced it."""
        self._on_first_session: Callable[[SparkSession], None] = lambda _: None

    @cached_property
    def config(self) -> Config:
        """The config as it is written, with the time column that `ingest` has found if it names none."""
        written = self.written_config
        ingested = self.last_manifest(IngestManifest) if written.looks_for_time else None
        return written.with_default_time() if ingested and ingested.has_unnamed_time else written

    @cached_property
    def spark(self) -> SparkSession:
        data = self.config.data
        paths = [self.workspace, data.source, data.validation, data.test, *self.other_paths]
        paths += [join.source for join in data.joins]
        spark = get_session(verbose=self.verbose, paths=filter(None, paths))
        if not is_local(spark):
            self._check_cluster(spark)
        self._on_first_session(spark)
        return spark

    @cached_property
    def tracking(self) -> "Tracking":
        # Importing MLflow takes seconds, and the first stages do not need it.
        from rec_spark.workspace.tracking import Tracking

        return Tracking(self.config, self.workspace, verbose=self.verbose)

    def with_config(self, config: Config) -> "Context":
        """Return a context for another model's config, with the same data, Spark session, MLflow stores and lock."""
        other = Context(config, source=self.source, verbose=self.verbose)
        other.spark = self.spark
        other.tracking = self.tracking
        other.require_lock = self.require_lock
        other.launcher = self.launcher
        return other

    def with_table_prefix(self, prefix: str) -> "Context":
        """Return a context that writes its Delta tables beside this one's, under names with the prefix."""
        other = self.with_config(self.config)
        other._table_prefix = prefix
        return other

    def for_earlier_model(self, config: Config, key: str, description: str) -> "Context":
        """Return the context of a model that this pipeline trains on the way to its own. It shares the folder."""
        other = self.with_config(config)
        other._table_prefix = "retriever_"
        other._manifest_folder = self.path(layout.RETRIEVERS, key)
        other.description = description
        return other

    @contextmanager
    def in_time_zone(self, default: str | None = None) -> Iterator[None]:
        """Make the pipeline's zone the session's for a block, so that days begin where they did at `ingest`.

        That is `data.time_zone`, or else the zone that `ingest` stored, or else `default`.
        """
        ingested = self.last_manifest(IngestManifest)
        zone = self.config.data.time_zone or (ingested.time_zone if ingested else None) or default
        with ExitStack() as stack:

            def enter_zone(spark: SparkSession) -> None:
                if zone and zone != session_zone(spark):
                    stack.callback(setattr, self, "callers_zone", self.callers_zone)
                    self.callers_zone = session_zone(spark)
                    stack.enter_context(with_settings(spark, {ZONE_SETTING: zone}))

            # Some commands need no Spark, and must not start it for this.
            if "spark" in vars(self):
                enter_zone(self.spark)
            else:
                stack.callback(setattr, self, "_on_first_session", self._on_first_session)
                self._on_first_session = enter_zone
            yield

    def with_zone_fixed(self, frame: DataFrame) -> DataFrame:
        """Return a frame that the caller may compute in another zone. Spark Connect would resolve it only then."""
        depends_on_zone = self.config.time_column and not self.config.data.time_zone
        if self.callers_zone and depends_on_zone and is_connect(self.spark):
            return materialized(storable(frame), self.new_scratch())
        return frame

    def new_scratch(self) -> str:
        """Name a temporary folder for a lazy frame to read. `clean` removes it once it is a day old."""
        return self.path(layout.SCRATCH, new_id())

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """Yield a temporary folder that Spark can write to, and remove it when the block ends."""
        folder = self.new_scratch()
        try:
            yield folder
        finally:
            storage.remove(folder)

    def path(self, *names: str) -> str:
        """Resolve a path against the pipeline's folder. An absolute path or a URL stays as it is."""
        return storage.join(*names) if storage.is_url(names[0]) else storage.join(self.folder, *names)

    def relative(self, table: Snapshot) -> Snapshot:
        return table.model_copy(update={"location": table.location.removeprefix(f"{self.folder}/")})

    def with_relative_paths(self, data: PreparedData) -> PreparedData:
        paths = {
            "table": self.relative(data.table),
            "catalogue": self.relative(data.catalogue) if data.catalogue else None,
            "retrievers": tuple(Bundle.of(self.relative_folders(bundle)) for bundle in data.retrievers),
        }
        return data.model_copy(update=paths)

    def relative_folders(self, bundle: Bundle) -> dict[str, str]:
        return {name: folder.removeprefix(f"{self.folder}/") for name, folder in bundle.folders().items()}

    def resolved(self, table: Snapshot) -> Snapshot:
        return table if table.in_catalog else table.model_copy(update={"location": self.path(table.location)})

    def read(self, table: Snapshot) -> DataFrame:
        """Read a table that a manifest pins, which is either the user's or one of the pipeline's own."""
        is_own = not table.in_catalog and table.location.startswith(f"{layout.TABLES}/")
        return own_tables.read(self.spark, self.resolved(table)) if is_own else self.resolved(table).read(self.spark)

    def bundle(self, trained: TrainedModel) -> Bundle:
        return Bundle.of({name: self.path(folder) for name, folder in trained.folders().items()})

    def parent_bundle(self, parent: Parent) -> Bundle:
        folders = {name: self.path(parent.folder, name) for name in ("features", "weights", "selection")}
        return Bundle.of(
            {name: folder for name, folder in folders.items() if name != "selection" or storage.exists(folder)}
        )

    def last_manifest(self, stage: type[AnyManifest]) -> AnyManifest | None:
        return stage.read_if_present(storage.join(self._manifest_folder, f"{stage.STAGE}.json"))

    def result_of(self, stage: type[AnyManifest]) -> AnyManifest:
        """Return an earlier stage's manifest, or raise if it or any stage before it is missing or out of date."""
        manifest = self.last_manifest(stage)
        if manifest is None or not self._outputs_exist(manifest):
            raise RecSparkError(f"{self.folder} has no result of {stage.STAGE}. Run `rec-spark {stage.STAGE}` first.")
        is_stale = stage.EARLIER is not None and self.result_of(stage.EARLIER).id != manifest.earlier_id
        if is_stale or manifest.settings != stage.settings_fingerprint(self.config):
            raise RecSparkError(
                f"The config or the data has changed since {stage.STAGE} ran. Run `rec-spark {stage.STAGE}` again, "
                "and give every stage the same --set."
            )
        return manifest

    def ingested_for_inference(self) -> IngestManifest:
        """Return the last ingest that was not a backfill."""
        ingested = self.last_manifest(IngestManifest) or self.result_of(IngestManifest)
        return ingested.production or ingested

    def table_to_write(self, name: str) -> str:
        """Return the path of one of the pipeline's Delta tables, after checking that this run still has the lock."""
        self.require_lock()
        return self.path(layout.TABLES, self._table_prefix + name)

    def manifest_if_unchanged(self, stage: type[AnyManifest], inputs: str, *, force: bool) -> AnyManifest | None:
        """Return the stage's last manifest if the stage can be skipped, or None if it must run."""
        manifest = self.last_manifest(stage)
        if force or manifest is None:
            return None
        if manifest.settings != stage.settings_fingerprint(self.config) or manifest.inputs != inputs:
            return None
        if not self._outputs_exist(manifest):
            return None
        say("Nothing has changed, so the last result stands.")
        return manifest

    def write_manifest(self, manifest: AnyManifest) -> AnyManifest:
        self.require_lock()
        manifest.write(storage.join(self._manifest_folder, f"{manifest.STAGE}.json"))
        return manifest

    def _check_cluster(self, spark: SparkSession) -> None:
        is_relative = not (os.path.isabs(self.config.workspace) or ":/" in self.config.workspace)
        if is_relative and setting(spark, "spark.submit.deployMode") == "cluster":
            raise RecSparkError(
                f"`workspace` is the relative path {self.config.workspace}, but in cluster deploy mode each job starts "
                "in a new folder, which is then removed. Set it to an absolute path or a URL that every host shares."
            )
        require_shared(self.workspace, probe_executors(spark, self.path(layout.SCRATCH)))

    def _outputs_exist(self, manifest: Manifest) -> bool:
        return all(storage.exists(self.path(output)) for output in manifest.outputs())
