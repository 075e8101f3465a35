"""`register`: add the exported model to the registry as a pyfunc, and give it the alias if it passes the gate."""

import io
import json
import tempfile
import warnings
from contextlib import redirect_stderr
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema
from packaging.version import Version

import rec_spark
from rec_spark import storage
from rec_spark.family import Interface, family_of
from rec_spark.serving.pyfunc import PREDICTORS
from rec_spark.serving.runtime import Runtime
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.gate import decide_promotion, promote
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluateManifest, RegisterManifest, TrainManifest
from rec_spark.workspace.model_copies import METADATA, ORIGINALS

_PACKAGES = ("mlflow", "torch", "numpy", "pyarrow", "pandas", "pydantic", "safetensors", "fsspec", "filelock")
_TRAINED_TAG = "rec_spark_trained"
# Unity Catalog refuses longer values.
_MAX_TAG_LENGTH = 250
_PLACEHOLDER = "placeholder"


def register(context: Context, *, force: bool = False) -> RegisterManifest:
    trained = context.result_of(TrainManifest)
    tracking = context.tracking
    tracking.make_default()
    # A run that was killed after it registered its version must not register a second one.
    existing_version = None if force else _find_version(context, trained)
    if existing_version and (last := context.manifest_if_unchanged(RegisterManifest, trained.id, force=force)):
        return _with_current_alias(context, last)
    evaluated = _evaluation_of(context, trained)
    context.require_lock()
    version = existing_version or _log_model(context, trained)
    promoted, reason = decide_promotion(context, trained, evaluated, version)
    tracking.client.set_model_version_tag(tracking.model_name, version, "verdict", reason[:_MAX_TAG_LENGTH])
    if promoted:
        promote(context, version)
        if context.config.mlflow.gate:
            say(f"Version {version} is promoted: {reason}.")
    else:
        say(f"Version {version} is registered but not promoted: {reason}.")
    return context.write_manifest(
        RegisterManifest(
            settings=RegisterManifest.settings_fingerprint(context.config),
            inputs=trained.id,
            name=tracking.model_name,
            version=int(version),
            mlflow_run=trained.best.mlflow_run,
            promoted=promoted,
            reason=reason,
        )
    )


def _evaluation_of(context: Context, trained: TrainManifest) -> EvaluateManifest:
    last = context.last_manifest(EvaluateManifest)
    if last and last.inputs == trained.id and last.settings == EvaluateManifest.settings_fingerprint(context.config):
        return last
    return evaluate(context)


def _with_current_alias(context: Context, registered: RegisterManifest) -> RegisterManifest:
    """Update the last result from the registry, since `promote` may have moved the alias."""
    alias = context.tracking.alias
    holder = context.tracking.version_with(alias)
    has_alias = holder == str(registered.version)
    if has_alias == registered.promoted:
        return registered
    change = f"moved to version {holder}" if holder else "removed"
    reason = f"the alias {alias} has since been {change}"
    verdict = "promoted" if has_alias else "not promoted"
    say(f"Version {registered.version} is {verdict}: {reason}.")
    return registered.model_copy(update={"promoted": has_alias, "reason": reason})


def _signature(interface: Interface) -> ModelSignature:
    # Inputs have any type, so that MLflow accepts nulls, and ids that are text in one request and numbers in another.
    inputs = [ColSpec(AnyType(), name, required=name not in interface.optional) for name in interface.inputs]
    outputs = [ColSpec(kind or AnyType(), name) for name, kind in interface.outputs.items()]
    params = [ParamSpec(name, "long", default) for name, default in interface.params.items()]
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params) if params else None)


def _find_version(context: Context, trained: TrainManifest) -> str | None:
    """Return the version that was registered from this training result, if there is a complete one."""
    client = context.tracking.client
    name = context.tracking.model_name
    quoted = name.replace("'", "\\'")
    for candidate in client.search_model_versions(f"name = '{quoted}'"):
        if candidate.run_id != trained.best.mlflow_run:
            continue
        version = client.get_model_version(name, candidate.version)
        # Unity Catalog creates a version before its files are uploaded, so a killed run leaves one that never loads.
        if version.status == "READY" and version.tags.get(_TRAINED_TAG) == trained.id:
            return str(version.version)
    return None


