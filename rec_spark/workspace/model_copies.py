"""Finding a model to infer with or to continue from, in a place where every executor can read it."""

import re
import tempfile
from dataclasses import dataclass
from typing import Any

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.terminal import warn
from rec_spark.training.job import checkpoint_folder, complete_checkpoints
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluateManifest, IngestManifest, Lineage, RegisterManifest, TrainManifest

METADATA = "rec_spark"
# Written last, and again at each use, so it tells both that a copy is whole and when it was needed.
USED = "used"


@dataclass(frozen=True)
class RegisteredModel:
    version: str
    """Its number in the registry, or else what names it."""
    folder: str
    """Within the pipeline's."""
    artifacts: tuple[str, ...]
    family: str
    lineage: Lineage
    settings: dict[str, Any]
    """The config that it was trained with."""
    mlflow_run: str | None

    def bundle(self, context: Context) -> Bundle:
        if self.family != context.config.FAMILY:
            raise RecSparkError(
                f"Version {self.version} is not {context.config.FAMILY_NAME.lower()}, as this config's model is."
            )
        return Bundle.of({name: context.path(self.folder, name) for name in self.artifacts})


def model_for_inference(context: Context, uri: str | None, checkpoint: str | int | None = None) -> tuple[Bundle, str]:
    """A model's files and its version: by default, those of the one that has the pipeline's alias."""
    if uri and checkpoint is not None:
        raise RecSparkError("Give a model or a checkpoint, and not both.")
    if checkpoint is not None:
        return _checkpoint(context, checkpoint)
    tracking = context.tracking
    name = tracking.alias if uri is None else str(uri)
    served = find_model(context, name)
    if served is None and uri is None:
        served = _unmeasured(context)
    if served is None:
        raise RecSparkError(f"There is no model at models:/{tracking.model_name}@{name}. Has `rec-spark register` run?")
    return served.bundle(context), served.version


def _unmeasured(context: Context) -> RegisteredModel | None:
    """Return the last version of a pipeline with no gate that holds no rows out, and so never gets an alias."""
    registered, evaluated = context.last(RegisterManifest), context.last(EvaluateManifest)
    if context.config.mlflow.gate or registered is None or evaluated is None or evaluated.split is not None:
        return None
    warn(f"No version has the alias, so version {registered.version} is used, which has never been measured.")
    return model_at(context, registered.model_uri)


def find_model(context: Context, name: str) -> RegisteredModel | None:
    """Find a model by an MLflow URI, a version's number or an alias. The result is None for an alias not in use."""
    if ":" in name or "/" in name:
        return model_at(context, name)
    if name.isdigit():
        return model_at(context, f"models:/{context.tracking.model_name}/{name}")
    return model_with_alias(context, name.removeprefix("@"))


def model_with_alias(context: Context, alias: str) -> RegisteredModel | None:
    version = context.tracking.aliases().get(alias)
    return model_at(context, f"models:/{context.tracking.model_name}/{version}") if version else None


def is_backfill(context: Context, ingested: IngestManifest, model: RegisteredModel) -> bool:
    """Whether the run is as of a day before the latest rows that a model has seen, or may have."""
    newest = model.lineage.newest
    return context.config.data.as_of is not None and (newest is None or newest >= ingested.period.end)


def model_at(context: Context, uri: str) -> RegisteredModel:
    import mlflow

    from rec_spark.serving.pyfunc import PREDICTORS

    context.tracking.make_default()
    try:
        # The alias may move while the files are copied.
        if by_alias := re.fullmatch(r"models:/(.+)@(.+)", uri):
            found = context.tracking.client.get_model_version_by_alias(*by_alias.groups())
            uri = f"models:/{by_alias[1]}/{found.version}"
        model = mlflow.models.Model.load(uri)
    except (mlflow.MlflowException, OSError) as error:
        raise RecSparkError(f"There is no model at {uri}: {error}") from error
    if METADATA not in (model.metadata or {}):
        raise RecSparkError(f"{uri} is not a model that rec_spark registered.")

    flavor, folder = model.flavors["python_function"], f"served/{model.model_uuid}"
    if not storage.exists(context.path(folder, USED)):
        with tempfile.TemporaryDirectory() as download:
            local = mlflow.artifacts.download_artifacts(uri, dst_path=download)
            folders = {name: storage.join(local, artifact["path"]) for name, artifact in flavor["artifacts"].items()}
            storage.publish_copy(folders, context.path(folder), marker=USED)
    with storage.replacing(context.path(folder, USED)) as marker:
        marker.write(uri.encode())
    number, facts = re.fullmatch(r"models:/.+/(\d+)", uri), model.metadata[METADATA]
    version = number[1] if number else storage.without_secrets(uri)
    family = facts.get("family") or {path: key for key, path in PREDICTORS.items()}[facts["predictor"]]
    lineage = Lineage.model_validate(facts["lineage"])
    return RegisteredModel(version, folder, tuple(flavor["artifacts"]), family, lineage, facts["config"], model.run_id)


def _checkpoint(context: Context, checkpoint: str | int) -> tuple[Bundle, str]:
    """A kept checkpoint of the last finished run: `best`, `last`, or its step."""
    trained = context.last(TrainManifest)
    if trained is None:
        raise RecSparkError(f"{context.folder} has no finished run. Run `rec-spark train` first.")
    run, outcome = context.path(trained.best.run), trained.best.outcome
    kept = {str(step): step for step in complete_checkpoints(run)}
    step = (kept | {"best": outcome.best_step, "last": outcome.steps}).get(str(checkpoint))
    if step is None or str(step) not in kept:
        raise RecSparkError(
            f"There is no checkpoint {checkpoint}. Choose best, last, or one of the steps {listing(kept)}."
        )
    return context.bundle(trained).model_copy(update={"weights": checkpoint_folder(run, step)}), f"step {step}"
