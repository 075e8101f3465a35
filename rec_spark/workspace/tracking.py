"""The MLflow tracking store and model registry that hold a pipeline's runs and models."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, ViewType
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from sqlalchemy.exc import SQLAlchemyError

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.errors import RecSparkError, password_in, redacted, remember_passwords, settings_without_secrets
from rec_spark.installation import is_on_databricks
from rec_spark.training.events import Measurement
from rec_spark.workspace import layout, mlflow_defaults
from rec_spark.workspace.mlflow_database import Database, artifact_uri, database_path, database_uri

_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")
_MAX_PARAM_LENGTH = 6000


class Tracking:
    def __init__(self, config: Config, workspace: str, *, verbose: bool = False) -> None:
        self._verbose = verbose
        for handler in logging.getLogger("mlflow").handlers:
            handler.addFilter(_redact_record)
        settings = config.mlflow
        self.uri = settings.tracking_uri or ambient_uri() or _embedded_uri(workspace)
        on_databricks = self.uri.startswith("databricks")
        self.registry_uri = settings.registry_uri or _ambient_registry_uri() or mlflow_defaults.registry_of(self.uri)
        if self.registry_uri.startswith("uc:"):
            raise RecSparkError(
                "The open-source Unity Catalog has no aliases or tags, which `register` needs. "
                "Set mlflow.registry_uri to an MLflow server or database."
            )
        self.is_unity_catalog = self.registry_uri.startswith("databricks-uc")
        for uri in (self.uri, self.registry_uri):
            _check_password(uri)
        self.model_name = settings.model_name or config.name
        self.alias = settings.alias
        if self.is_unity_catalog and self.model_name.count(".") != 2:
            raise RecSparkError(
                f"Unity Catalog needs mlflow.model_name as catalog.schema.model, and it is {self.model_name!r}."
            )
        default_experiment = f"/Shared/{config.name}" if on_databricks else config.name
        self._experiment = settings.experiment or default_experiment
        # By default MLflow would put the artifacts of a SQLite store under the current directory.
        self._artifacts = storage.join(workspace, layout.ARTIFACTS) if self.uri.startswith("sqlite") else None
        self._store_uris = [
            _with_absolute_path(uri) if uri in (settings.tracking_uri, settings.registry_uri) else uri
            for uri in (self.uri, self.registry_uri)
        ]
        self._databases = {uri: Database(path, workspace) for uri in self._store_uris if (path := database_path(uri))}
        for uri in dict.fromkeys(self._store_uris):
            if uri.startswith(_DATABASE_SCHEMES):
                with self.as_default():
                    self._connect(uri)

    @property
    def client(self) -> Any:
        self._forget_locations()
        return self._client

    @cached_property
    def _client(self) -> Any:
        return mlflow.MlflowClient(*self._store_uris)

    def as_default(self) -> AbstractContextManager[None]:
        """Point MLflow's own functions, which take no client, at this pipeline's stores for a block."""
        self._forget_locations()
        return mlflow_defaults.using(*self._store_uris, verbose=self._verbose)

    def make_default(self) -> None:
        """Let the user's `load_model` find this pipeline's models, unless they have chosen other stores."""
        mlflow_defaults.leave_as_default(*self._store_uris)
        self._forget_locations()

    def claim_experiment(self) -> None:
        """Keep the files of new runs and models in this workspace, even if another shares its SQLite database."""
        if database := self._databases.get(self._store_uris[0]):
            database.claim_experiment(self._experiment)

    def _forget_locations(self) -> None:
        """Clear MLflow's cache of artifact locations. Its key is the run id, which a workspace and its copy share."""
        if self._databases:
            _artifact_repos_cache.clear()

    def _connect(self, uri: str) -> None:
        """Open a database now to explain any failure, since MLflow passes on its driver's errors unchanged."""
        name = storage.without_secrets(uri)
        try:
            if uri in self._databases:
                self._databases[uri].prepare()
            mlflow.MlflowClient(uri, uri)
        except ImportError as error:
            raise RecSparkError(f"MLflow needs a database driver for {name}: {error}. Install it with pip.") from error
        except (SQLAlchemyError, mlflow.MlflowException, OSError) as error:
            cause = str(error).strip().splitlines()[0]
            raise RecSparkError(f"MLflow cannot open the database {name}: {cause}") from error

    def aliases(self) -> dict[str, str]:
        """Return the version that each of the model's aliases names."""
        try:
            model = self.client.get_registered_model(self.model_name)
            return {alias: str(version) for alias, version in model.aliases.items()}
        except mlflow.MlflowException as error:
            if error.error_code in _NOT_FOUND_CODES:
                return {}
            raise

    def version_with(self, alias: str) -> str | None:
        """Return the version that has an alias, if any. Unity Catalog stores aliases in lower case."""
        return self.aliases().get(alias.lower() if self.is_unity_catalog else alias)

    def versions(self) -> list[Any]:
        quoted = self.model_name.replace("'", "\\'")
        try:
            return _all_pages(partial(self.client.search_model_versions, f"name = '{quoted}'"))
        except mlflow.MlflowException as error:
            if error.error_code in _NOT_FOUND_CODES:
                return []
            raise

    def runs(self) -> list[Any]:
        """Return the experiment's runs, including those that are marked as deleted, whose files MLflow keeps."""
        experiment = self.client.get_experiment_by_name(self._experiment)
        return (
            _all_pages(partial(self.client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL))
            if experiment
            else []
        )

    def logged_models(self) -> list[Any]:
        experiment = self.client.get_experiment_by_name(self._experiment)
        return _all_pages(partial(self.client.search_logged_models, [experiment.experiment_id])) if experiment else []

    def has_run(self, run: str) -> bool:
        """Return True if this pipeline's experiment has the run. It may be in another store, or have been deleted."""
        try:
            info = self.client.get_run(run).info
        except mlflow.MlflowException as error:
            if error.error_code in _NOT_FOUND_CODES:
                return False
            raise
        experiment = self.client.get_experiment_by_name(self._experiment)
        return info.lifecycle_stage == "active" and getattr(experiment, "experiment_id", None) == info.experiment_id

    def parameter(self, run: str | None, name: str) -> str | None:
        """Return one of a run's parameters, or None if the store has no such run or the run no such parameter."""
        try:
            return self.client.get_run(run).data.params.get(name) if run else None
        except mlflow.MlflowException as error:
            if error.error_code in _NOT_FOUND_CODES:
                return None
            raise

    def start_run(self, parameters: Mapping[str, Any], *, name: str | None = None, parent: str | None = None) -> str:
        self.claim_experiment()
        tags = {"mlflow.parentRunId": parent} if parent else {}
        run = self.client.create_run(self._experiment_id(), tags=tags, run_name=name).info.run_id
        params = [Param(key, value[:_MAX_PARAM_LENGTH]) for key, value in _flattened(parameters)]
        self.client.log_batch(run, params=params)
        return run

    def _experiment_id(self) -> str:
        if experiment := self.client.get_experiment_by_name(self._experiment):
            return experiment.experiment_id
        artifact_location = artifact_uri(self._artifacts) if self._artifacts else None
        try:
            return self.client.create_experiment(self._experiment, artifact_location)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            # Another command has created it in the meantime.
            return self.client.get_experiment_by_name(self._experiment).experiment_id

    def log_measurements(self, run: str, measurements: tuple[Measurement, ...]) -> None:
        metrics = [
            Metric(name, value, int(measurement.time * 1000), measurement.step)
            for measurement in measurements
            for name, value in measurement.values.items()
        ]
        if metrics:
            self.client.log_batch(run, metrics=metrics)

    def log_values(self, run: str, values: Mapping[str, float], *, step: int = 0) -> None:
        # MLflow refuses most punctuation in a metric's name, and these names may include a column's name.
        sanitized = {re.sub(r"[^\w/ -]", "_", name): value for name, value in values.items()}
        self.log_measurements(run, (Measurement(step=step, time=time.time(), values=sanitized),))

    @contextmanager
    def running(self, run: str) -> Iterator[None]:
        self.client.update_run(run, status="RUNNING")
        try:
            yield
        except BaseException:
            self.client.set_terminated(run, "FAILED")
            raise
        self.client.set_terminated(run)


