"""`register`: add the exported model to the registry as a pyfunc, and give it the alias if it passes the gate."""

import io
import json
import shutil
import tempfile
import warnings
from contextlib import redirect_stderr
from importlib.metadata import version as installed_version
from pathlib import Path

import mlflow
from mlflow.models import ModelSignature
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
from rec_spark.workspace.model_copies import METADATA

_PACKAGES = ("mlflow", "torch", "numpy", "pyarrow", "pandas", "pydantic", "safetensors", "fsspec", "filelock")
_TRAINED_TAG = "rec_spark_trained"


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
    tracking.client.set_model_version_tag(tracking.model_name, version, "verdict", reason)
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
    holder = context.tracking.aliases().get(alias)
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
    """Return the version that was registered from this training result, if there is one."""
    client = context.tracking.client
    name = context.tracking.model_name
    quoted = name.replace("'", "\\'")
    for candidate in client.search_model_versions(f"name = '{quoted}'"):
        if candidate.run_id != trained.best.mlflow_run:
            continue
        if client.get_model_version(name, candidate.version).tags.get(_TRAINED_TAG) == trained.id:
            return str(candidate.version)
    return None


def _log_model(context: Context, trained: TrainManifest) -> str:
    """Log the model to its MLflow run, register it, and return the new version number."""
    tracking = context.tracking
    family = family_of(context)
    package = Path(rec_spark.__file__).parent
    run_id = trained.best.mlflow_run
    lineage = trained.to_register.lineage
    bundle = context.bundle(trained.to_register)
    interface = family.interface(trained.to_register)
    requirements = [f"{name}=={Version(installed_version(name)).public}" for name in _PACKAGES + family.PACKAGES]
    metadata = {
        "family": context.config.FAMILY,
        # The first release knows a model's family only by this path.
        "predictor": PREDICTORS[context.config.FAMILY],
        "config": context.config.shareable(exclude_unset=True),
        "lineage": lineage.model_dump(mode="json"),
    }
    experiment = tracking.client.get_run(run_id).info.experiment_id
    run = mlflow.start_run(run_id, experiment_id=experiment, nested=mlflow.active_run() is not None)
    with run, warnings.catch_warnings(record=not context.verbose), tempfile.TemporaryDirectory() as copies:
        artifacts = {name: storage.local_copy(folder) for name, folder in bundle.folders().items()}
        # MLflow stores each artifact under its folder's name, and the weights folders of all runs have the same name.
        for name in artifacts:
            if name.startswith("rival"):
                artifacts[name] = shutil.copytree(artifacts[name], Path(copies, name))
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(package / "serving" / "pyfunc.py"),
            artifacts={name: str(folder) for name, folder in artifacts.items()},
            # Include the whole package, since a process that loads the model first imports this copy from then on.
            code_paths=[str(package)],
            model_config={"family": context.config.FAMILY, **vars(Runtime())},
            signature=_signature(interface),
            input_example=dict(interface.example),
            pip_requirements=requirements,
            metadata={METADATA: metadata},
        )
    tags = {
        _TRAINED_TAG: trained.id,
        "delta_versions": json.dumps({role: table.version for role, table in lineage.delta_versions.items()}),
        "started_from": lineage.started_from or "none",
        "refit": str(trained.refit is not None).lower(),
    }
    # Hide MLflow's own announcement of the new version.
    with redirect_stderr(io.StringIO()):
        return str(mlflow.register_model(logged.model_uri, tracking.model_name, tags=tags).version)
