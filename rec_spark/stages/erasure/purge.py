"""`forget --purge`: remove for good whatever still holds the forgotten ids, in the workspace and in MLflow."""

import posixpath
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from mlflow.entities import LoggedModelStatus
from mlflow.exceptions import MlflowException

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features import fitted
from rec_spark.features.traces import Traces
from rec_spark.sources.downloads import is_download
from rec_spark.stages.attempts import stored_attempts
from rec_spark.stages.erased_models import eraser_for
from rec_spark.stages.erasure.artifacts import delete_artifacts
from rec_spark.stages.erasure.targets import Inventory, Run, Version, purge_targets
from rec_spark.stages.versions import OWNER_TAG
from rec_spark.terminal import say
from rec_spark.training.job import JOB, Job
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest
from rec_spark.workspace.model_copies import find_model


class Purge:
    def __init__(self, context: Context, unrecorded: Sequence[Traces] = ()) -> None:
        """Find what holds the ids of the record, or those that are about to be recorded. Nothing is removed yet."""
        self.context = context
        self._unrecorded = unrecorded
        self._eraser = eraser_for(context, None, unrecorded)
        self._unchecked: list[str] = []
        self._targets = purge_targets(self._inventory())
        self._paths = list(filter(storage.exists, [*map(context.path, self._targets.paths), *self._copies()]))

    def describe(self) -> list[str]:
        versions = [
            f"version {version.number} of {self.context.tracking.model_name}, with its MLflow run"
            + (", once a version without the ids has its alias" if version.has_alias else "")
            for version in self._targets.versions
        ]
        unregistered = self._targets.logged_models - {version.logged_model for version in self._targets.versions}
        logged = [f"the logged model {model}, which no version uses" for model in sorted(unregistered)]
        others = ["every earlier version of the pipeline's Delta tables", "the reports of the pipeline's MLflow runs"]
        return [*versions, *logged, *map(storage.without_secrets, self._paths), *others]

    def run(self) -> list[str]:
        """Remove it all, and return what could not be removed or checked."""
        context, tracking, targets = self.context, self.context.tracking, self._targets
        client, aliased = tracking.client, tracking.aliases().values()
        if kept := [version.number for version in targets.versions if version.number in aliased]:
            raise RecSparkError(f"An alias has moved to version {kept[0]}, which has the ids. Run `forget` again.")
        logged_models = {model.model_id: model for model in tracking.logged_models()}
        for version in targets.versions:
            context.require_lock()
            # By this tag, a purge that is killed after the next step still finds the version's files.
            with suppress(MlflowException):
                client.set_logged_model_tags(version.logged_model, {OWNER_TAG: tracking.model_name})
                logged_models[version.logged_model] = client.get_logged_model(version.logged_model)
            client.delete_model_version(tracking.model_name, version.number)
        left = list(self._unchecked)
        for run in tracking.runs():
            if run.info.run_id in targets.mlflow_runs:
                left += (files := delete_artifacts(context, run.info.artifact_uri))
                if not files and run.info.lifecycle_stage == "active":
                    client.delete_run(run.info.run_id)
        for model_id in targets.logged_models & logged_models.keys():
            # While any of its files remains, the logged model stays, so that the next purge finds them.
            left += (files := delete_artifacts(context, logged_models[model_id].artifact_location))
            if not files:
                client.delete_logged_model(model_id)
        for path in self._paths:
            context.require_lock()
            storage.remove(path)
        if not left:
            say(f"Purged {len(targets.versions)} version(s), and {len(self._paths)} files and folders.")
        return left

    def _inventory(self) -> Inventory:
        context, tracking = self.context, self.context.tracking
        aliased = tracking.aliases().values()
        # Checking a version copies it into the workspace, so the versions come before the copies are listed.
        versions = [self._version(str(each.version), aliased) for each in tracking.versions()]
        attempts = stored_attempts(context)

        def entries(folder: str) -> list[str]:
            return layout.own_entries(context.folder, folder)

        def run(folder: str) -> Run:
            job = Job.read_if_present(context.path(folder, JOB))
            return Run(
                features=f"{layout.FEATURES}/{posixpath.basename(job.features)}" if job else None,
                holds_ids=self._eraser.is_in(context.path(folder)),
                attempts={
                    path.removeprefix(f"{context.folder}/"): each.mlflow_run
                    for path, each in attempts.items()
                    if each.run == folder
                },
            )

        ingested = context.last_manifest(IngestManifest)
        manifests = [each for each in (ingested, ingested and ingested.production) if each]
        pinned = [
            table for each in manifests for table in (each.rejects, *(source.table for source in each.sources.values()))
        ]
        return Inventory(
            versions=versions,
            logged_models={
                each.model_id: each.source_run_id for each in tracking.logged_models() if self._is_own(each)
            },
            features={
                folder: not storage.exists(context.path(folder, fitted.FILE_NAME))
                or self._eraser.is_in(context.path(folder))
                for folder in entries(layout.FEATURES)
            },
            runs={folder: run(folder) for folder in entries(layout.RUNS)},
            carried=entries(layout.CARRIED),
            tables=entries(layout.TABLES),
            pinned_tables={table.location for table in pinned if table},
            derived=layout.derived_entries(context.folder),
        )

    def _version(self, number: str, aliased: Collection[str]) -> Version:
        context, tracking = self.context, self.context.tracking
        entry = tracking.client.get_model_version(tracking.model_name, number)
        logged_model = entry.model_id or posixpath.basename(entry.source)
        # Unity Catalog creates a version before its files are uploaded, so a killed run leaves one that never loads.
        version = Version(number, entry.status != "READY", number in aliased, entry.run_id, logged_model)
        try:
            model = None if version.holds_ids else find_model(context, number)
        except RecSparkError as error:
            self._unchecked.append(f"version {number} of {tracking.model_name}, which cannot be checked ({error})")
            return version
        if model is None:
            return version
        holds_ids = eraser_for(context, model.lineage.forgotten, self._unrecorded).is_in(context.path(model.folder))
        return version._replace(holds_ids=holds_ids, before_refit=tuple(model.lineage.before_refit.values()))

    def _is_own(self, logged: Any) -> bool:
        """An experiment may be shared. A model without the tag counts only if its logging never finished."""
        if OWNER_TAG in logged.tags:
            return bool(logged.tags[OWNER_TAG] == self.context.tracking.model_name)
        is_from_pipeline = logged.params.get("name") == self.context.config.name or "from_version" in logged.params
        return is_from_pipeline and logged.status != LoggedModelStatus.READY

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
            copies += [folder for folder in cached if self._eraser.is_in(folder) or storage.exists(f"{folder}/tiles")]
        return copies
