"""`register`: the exported model as a pyfunc in the registry, under the alias."""

import io
import warnings
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, Schema
from packaging.version import Version

import rec_spark
from rec_spark import storage
from rec_spark.serving.runtime import Runtime
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Registered, Trained
from rec_spark.terminal import say

_REQUIREMENTS = ("mlflow", "torch", "numpy", "pyarrow", "pandas", "pydantic", "safetensors", "fsspec", "filelock")
_TRAINED_TAG = "rec_spark_trained"


def register(context: Context, *, force: bool = False) -> Registered:
    trained, tracking = context.result_of(Trained), context.tracking
    tracking.make_default()
    # A run that was killed after it made its version must not make a second.
    known = None if force else _version_of(context, trained)
    if known and (last := context.unchanged(Registered, trained.id, force=force)):
        return last
    number = known or _log_model(context, trained)
    tracking.client.set_registered_model_alias(tracking.model_name, tracking.alias, number)
    say(f"Version {number} of {tracking.model_name} is now models:/{tracking.model_name}@{tracking.alias}.")
    settings = Registered.settings_of(context.config)
    return context.record(
        Registered(
            settings=settings,
            inputs=trained.id,
            name=tracking.model_name,
            version=int(number),
            mlflow_run=trained.mlflow_run,
        )
    )


def signature(columns: list[str]) -> ModelSignature:
    """Inputs of any type, so that MLflow neither refuses a null nor rounds a large id.

    While a signature has an array, MLflow passes a dict's lists on untouched; otherwise pandas would turn integers
    beside a null into floats, and refuse lists of unequal length without naming one. `_arrays` is there for that alone.
    """
    inputs = [*(ColSpec(AnyType(), name) for name in columns), ColSpec(Array(AnyType()), "_arrays", required=False)]
    return ModelSignature(Schema(inputs), Schema([ColSpec("double")]))


def _version_of(context: Context, trained: Trained) -> Any:
    client, name = context.tracking.client, context.tracking.model_name
    quoted = name.replace("'", "\\'")
    for found in client.search_model_versions(f"name = '{quoted}'"):
        if (
            found.run_id == trained.mlflow_run
            and client.get_model_version(name, found.version).tags.get(_TRAINED_TAG) == trained.id
        ):
            return found.version
    return None


def _log_model(context: Context, trained: Trained) -> Any:
    tracking, package = context.tracking, Path(rec_spark.__file__).parent
    folders = context.bundle(trained).model_dump(exclude_none=True)
    experiment = tracking.client.get_run(trained.mlflow_run).info.experiment_id
    run = mlflow.start_run(trained.mlflow_run, experiment_id=experiment, nested=mlflow.active_run() is not None)
    with run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to infer signature from type hint")
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(package / "serving" / "pyfunc.py"),
            artifacts={name: str(storage.local_copy(folder)) for name, folder in folders.items()},
            # The whole package: a process that loads the model first will import this copy from then on.
            code_paths=[str(package)],
            model_config=vars(Runtime()),
            signature=signature(list(trained.example)),
            input_example=trained.example,
            pip_requirements=[f"{name}=={Version(version(name)).public}" for name in _REQUIREMENTS],
        )
    # MLflow announces the version itself, on standard error.
    with redirect_stderr(io.StringIO()):
        return mlflow.register_model(logged.model_uri, tracking.model_name, tags={_TRAINED_TAG: trained.id}).version
