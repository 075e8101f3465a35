"""The decision of what a purge removes. Every path is relative to the pipeline's folder."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rec_spark.training.job import FAILURES


class Version(NamedTuple):
    number: str
    holds_ids: bool
    has_alias: bool
    mlflow_run: str | None
    logged_model: str
    before_refit: Collection[str] = ()
    """The folders of the model before its refit, which the registry does not have."""


class Run(NamedTuple):
    features: str | None
    """None if the run was killed before it said which features it uses."""
    holds_ids: bool = False
    attempts: Mapping[str, str] = {}
    """The MLflow run of each file that names this run."""


@dataclass(frozen=True)
class Inventory:
    """What the workspace and MLflow hold of one pipeline."""

    versions: Sequence[Version] = ()
    logged_models: Mapping[str, str | None] = field(default_factory=dict)
    """The MLflow run of each model that the pipeline has logged, whether or not it was then registered."""
    features: Mapping[str, bool] = field(default_factory=dict)
    """Whether each folder holds the ids, or is too incomplete to tell."""
    runs: Mapping[str, Run] = field(default_factory=dict)
    carried: Sequence[str] = ()
    tables: Sequence[str] = ()
    pinned_tables: Collection[str] = ()
    derived: Sequence[str] = ()


class Targets(NamedTuple):
    versions: list[Version]
    logged_models: set[str]
    mlflow_runs: set[str]
    paths: list[str]
    """In the order of removal. A run goes before its features, by which it is known to have the ids."""


def purge_targets(inventory: Inventory) -> Targets:
    versions = [version for version in inventory.versions if version.holds_ids]
    kept = [version for version in inventory.versions if not version.holds_ids]
    needed = {"/".join(path.split("/")[:2]) for version in kept if version.has_alias for path in version.before_refit}
    features = [folder for folder, holds_ids in inventory.features.items() if holds_ids and folder not in needed]
    clean_features = inventory.features.keys() - features
    runs = {
        folder: run
        for folder, run in inventory.runs.items()
        if folder not in needed and (run.holds_ids or run.features not in clean_features)
    }
    # A model that was logged and never registered may be incomplete, so it cannot be checked. Nothing serves it.
    logged_models = {*inventory.logged_models, *(version.logged_model for version in versions)}
    logged_models -= {version.logged_model for version in kept}
    mlflow_runs = {
        *(version.mlflow_run for version in versions),
        *map(inventory.logged_models.get, logged_models),
        *(mlflow_run for run in runs.values() for mlflow_run in run.attempts.values()),
    } - {version.mlflow_run for version in kept}
    paths = [
        *inventory.derived,
        *(attempt for run in runs.values() for attempt in run.attempts),
        *runs,
        # An error's message may quote a row.
        *(f"{folder}/{FAILURES}" for folder in inventory.runs if folder not in runs),
        *features,
        *(folder for folder in inventory.carried if folder not in needed),
        *(table for table in inventory.tables if table not in inventory.pinned_tables),
    ]
    return Targets(versions, logged_models, {run for run in mlflow_runs if run}, paths)
