"""Logging a bundle as an MLflow pyfunc, and adding it to the registry as a new version."""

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
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.root import without_credentials
from rec_spark.family import Interface, family_of
from rec_spark.records import FORMAT
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Lineage
from rec_spark.workspace.model_copies import METADATA, ORIGINALS, RegisteredModel

_PACKAGES = ("mlflow", "torch", "numpy", "scipy", "pyarrow", "pandas", "pydantic", "safetensors", "fsspec", "filelock")
# Unity Catalog refuses longer values.
_MAX_TAG_LENGTH = 250
# A logged model has the name that it is meant for, so that a purge finds one that a killed run never registered.
OWNER_TAG = "rec_spark_model"
_PARAM_TYPES = {int: "long", str: "string", bool: "boolean"}
_PLACEHOLDER = "placeholder"


def tag_value(text: str) -> str:
    """Cut a text to the length of a tag. Unity Catalog also refuses a space at either end."""
    return text.strip()[:_MAX_TAG_LENGTH].rstrip()


def _signature(interface: Interface) -> ModelSignature:
    # Inputs have any type, so that MLflow accepts nulls, and ids that are text in one request and numbers in another.
    inputs = [ColSpec(AnyType(), name, required=name not in interface.optional) for name in interface.inputs]
    outputs = [ColSpec(kind or AnyType(), name) for name, kind in interface.outputs.items()]
    params = [ParamSpec(name, _PARAM_TYPES[type(default)], default) for name, default in interface.params.items()]
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params) if params else None)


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


def add_version(
    context: Context,
    bundle: Bundle,
    interface: Interface,
    *,
    lineage: Lineage,
    settings: dict[str, Any],
    run_id: str,
    tags: dict[str, str],
) -> str:
    """Log the model to its MLflow run, register it, and return the new version number.

    No run is started, since MLflow would refuse that after a `set_experiment` of the user's.
    """
    tracking = context.tracking
    family = family_of(context)
    package = Path(rec_spark.__file__).parent
    packages = (*_PACKAGES, *family.PACKAGES, *interface.packages)
    requirements = [f"{name}=={Version(installed_version(name)).public}" for name in packages]
    metadata = {
        "format": FORMAT,
        "family": context.config.FAMILY,
        "config": without_credentials(settings),
        "lineage": lineage.model_dump(mode="json"),
        ORIGINALS: {
            name: {"path": folder, "bytes": storage.size(context.path(folder))}
            for name, folder in context.relative_folders(bundle).items()
        },
    }
    tags = tags | {
        "delta_versions": json.dumps({role: table.version for role, table in lineage.delta_versions.items()}),
        "started_from": lineage.started_from or "none",
        "refit": str(lineage.split.trains_on_all).lower(),
    }
    run = tracking.client.get_run(run_id)
    logged = tracking.client.create_logged_model(
        run.info.experiment_id,
        name="model",
        source_run_id=run.info.run_id,
        params=run.data.params,
        tags={OWNER_TAG: tracking.model_name},
    )
    # Standard error is hidden for the sake of MLflow's own announcement of the new version.
    with tracking.as_default(), warnings.catch_warnings(record=not context.verbose), redirect_stderr(io.StringIO()):
        registered = Model.log(
            artifact_path=None,
            name="model",
            flavor=_LinkedPyfunc(bundle.folders()),
            run_id=run.info.run_id,
            model_id=logged.model_id,
            # Unity Catalog then uploads the staged files, and does not first download the logged model.
            registered_model_name=tracking.model_name,
            tags={key: tag_value(value) for key, value in tags.items()},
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


def run_for(context: Context, command: str, model: RegisteredModel) -> str:
    """Record a command that makes a new version from a model with no training, and return its MLflow run."""
    run = context.tracking.start_run({"from_version": model.version}, name=command)
    context.tracking.client.set_terminated(run)
    return run
