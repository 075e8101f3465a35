"""Finds a model for inference or a warm start, and copies it into the workspace, where every executor can read it."""

import re
import tempfile
from dataclasses import dataclass, replace
from typing import Any

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.migrations.registered_models import upgraded_metadata
from rec_spark.records import FORMAT
from rec_spark.training.job import checkpoint_folder, complete_checkpoints
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, Lineage, TrainManifest

METADATA = "rec_spark"
# Within that metadata, the path in the pipeline's folder and the size of each of the model's folders.
ORIGINALS = "originals"
# This marker file is written last, and again at each use, so it shows that a copy is complete and when it was used.
USED = "used"


@dataclass(frozen=True)
class RegisteredModel:
    version: str
    """The version number in the registry, or the URI of a model that was not named by its version."""
    folder: str
    """The path of the copy, relative to the pipeline's folder."""
    artifacts: tuple[str, ...]
    family: str
    lineage: Lineage
    settings: dict[str, Any]
    """The config that the model was trained with."""
    mlflow_run: str | None

    def bundle(self, context: Context) -> Bundle:
        if self.family != context.config.FAMILY:
            raise RecSparkError(
                f"Version {self.version} is not {context.config.FAMILY_NAME.lower()}, as this config's model is."
            )
        return Bundle.of({name: context.path(self.folder, name) for name in self.artifacts})

    def before_refit(self, context: Context) -> "RegisteredModel":
        """Return the model that was chosen and measured, if this is its refit and the workspace still has it.

        A warm start from the refit would leave no row to validate on, and in the gate the refit would have an unfair
        lead over a challenger that is measured before its own refit.
        """
        folders = {name: context.path(folder) for name, folder in self.lineage.before_refit.items()}
        copy = f"{self.folder}-before-refit"
        if not storage.exists(context.path(copy, USED)):
            if not folders or not all(map(storage.exists, folders.values())):
                return self
            storage.publish_copy(folders, context.path(copy), marker=USED)
        split = self.lineage.split.model_copy(update={"trains_on_all": False})
        lineage = self.lineage.model_copy(update={"split": split, "before_refit": {}})
        return replace(self, folder=copy, artifacts=tuple(folders), lineage=lineage)


def model_for_inference(context: Context, uri: str | None, checkpoint: str | int | None = None) -> tuple[Bundle, str]:
    """Return a model's files and its version. The default is the model that has the pipeline's alias."""
    if uri and checkpoint is not None:
        raise RecSparkError("Give a model or a checkpoint, and not both.")
    if checkpoint is not None:
        return _checkpoint(context, checkpoint)
    tracking = context.tracking
    name = tracking.alias if uri is None else str(uri)
    model = find_model(context, name)
    if model is None:
        raise RecSparkError(
            f"There is no model at models:/{tracking.model_name}@{name}. Has `rec-spark register` run? If the gate "
            "refused its version, name that with --model, or give it the alias with `rec-spark promote`."
        )
    # Spark computes afresh all that a model may carry.
    return model.bundle(context).model_copy(update={"carried": None, "proposals": None}), model.version


def find_model(context: Context, name: str) -> RegisteredModel | None:
    """Find a model by an MLflow URI, a version number or an alias. Return None for an alias that is not in use."""
    if ":" in name or "/" in name:
        return model_at(context, name)
    if name.isdigit():
        return model_at(context, f"models:/{context.tracking.model_name}/{name}")
    return model_with_alias(context, name.removeprefix("@"))


def model_with_alias(context: Context, alias: str) -> RegisteredModel | None:
    version = context.tracking.version_with(alias)
    return model_at(context, f"models:/{context.tracking.model_name}/{version}") if version else None


def is_backfill(context: Context, ingested: IngestManifest, model: RegisteredModel) -> bool:
    """Return True if `data.as_of` is earlier than the latest rows that a model has seen, or may have seen."""
    newest = model.lineage.newest
    return context.config.data.as_of is not None and (newest is None or newest >= ingested.period.end)


def model_at(context: Context, uri: str) -> RegisteredModel:
    import mlflow

    try:
        # Resolve an alias to a version first, since the alias may move while the files are copied.
        if by_alias := re.fullmatch(r"models:/(.+)@(.+)", uri):
            model_version = context.tracking.client.get_model_version_by_alias(*by_alias.groups())
            uri = f"models:/{by_alias[1]}/{model_version.version}"
        with context.tracking.as_default():
            model = mlflow.models.Model.load(uri)
    except (mlflow.MlflowException, OSError) as error:
        raise RecSparkError(f"There is no model at {uri}: {error}") from error
    if METADATA not in (model.metadata or {}):
        raise RecSparkError(f"{uri} is not a model that rec_spark registered.")

    metadata = model.metadata[METADATA]
    if metadata.get("format", FORMAT) > FORMAT:
        raise RecSparkError(f"{uri} was registered by a later release of rec_spark. Upgrade rec_spark.")
    metadata = upgraded_metadata(metadata)
    artifacts = model.flavors["python_function"]["artifacts"]
    folder = f"{layout.SERVED}/{model.model_uuid}"
    is_copied = storage.exists(context.path(folder, USED))
    if not is_copied and (originals := _original_folders(context, metadata)):
        storage.publish_copy(originals, context.path(folder), marker=USED)
    elif not is_copied:
        with tempfile.TemporaryDirectory() as download:
            with context.tracking.as_default():
                local = mlflow.artifacts.download_artifacts(uri, dst_path=download)
            folders = {name: storage.join(local, artifact["path"]) for name, artifact in artifacts.items()}
            storage.publish_copy(folders, context.path(folder), marker=USED)
    with storage.atomic_write(context.path(folder, USED)) as marker:
        marker.write(uri.encode())

    by_version = re.fullmatch(r"models:/.+/(\d+)", uri)
    return RegisteredModel(
        version=by_version[1] if by_version else storage.without_secrets(uri),
        folder=folder,
        artifacts=tuple(artifacts),
        family=metadata["family"],
        lineage=Lineage.model_validate(metadata["lineage"]),
        settings=metadata["config"],
        mlflow_run=model.run_id,
    )


def _original_folders(context: Context, metadata: dict[str, Any]) -> dict[str, str]:
    """Return the folders that a model was registered from, if this workspace has them whole.

    They can be copied within the workspace, while a download from MLflow passes through the driver's disk.
    """
    originals = metadata.get(ORIGINALS, {})
    if any(storage.size(context.path(folder["path"])) != folder["bytes"] for folder in originals.values()):
        return {}
    return {name: context.path(folder["path"]) for name, folder in originals.items()}


def _checkpoint(context: Context, checkpoint: str | int) -> tuple[Bundle, str]:
    """Return a kept checkpoint of the last finished run. `checkpoint` is `best`, `last` or a step number."""
    trained = context.last_manifest(TrainManifest)
    if trained is None:
        raise RecSparkError(f"{context.folder} has no finished run. Run `rec-spark train` first.")
    run_folder = context.path(trained.best.run)
    outcome = trained.best.outcome
    kept_steps = {str(step): step for step in complete_checkpoints(run_folder)}
    step = (kept_steps | {"best": outcome.best_step, "last": outcome.steps}).get(str(checkpoint))
    if step is None or str(step) not in kept_steps:
        raise RecSparkError(
            f"There is no checkpoint {checkpoint}. Choose best, last, or one of the steps {listing(kept_steps)}."
        )
    bundle = context.bundle(trained).model_copy(update={"weights": checkpoint_folder(run_folder, step)})
    return bundle, f"step {step}"
