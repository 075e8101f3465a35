"""What each stage records of its last success."""

import hashlib
import json
import uuid
from typing import Any, ClassVar

from pydantic import Field
from pydantic_core import to_jsonable_python

from rec_spark.config import Config
from rec_spark.lake.tables import Snapshot
from rec_spark.records import Document, Record
from rec_spark.training.job import LabelFacts, Outcome


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(values), sort_keys=True).encode()).hexdigest()[:16]


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Manifest(Document):
    """Its paths start at the pipeline's folder, so that a workspace can move."""

    STAGE: ClassVar[str]

    id: str = Field(default_factory=new_id)
    settings: str
    """A fingerprint of the keys of the config that the stage depends on."""
    inputs: str
    """A fingerprint of the sources, or the id of the stage before."""

    @classmethod
    def settings_of(cls, config: Config) -> str:
        raise NotImplementedError

    def outputs(self) -> list[str]:
        """The paths that must still exist for the stage to be skipped."""
        return []


class IngestedSource(Record):
    table: Snapshot
    rows: int
    rejected: int


class Ingested(Manifest):
    STAGE = "ingest"

    sources: dict[str, IngestedSource]
    """By `train`, which is the main source, `validation` and `test`."""

    @classmethod
    def settings_of(cls, config: Config) -> str:
        columns = {key: [entry.sources for entry in entries] for key, entries in config.features}
        label, split = config.label, config.split
        targets = (label.column, label.weight, label.group, label.binarize is None)
        return fingerprint(config.data, columns, targets, config.time_column, split.column, split.by)

    def outputs(self) -> list[str]:
        return [source.table.location for source in self.sources.values() if not source.table.in_catalog]


class FeatureReport(Record):
    name: str
    kind: str
    cardinality: int | None
    null_share: float
    unknown_share: float | None
    """On the validation split."""


class Prepared(Manifest):
    STAGE = "prepare"

    table: Snapshot
    features: str
    label: LabelFacts
    rows: dict[str, int]
    cutoffs: tuple[int, int] | None
    report: tuple[FeatureReport, ...]
    example: dict[str, list[Any]]
    """A few training rows, as a request."""

    @classmethod
    def settings_of(cls, config: Config) -> str:
        model = (config.model.MIN_COUNT, config.max_list_length)
        return fingerprint(Ingested.settings_of(config), config.label, config.split, config.features, model)

    def outputs(self) -> list[str]:
        return [self.table.location, self.features]


class Trained(Manifest):
    STAGE = "train"

    run: str
    features: str
    code: str | None
    example: dict[str, list[Any]]
    mlflow_run: str
    outcome: Outcome

    @classmethod
    def settings_of(cls, config: Config) -> str:
        tracked_in = (config.mlflow.tracking_uri, config.mlflow.experiment)
        return fingerprint(Prepared.settings_of(config), config.model, config.train, tracked_in)

    @property
    def weights(self) -> str:
        return f"{self.run}/{self.outcome.weights}"

    def outputs(self) -> list[str]:
        return [self.weights]


class Evaluated(Manifest):
    STAGE = "evaluate"

    split: str | None
    """`test`, or `validation` where there are no test rows."""
    metrics: dict[str, float]

    @classmethod
    def settings_of(cls, config: Config) -> str:
        return ""


class Registered(Manifest):
    STAGE = "register"

    name: str
    version: int
    mlflow_run: str

    @classmethod
    def settings_of(cls, config: Config) -> str:
        return fingerprint(config.mlflow)

    @property
    def model_uri(self) -> str:
        return f"models:/{self.name}/{self.version}"
