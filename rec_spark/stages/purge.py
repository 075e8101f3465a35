"""`forget --purge`: remove for good whatever still holds the forgotten ids, in the workspace and in MLflow."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.serving.erasing import Eraser
from rec_spark.sources.downloads import is_download
from rec_spark.stages.attempts import stored_attempts
from rec_spark.stages.report import REPORT
from rec_spark.terminal import say, warn
from rec_spark.training.job import FAILURES, JOB, Job
from rec_spark.workspace.context import CARRIED_FOLDER, RETRIEVERS_FOLDER, Context
from rec_spark.workspace.manifests import IngestManifest
from rec_spark.workspace.model_copies import RegisteredModel, find_model

# The results of the stages after `ingest`, and folders of copies. All can be made again.
_DERIVED = (
    *(f"{stage}.json" for stage in ("register", "evaluate", "train", "refit", "prepare", "summary")),
    REPORT,
    RETRIEVERS_FOLDER,
    "served",
    "scratch",
)
# A logged model gets this tag before its version is deleted, so that a purge that is killed then still finds its files.
_DOOMED_TAG = "rec_spark_purged"


@dataclass
class Purge:
    context: Context
    eraser: Eraser

    def describe(self) -> list[str]:
        tracking = self.context.tracking
        aliased = set(tracking.aliases().values())
        versions = [
            f"version {model.version} of {tracking.model_name}, with its MLflow run"
            + (", once a version without the ids has its alias" if model.version in aliased else "")
            for model in self._versions
        ]
        others = ["every earlier version of the pipeline's Delta tables", "the reports of the pipeline's MLflow runs"]
        return [*versions, *map(storage.without_secrets, self._paths), *others]

    def run(self) -> None:
        context, tracking = self.context, self.context.tracking
        versions, paths = self._versions, self._paths
        if kept := [model.version for model in versions if model.version in tracking.aliases().values()]:
            raise RecSparkError(f"An alias has moved to version {kept[0]}, which has the ids. Run `forget` again.")
        attempts = {
            path: attempt for path, attempt in stored_attempts(context).items() if context.path(attempt.run) in paths
        }
        for model in versions:
            context.require_lock()
            source = tracking.client.get_model_version(tracking.model_name, model.version)
            tracking.client.set_logged_model_tags(
                source.model_id or posixpath.basename(source.source), {_DOOMED_TAG: "true"}
            )
            tracking.client.delete_model_version(tracking.model_name, model.version)
        self._purge_tracking(
            {*(attempt.mlflow_run for attempt in attempts.values()), *(model.mlflow_run for model in versions)}
        )
        for path in (*attempts, *paths):
            context.require_lock()
            storage.remove(path)
        say(f"Purged {len(versions)} version(s), and {len(paths)} files and folders.")

    @cached_property
    def _versions(self) -> list[RegisteredModel]:
        """The registered versions that have any of the ids."""
        holding = []
        for version in self.context.tracking.versions():
            try:
                model = find_model(self.context, str(version.version))
            except RecSparkError as error:
                warn(f"Version {version.version} cannot be checked, so it is left as it is. {error}")
                continue
            if model and self.eraser.is_in(self.context.path(model.folder)):
                holding.append(model)
        return holding

    @cached_property
    def _paths(self) -> list[str]:
        """The files and folders to remove. A run goes before its features, by which it is known to have the ids."""
        context = self.context

        def entries(folder: str) -> list[str]:
            return [context.path(folder, name) for name in storage.children(context.path(folder))]

        def is_complete_and_clean(folder: str, marker: str) -> bool:
            return storage.exists(storage.join(folder, marker)) and not self.eraser.is_in(folder)

        features = [folder for folder in entries("features") if not is_complete_and_clean(folder, "features.json")]
        clean_features = {posixpath.basename(folder) for folder in entries("features") if folder not in features}
        runs = [
            run
            for run in entries("runs")
            if not is_complete_and_clean(run, JOB)
            or posixpath.basename(Job.read(storage.join(run, JOB)).features) not in clean_features
        ]
        failures = [storage.join(run, FAILURES) for run in entries("runs") if run not in runs]
        # Of the folders that versions were registered from, only a model before its refit is not in the registry too.
        aliased = [find_model(context, version) for version in set(context.tracking.aliases().values())]
        needed = {
            context.path(posixpath.dirname(folder))
            for model in aliased
            if model
            for folder in model.lineage.before_refit.values()
        }
        carried = [folder for folder in entries(CARRIED_FOLDER) if folder not in needed or self.eraser.is_in(folder)]
        ingested = context.last_manifest(IngestManifest)
        manifests = [each for each in (ingested, ingested and ingested.production) if each]
        pinned = [
            table
            for each in manifests
            for table in (each.rejects, *(source.table for source in each.sources.values()))
            if table
        ]
        derived_tables = [
            table for table in entries("tables") if table not in {context.path(each.location) for each in pinned}
        ]
        paths = [*map(context.path, _DERIVED), *runs, *failures, *features, *carried, *derived_tables, *self._copies()]
        return list(filter(storage.exists, paths))

    def _copies(self) -> list[str]:
        """Return the workspace's downloads if this pipeline has any, and this host's copies of the ids."""
        context, data = self.context, self.context.config.data
        sources = [data.source, data.validation, data.test, *(join.source for join in data.joins)]
        sources += [options.source for options, _ in context.config.proposal_tables.values()]
        copies = []
        if any(source and (is_download(source) or ".zip" in source.lower()) for source in sources):
            names = [name for name in storage.children(context.cache) if re.fullmatch(r"[0-9a-f]{16}", name)]
            copies += [storage.join(context.cache, name) for name in names]
        if not storage.is_on_disk(context.folder):
            cached = [str(path) for path in storage.host_cache().iterdir() if re.fullmatch(r"[0-9a-f]{24}", path.name)]
            # A copy of weights does not say whose rows it has. A copy is made again when it is next needed.
            copies += [folder for folder in cached if self.eraser.is_in(folder) or storage.exists(f"{folder}/tiles")]
        return copies

    def _purge_tracking(self, doomed_runs: set[str | None]) -> None:
        tracking = self.context.tracking
        client = tracking.client
        for logged in tracking.logged_models():
            if logged.tags.get(_DOOMED_TAG):
                _delete_artifacts(logged.artifact_location)
                client.delete_logged_model(logged.model_id)
        doomed_runs -= {version.run_id for version in tracking.versions()}
        for run in tracking.runs():
            if run.info.run_id in doomed_runs:
                _delete_artifacts(run.info.artifact_uri)
                if run.info.lifecycle_stage == "active":
                    client.delete_run(run.info.run_id)
            elif run.data.params.get("name") == self.context.config.name:
                reports = [each.path for each in client.list_artifacts(run.info.run_id) if each.path == REPORT]
                for report in reports:
                    _delete_artifacts(run.info.artifact_uri, report)


def _delete_artifacts(location: str, path: str | None = None) -> None:
    from mlflow.exceptions import MlflowException
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    try:
        get_artifact_repository(location).delete_artifacts(path)
    except (MlflowException, NotImplementedError) as error:
        warn(f"MLflow cannot delete the files in {storage.without_secrets(location)}, so delete them there: {error}")