def _all_pages(search: Callable[..., Any]) -> list[Any]:
    results = list(page := search())
    while page.token:
        results += (page := search(page_token=page.token))
    return results


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.getMessage())
    record.args = None
    if record.exc_info:
        record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
    return True


def _check_password(uri: str) -> None:
    remember_passwords(uri)
    # An HTTP client would take the user name for the host, and send it the rest of the password.
    if uri.startswith("http") and re.search("[/?#]", password_in(uri) or ""):
        raise RecSparkError(
            f"The password for {storage.without_secrets(uri)} holds '/', '?' or '#'. Percent-encode it, "
            "or put it in MLFLOW_TRACKING_PASSWORD."
        )


def ambient_uri() -> str | None:
    """Return the tracking URI that the user or the Databricks runtime has set outside the config, if any."""
    return mlflow_defaults.users_stores().tracking or ("databricks" if is_on_databricks() else None)


def _ambient_registry_uri() -> str | None:
    """Return the registry that the user has chosen, apart from the tracking store, through MLflow itself."""
    users = mlflow_defaults.users_stores()
    return None if users.registry == users.tracking else users.registry


def _embedded_uri(workspace: str) -> str:
    if not storage.is_on_disk(workspace):
        raise RecSparkError(
            f"MLflow's SQLite database cannot be kept in {storage.without_secrets(workspace)}. Set mlflow.tracking_uri "
            "to a server, or to a database on a disk, such as sqlite:///mlflow.db."
        )
    return database_uri(storage.join(workspace, layout.DATABASE))


def _with_absolute_path(uri: str) -> str:
    """Make the path in a SQLite URI absolute.

    MLflow keeps one connection for each URI, so a relative path would stay tied to the first working directory.
    """
    path = database_path(uri)
    if path is None or uri.startswith("sqlite:////"):
        return uri
    _, question_mark, query = uri.partition("?")
    return database_uri(str(path)) + question_mark + query


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not prefix:
            yield from _flattened(value, f"{key}.")
        elif value is not None:
            yield prefix + key, str(settings_without_secrets(value))