@dataclass(frozen=True)
class _LinkedPyfunc:
    """MLflow's pyfunc flavor, but the staged model has links to its folders' files where that would copy them."""

    folders: dict[str, str]

    def save_model(self, path: str, mlflow_model: Model, *, validate_serving_input: bool, **options: Any) -> None:
        with tempfile.TemporaryDirectory() as placeholders:
            for name in self.folders:
                Path(placeholders, name).mkdir()
                Path(placeholders, name, _PLACEHOLDER).touch()
            artifacts = {name: storage.join(placeholders, name) for name in self.folders}
            mlflow.pyfunc.save_model(path, mlflow_model=mlflow_model, artifacts=artifacts, **options)
        for name, artifact in mlflow_model.flavors["python_function"]["artifacts"].items():
            staged = Path(path, artifact["path"])
            (staged / _PLACEHOLDER).unlink()
            storage.link_or_copy_folder(self.folders[name], staged)
        mlflow_model.model_size_bytes = sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
        mlflow_model.save(storage.join(path, "MLmodel"))


def _log_model(context: Context, trained: TrainManifest) -> str:
    """Log the model to its MLflow run, register it, and return the new version number.

    No run is started, since MLflow would refuse that after a `set_experiment` of the user's.
    """
    tracking = context.tracking
    family = family_of(context)
    package = Path(rec_spark.__file__).parent
    model = trained.to_register
    interface = family.interface(model)
    packages = (*_PACKAGES, *family.PACKAGES, *interface.packages)
    requirements = [f"{name}=={Version(installed_version(name)).public}" for name in packages]
    metadata = {
        "family": context.config.FAMILY,
        # The first release knows a model's family only by this path.
        "predictor": PREDICTORS[context.config.FAMILY],
        "config": context.config.shareable(exclude_unset=True),
        "lineage": model.lineage.model_dump(mode="json"),
        ORIGINALS: {
            name: {"path": folder, "bytes": storage.size(context.path(folder))}
            for name, folder in model.folders().items()
        },
    }
    tags = {
        _TRAINED_TAG: trained.id,
        "delta_versions": json.dumps({role: table.version for role, table in model.lineage.delta_versions.items()}),
        "started_from": model.lineage.started_from or "none",
        "refit": str(trained.refit is not None).lower(),
    }
    run = tracking.client.get_run(trained.best.mlflow_run)
    logged = tracking.client.create_logged_model(
        run.info.experiment_id, name="model", source_run_id=run.info.run_id, params=run.data.params
    )
    # Standard error is hidden for the sake of MLflow's own announcement of the new version.
    with warnings.catch_warnings(record=not context.verbose), redirect_stderr(io.StringIO()):
        registered = Model.log(
            artifact_path=None,
            name="model",
            flavor=_LinkedPyfunc(context.bundle(model).folders()),
            run_id=run.info.run_id,
            model_id=logged.model_id,
            # Unity Catalog then uploads the staged files, and does not first download the logged model.
            registered_model_name=tracking.model_name,
            tags={key: value[:_MAX_TAG_LENGTH] for key, value in tags.items()},
            metadata={METADATA: metadata},
            python_model=str(package / "serving" / "pyfunc.py"),
            # Include the whole package, since a process that loads the model first imports this copy from then on.
            code_paths=[str(package)],
            model_config={"family": context.config.FAMILY, **vars(Runtime())},
            signature=_signature(interface),
            input_example=dict(interface.example),
            pip_requirements=requirements,
            # That would load the model on the driver. `evaluate` has run it already.
            validate_serving_input=False,
        )
    return str(registered.registered_model_version)
