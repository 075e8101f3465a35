"""A whole config, and the rules that span its sections."""

from typing import Annotated, Self

from pydantic import BeforeValidator, SerializeAsAny, field_validator, model_validator

from rec_spark.config.data import Data, Label, Split
from rec_spark.config.features import Features, is_glob
from rec_spark.config.model import ModelOptions, parse_options
from rec_spark.config.section import Section
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError, listing, suggestion

ROW_METRICS = ("log_loss", "auroc")
LIST_METRICS = ("ndcg_at_10", "ndcg_at_1", "ndcg_at_5", "ndcg_at_20", "mrr", "map", "grouped_auc")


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

    @field_validator("alias")
    @classmethod
    def _usable_alias(cls, alias: str) -> str:
        reserved = alias.lower() == "latest" or (alias[:1] in "vV" and alias[1:].isdigit())
        if reserved or not alias.replace("-", "_").isidentifier():
            raise ValueError(f"MLflow refuses the alias {alias!r}. Use a word such as champion, and not latest or v1")
        return alias


class Config(Section):
    """One pipeline, from its source to its registered model."""

    name: str
    """Names the pipeline's folder, its experiment and its registered model."""
    workspace: str = "work"
    """A folder, a volume or an object store URL that the driver and the executors all reach."""
    data: Data = Data()
    label: Label
    split: Split = Split()
    features: Features
    model: Annotated[SerializeAsAny[ModelOptions], BeforeValidator(parse_options)]
    train: Train = Train()
    mlflow: Mlflow = Mlflow()

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str) -> str:
        if not name[:1].isalnum() or not all(letter.isalnum() or letter in "_-." for letter in name):
            raise ValueError(f"{name!r} must start with a letter or digit, and hold only those, '_', '-' and '.'")
        return name

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.loss != "bce" and not self.label.group:
            raise ValueError(f"model.loss is {self.model.loss}, which ranks lists. Set label.group to form them")
        if self.monitor not in self.metric_names:
            raise ValueError(f"train.monitor is {self.monitor!r}, but the metrics are {listing(self.metric_names)}")
        sources = [name for entry in self.features.entries for name in entry.sources]
        if self.label.column in sources:
            raise ValueError(f"{self.label.column!r} is the label, so it cannot be a feature too")
        if not any(map(is_glob, sources)):
            self.features_among([])
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        return LIST_METRICS if self.label.group else ROW_METRICS

    @property
    def monitor(self) -> str:
        return (self.train.monitor or self.metric_names[0]).replace("@", "_at_")

    @property
    def time_column(self) -> str | None:
        return self.data.time or ("timestamp" if self.split.method in ("time", "last_n") else None)

    @property
    def max_list_length(self) -> int:
        # The pairwise loss holds the square of a list's length.
        return self.label.max_list_length or (2_000 if self.model.loss == "pairwise" else 10_000)

    def features_among(self, columns: list[str]) -> Features:
        """The features of a source with these columns, checked against the keys that name them."""
        label = self.label
        reserved = (label.column, label.weight, label.group, self.time_column, self.split.column)
        features = self.features.expanded([name for name in columns if name not in reserved])
        names = [entry.name for entry in features.entries]
        named = {f"model.{key}": chosen for key, chosen in self.model.named_features().items()}
        if isinstance(self.train.sharding, dict):
            named["train.sharding"] = tuple(self.train.sharding)
        for key, chosen in named.items():
            for name in chosen:
                if name not in names:
                    raise RecSparkError(
                        f"{key} names {name!r}, but the features are {listing(names)}.{suggestion(name, names)}"
                    )
        used = self.model.used_features(names)
        if unused := [name for name in names if name not in used]:
            raise RecSparkError(
                f"features names {listing(unused)}, which the model would not read. "
                f"Add to model.{' or model.'.join(self.model.named_features())}, or remove."
            )
        return features
