"""Where MLflow keeps this pipeline's runs and models."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import mlflow
from mlflow.entities import Metric, Param

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.errors import RecSparkError, password_in, redacted, remember_passwords, settings_without_secrets
from rec_spark.training.events import Measurement

# The databases of workspaces, which we ourselves have made MLflow's default. They are not the user's choice.
_embedded_uris: set[str] = set()


class Tracking:
    def __init__(self, config: Config, workspace: str, *, verbose: bool = False) -> None:
        if not verbose:
            logging.getLogger("mlflow").setLevel(logging.ERROR)
            os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        for handler in logging.getLogger("mlflow").handlers:
            handler.addFilter(_redact_record)
        settings = config.mlflow
        self.uri = settings.tracking_uri or _ambient_uri() or _embedded_uri(workspace)
        on_databricks = self.uri.startswith("databricks")
        self.registry_uri = settings.registry_uri or (
            self.uri.replace("databricks", "databricks-uc", 1) if on_databricks else self.uri
        )
        for uri in (self.uri, self.registry_uri):
            _check_password(uri)
        self.model_name, self.alias = settings.model_name or config.name, settings.alias
        if self.registry_uri.startswith("databricks-uc") and self.model_name.count(".") != 2:
            raise RecSparkError(
                f"Unity Catalog needs mlflow.model_name as catalog.schema.model, and it is {self.model_name!r}."
            )
        self._experiment = settings.experiment or (f"/Shared/{config.name}" if on_databricks else config.name)
        # MLflow would put the files of a SQLite store under the current directory.
        self._artifacts = storage.join(workspace, "_artifacts") if self.uri.startswith("sqlite") else None

    @cached_property
    def client(self) -> Any:
        return mlflow.MlflowClient(self.uri, self.registry_uri)

    def make_default(self) -> None:
        """Point MLflow's own functions, such as `load_model`, at this pipeline's stores."""
        mlflow.set_tracking_uri(self.uri)
        mlflow.set_registry_uri(self.registry_uri)

    def aliases(self) -> dict[str, str]:
        """The version that each of the model's aliases names."""
        try:
            return {alias: str(own) for alias, own in self.client.get_registered_model(self.model_name).aliases.items()}
        except mlflow.MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                return {}
            raise

    def start_run(self, parameters: Mapping[str, Any], *, name: str | None = None, parent: str | None = None) -> str:
        experiment = self.client.get_experiment_by_name(self._experiment)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            location = self._artifacts and (
                Path(self._artifacts).as_uri() if storage.is_on_disk(self._artifacts) else self._artifacts
            )
            experiment_id = self.client.create_experiment(self._experiment, location)
        tags = {"mlflow.parentRunId": parent} if parent else {}
        run = self.client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        self.client.log_batch(run, params=[Param(key, value[:6000]) for key, value in _flattened(parameters)])
        return run

    def log_measurements(self, run: str, measurements: tuple[Measurement, ...]) -> None:
        metrics = [
            Metric(name, value, int(own.time * 1000), own.step)
            for own in measurements
            for name, value in own.values.items()
        ]
        if metrics:
            self.client.log_batch(run, metrics=metrics)

    def log_values(self, run: str, values: Mapping[str, float], *, step: int = 0) -> None:
        # MLflow refuses a name with most punctuation, and these may hold a column's.
        named = {re.sub(r"[^\w/ -]", "_", name): value for name, value in values.items()}
        self.log_measurements(run, (Measurement(step=step, time=time.time(), values=named),))

    @contextmanager
    def running(self, run: str) -> Iterator[None]:
        self.client.update_run(run, status="RUNNING")
        try:
            yield
        except BaseException:
            self.client.set_terminated(run, "FAILED")
            raise
        self.client.set_terminated(run)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.getMessage())
    record.args = None
    if record.exc_info:
        record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
    return True


def _check_password(uri: str) -> None:
    remember_passwords(uri)
    # An HTTP client would take the user's name for the host, and send it the rest of the password.
    if uri.startswith("http") and re.search("[/?#]", password_in(uri) or ""):
        raise RecSparkError(
            f"The password for {storage.without_secrets(uri)} holds '/', '?' or '#'. Percent-encode it, "
            "or put it in MLFLOW_TRACKING_PASSWORD."
        )


def _ambient_uri() -> str | None:
    if mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri() not in _embedded_uris:
        return mlflow.get_tracking_uri()
    return "databricks" if "DATABRICKS_RUNTIME_VERSION" in os.environ else None


def _embedded_uri(workspace: str) -> str:
    if not storage.is_on_disk(workspace):
        raise RecSparkError(
            f"MLflow's SQLite database cannot be kept in {storage.without_secrets(workspace)}. Set mlflow.tracking_uri "
            "to a server, or to a database on a disk, such as sqlite:///mlflow.db."
        )
    Path(workspace).mkdir(parents=True, exist_ok=True)
    uri = f"sqlite:///{quote(workspace, safe='/ ') if '?' in workspace or '%' in workspace else workspace}/mlflow.db"
    _embedded_uris.add(uri)
    return uri


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not prefix:
            yield from _flattened(value, f"{key}.")
        elif value is not None:
            yield prefix + key, str(settings_without_secrets(value))
