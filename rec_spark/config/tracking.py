"""The `mlflow` section."""

from pydantic import field_validator

from rec_spark.config.section import Section


class Gate(Section):
    """A new version gets the alias only if it beats the version that has it, or the baseline if none has."""

    metric: str | None = None
    """One of the metrics that `evaluate` gives. By default its first."""
    min_delta: float = 0.0
    """By how much the new version must be better. Below zero, it may be that much worse."""


class Mlflow(Section):
    """Where runs are tracked and models are registered."""

    tracking_uri: str | None = None
    """By default the one that MLflow is already set to, or else SQLite in the workspace."""
    registry_uri: str | None = None
    """By default the tracking server's own registry, which on Databricks is Unity Catalog."""
    experiment: str | None = None
    """By default `name`, or `/Shared/<name>` on Databricks."""
    model_name: str | None = None
    """By default `name`. Unity Catalog needs `catalog.schema.model`."""
    alias: str = "champion"
    """The alias that `register` moves to the new version, and that inference uses."""
    gate: Gate | None = None
    """By default every new version gets the alias."""

    @field_validator("alias")
    @classmethod
    def _usable_alias(cls, alias: str) -> str:
        reserved = alias.lower() == "latest" or (alias[:1] in "vV" and alias[1:].isdigit())
        if reserved or not alias.replace("-", "_").isidentifier():
            raise ValueError(f"MLflow refuses the alias {alias!r}. Use a word such as champion, and not latest or v1")
        return alias
