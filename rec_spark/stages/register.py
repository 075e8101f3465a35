"""`register`: the exported model as a pyfunc in the registry, and under the alias if it passes the gate."""

import io
import json
import shutil
import tempfile
import warnings
from contextlib import redirect_stderr
from importlib.metadata import version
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
    trained, tracking = context.result_of(TrainManifest), context.tracking
    tracking.make_default()
    # A run that was killed after it made its version must not make a second.
    known = None if force else _version_of(context, trained)
    if known and (last := context.unchanged(RegisterManifest, trained.id, force=force)):
        return _with_current_alias(context, last)
    evaluated = _evaluation_of(context, trained)
    context.require_lock()
    number = known or _log_model(context, trained)
    promoted, reason = decide_promotion(context, trained, evaluated, number)
    tracking.client.set_model_version_tag(tracking.model_name, number, "verdict", reason)
    if promoted:
        promote(context, number)
    if context.config.mlflow.gate or not promoted:
        say(f"Version {number} is {'' if promoted else 'registered but not '}promoted: {reason}.")
    return context.record(
        RegisterManifest(
            settings=RegisterManifest.settings_of(context.config),
            inputs=trained.id,
            name=tracking.model_name,
            version=int(number),
            mlflow_run=trained.best.mlflow_run,
            promoted=promoted,
            reason=reason,
        )
    )


def _evaluation_of(context: Context, trained: TrainManifest) -> EvaluateManifest:
    last = context.last(EvaluateManifest)
    is_current = last and (last.inputs, last.settings) == (trained.id, EvaluateManifest.settings_of(context.config))
    return last if last and is_current else evaluate(context)


def _with_current_alias(context: Context, registered: RegisterManifest) -> RegisterManifest:
    """Return the last result as the registry now has it, since `promote` may have moved the alias."""
    alias = context.tracking.alias
    holder = context.tracking.aliases().get(alias)
    has_alias = holder == str(registered.version)
    if has_alias == registered.promoted:
        return registered
    reason = f"the alias {alias} has since been " + (f"moved to version {holder}" if holder else "removed")
    say(f"Version {registered.version} is {'' if has_alias else 'not '}promoted: {reason}.")
    return registered.model_copy(update={"promoted": has_alias, "reason": reason})


def _signature(interface: Interface) -> ModelSignature:
    """Inputs are of any type, so that MLflow refuses neither a null nor an id that is text in one request only."""
    inputs = [ColSpec(AnyType(), name, required=name not in interface.optional) for name in interface.inputs]
    outputs = [ColSpec(kind or AnyType(), name) for name, kind in interface.outputs.items()]
    params = [ParamSpec(name, "long", default) for name, default in interface.params.items()]
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params) if params else None)


def _version_of(context: Context, trained: TrainManifest) -> str | None:
    client, name = context.tracking.client, context.tracking.model_name
    quoted = name.replace("'", "\\'")
    for found in client.search_model_versions(f"name = '{quoted}'"):
        is_own = found.run_id == trained.best.mlflow_run
        if is_own and client.get_model_version(name, found.version).tags.get(_TRAINED_TAG) == trained.id:
            return str(found.version)
    return None


def _log_model(context: Context, trained: TrainManifest) -> str:
    tracking, family, package = context.tracking, family_of(context), Path(rec_spark.__file__).parent
    run_id, lineage = trained.best.mlflow_run, trained.lineage
    interface = family.interface(trained)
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
        artifacts = {name: storage.local_copy(own) for name, own in context.bundle(trained).folders().items()}
        # MLflow keeps each artifact under its folder's own name, and all runs' weights have the same.
        for name in [name for name in artifacts if name.startswith("rival")]:
            artifacts[name] = shutil.copytree(artifacts[name], Path(copies, name))
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(package / "serving" / "pyfunc.py"),
            artifacts={name: str(folder) for name, folder in artifacts.items()},
            # The whole package: a process that loads the model first will import this copy from then on.
            code_paths=[str(package)],
            model_config={"family": context.config.FAMILY, **vars(Runtime())},
            signature=_signature(interface),
            input_example=dict(interface.example),
            pip_requirements=[f"{name}=={Version(version(name)).public}" for name in _PACKAGES + family.PACKAGES],
            metadata={METADATA: metadata},
        )
    tags = {
        _TRAINED_TAG: trained.id,
        "delta_versions": json.dumps({role: table.version for role, table in lineage.delta_versions.items()}),
        "started_from": lineage.started_from or "none",
    }
    # MLflow announces the version itself, on standard error.
    with redirect_stderr(io.StringIO()):
        return str(mlflow.register_model(logged.model_uri, tracking.model_name, tags=tags).version)
