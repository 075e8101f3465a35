"""Deleting files in MLflow's artifact stores, some of which accept the call and delete nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from rec_spark import storage
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context


def delete_artifacts(context: Context, location: str, name: str | None = None) -> list[str]:
    """Delete all the files in a location, or the one with this name. Return those that are still there."""
    with context.tracking.as_default():
        repository = get_artifact_repository(location)
        with suppress(MlflowException, NotImplementedError):
            if location.startswith("dbfs:/Volumes/"):
                storage.remove(storage.join(storage.absolute(location), name or ""))
            else:
                repository.delete_artifacts(name)
        left = [path for path in _files(repository) if name in (None, path)]
    return [storage.without_secrets(storage.join(location, path)) for path in left]


def delete_reports(context: Context) -> list[str]:
    """Delete the pipeline's reports, whose breakdowns can name an id. Return those that are still there."""
    for name in ("evaluate.json", layout.SUMMARY, layout.REPORT):
        context.require_lock()
        storage.remove(context.path(name))
    client, left = context.tracking.client, []

    def has_report(run: str) -> bool:
        return any(file.path == layout.REPORT and file.file_size != 0 for file in client.list_artifacts(run))

    for run in context.tracking.runs():
        run_id = run.info.run_id
        if run.data.params.get("name") != context.config.name or not has_report(run_id):
            continue
        if kept := delete_artifacts(context, run.info.artifact_uri, layout.REPORT):
            # A store that cannot delete a file may still replace it.
            with tempfile.TemporaryDirectory() as folder, suppress(MlflowException):
                Path(folder, layout.REPORT).touch()
                client.log_artifact(run_id, storage.join(folder, layout.REPORT))
            left += kept if has_report(run_id) else []
    return left


def _files(repository: Any, folder: str | None = None) -> Iterator[str]:
    for entry in repository.list_artifacts(folder):
        if entry.is_dir:
            yield from _files(repository, entry.path)
        elif entry.file_size != 0:
            yield entry.path
