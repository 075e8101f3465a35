"""The `mlflow` section."""

from typing import Any

from pydantic import SerializerFunctionWrapHandler, field_serializer, field_validator

from rec_spark.config.section import Section


class Gate(Section):
    """A new version gets the alias unless it is clearly worse than the version that holds it, or than the trivial
    baseline if none holds it. `mlflow.gate: false` turns the gate off."""

    metric: str | None = None
    """The metric to compare, which must be one that `evaluate` reports. The default is the first that it reports."""
    min_delta: float | None = None
    """The margin by which the new version must be better than the champion. A negative margin lets it be that much
    worse. By default it may be worse by no more than the noise."""
    no_label_worse: bool = False
    """With `labels`, also require that no label's log loss or RMSE is worse than the champion's."""


class Mlflow(Section):
    """This section says where runs are tracked and models are registered."""

    tracking_uri: str | None = None
    """The MLflow tracking URI. The default is the URI that MLflow is already configured with, or else a SQLite database
    in the workspace."""
    registry_uri: str | None = None
    """The URI of the model registry. The default is the registry that MLflow is already configured with, or else
    the tracking server's own, which is Unity Catalog on Databricks."""
    experiment: str | None = None
    """The name of the MLflow experiment. The default is `name`, or `/Shared/<name>` on Databricks."""
    model_name: str | None = None
    """The name of the registered model. The default is `name`. Unity Catalog needs the form `catalog.schema.model`."""
    alias: str = "champion"
    """The alias that `register` moves to the new version, and that inference uses."""
    gate: Gate | None = Gate()
    """The condition that a new version must meet to get the alias. With `false`, every new version gets it."""

    @field_validator("gate", mode="before")
    @classmethod
    def _read_switch(cls, gate: Any) -> Any:
        if gate is False:
            return None
        # A section whose every line is commented out reads as null.
        return {} if gate is True or gate is None else gate

    @field_serializer("gate", mode="wrap")
    def _write_switch(self, gate: Gate | None, write: SerializerFunctionWrapHandler) -> Any:
        return False if gate is None else write(gate)

    @field_validator("alias")
    @classmethod
    def _check_alias(cls, alias: str) -> str:
        looks_like_version = alias[:1] in "vV" and alias[1:].isdigit()
        if alias.lower() == "latest" or looks_like_version or not alias.replace("-", "_").isidentifier():
            raise ValueError(f"MLflow refuses the alias {alias!r}. Use a word such as champion, and not latest or v1")
        return alias
