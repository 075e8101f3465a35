"""A recommender's config, and the rules that span its sections."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveInt, SerializeAsAny, model_validator

from rec_spark.config.columns import Kind, RequiredColumn, is_glob
from rec_spark.config.features import Features
from rec_spark.config.model import ModelOptions, TwoTowerOptions, parse_options
from rec_spark.config.root import ONLY_MODEL, LabelledConfig, Variant
from rec_spark.config.section import Section
from rec_spark.errors import RecSparkError, listing, suggestion

ROW_METRICS = ("log_loss", "auroc")
LIST_METRICS = ("ndcg_at_10", "ndcg_at_1", "ndcg_at_5", "ndcg_at_20", "mrr", "map", "grouped_auc")
_KINDS: dict[str, Kind] = {"categorical": "id", "crosses": "id", "multi_hot": "ids", "numeric": "number"}


class Evaluate(Section):
    """How a model trained with `softmax` is measured."""

    top: PositiveInt = 10
    """The k of Recall@k and NDCG@k."""
    als: bool = False
    """Also train and measure Spark's implicit ALS, on the same split and at the same width."""


class RecommenderConfig(LabelledConfig):
    """A pipeline that trains a recommender."""

    FAMILY = "rec_spark.recommenders.family:Recommenders"

    features: Features
    model: Annotated[SerializeAsAny[ModelOptions], BeforeValidator(parse_options)]
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="before")
    @classmethod
    def _implicit_feedback(cls, given: Any) -> Any:
        label, model = given.get("label", {}), given.get("model")
        if isinstance(label, dict) and not label.get("column") and isinstance(model, dict):
            return given | {"model": {"loss": "softmax"} | model}
        return given

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        label, loss = self.label, self.model.loss
        if not label.column and not (loss == "softmax" and isinstance(self.model, TwoTowerOptions)):
            raise ValueError("label.column is missing. Only a two_tower model with `loss: softmax` does without one")
        if loss == "softmax" and (label.column or label.group or label.binarize is not None):
            raise ValueError(
                "under `loss: softmax` every row is a positive, so `label` takes only `weight`. "
                "Choose the rows with data.where, such as `rating >= 4`"
            )
        if loss not in ("bce", "softmax") and not label.group:
            raise ValueError(f"model.loss is {loss}, which ranks lists. Set label.group to form them")
        sources = [name for entry in self.features.entries for name in entry.sources]
        if label.column in sources:
            raise ValueError(f"{label.column!r} is the label, so it cannot be a feature too")
        if self.time_column in sources:
            raise ValueError(f"{self.time_column!r} is the rows' time, so it cannot be a feature too. Copy the column")
        if not any(map(is_glob, sources)):
            self.features_among([])
        return self

    @property
    def is_implicit(self) -> bool:
        return self.model.loss == "softmax"

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("softmax_loss",) if self.is_implicit else LIST_METRICS if self.label.group else ROW_METRICS

    @property
    def evaluation_metrics(self) -> tuple[str, ...]:
        top = self.evaluate.top
        return (
            (f"ndcg_at_{top}", f"recall_at_{top}", "mrr", "coverage") if self.is_implicit else self.validation_metrics
        )

    @property
    def time_column(self) -> str | None:
        return super().time_column or ("timestamp" if self.features.history else None)

    @property
    def max_list_length(self) -> int:
        # The pairwise loss holds the square of a list's length.
        return self.label.max_list_length or (2_000 if self.model.loss == "pairwise" else 10_000)

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        features, label = self.features if columns is None else self.features_among(columns), self.label
        label_kind: Kind = "label" if label.binarize is not None else "amount" if label.group else "binary"
        required_columns = self.required_target_columns(label_kind, main=main)
        for key, kind in _KINDS.items():
            required_columns += [
                RequiredColumn(name, kind, f"features.{key}")
                for entry in getattr(features, key)
                for name in entry.sources
            ]
        if features.history:
            required_columns += [RequiredColumn(features.history.by, "id", "features.history.by")]
            required_columns += [RequiredColumn(str(self.time_column), "time", "data.time")] * (not main)
        return required_columns

    def preparation(self) -> object:
        sides = (self.model.query, self.model.candidate) if isinstance(self.model, TwoTowerOptions) else None
        model = (self.model.MIN_COUNT, self.max_list_length, sides)
        return self.label, self.split, self.features, model, self.train.init_from

    def variants(self) -> dict[str, Variant]:
        defaults = {
            key: own for key, own in self.model.train_defaults().items() if key not in self.train.model_fields_set
        }
        return {ONLY_MODEL: Variant(self.model.model_dump(mode="json"), self.train.model_copy(update=defaults))}

    @property
    def splits_within_lists(self) -> bool:
        # With whole lists held out, the model would be measured only on ids that it has never seen.
        features = self.features
        id_columns = [name for entry in features.categorical + features.crosses for name in entry.sources]
        return self.label.group in [*id_columns, features.history and features.history.by] and bool(self.label.group)

    def user_column(self, columns: list[str], *, is_format_1: bool = False) -> str | None:
        ids = [entry.name for entry in self.features_among(columns).categorical]
        if isinstance(self.model, TwoTowerOptions) and self.model.query[0] in ids and not is_format_1:
            ids = [self.model.query[0]]
        return self.split.by or next(iter(ids), None)

    def as_stored(self, settings: dict[str, Any]) -> Self:
        # A class of the user's own may have been edited or removed since, and rows do not depend on it.
        model = {key: value for key, value in settings["model"].items() if key in ("loss", "query", "candidate")}
        model["type"] = "two_tower" if {"query", "candidate"} <= set(model) else "dlrm"
        if model["type"] == "dlrm":
            model = {key: value for key, value in model.items() if key in ("type", "loss")}
        return super().as_stored(settings | {"model": model})

    def features_among(self, columns: list[str]) -> Features:
        """The features of a source with these columns, checked against the keys that name them."""
        label = self.label
        reserved = (label.column, label.weight, label.group, self.time_column, self.split.column)
        free = [name for name in columns if name not in reserved and not name.startswith("_rec_spark")]
        features = self.features.expanded(free)
        names = features.names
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
        if self.is_implicit and not self.retrieves(features):
            raise RecSparkError(
                "Under `loss: softmax`, the first feature of model.query and of model.candidate is its id, and must "
                "be categorical. No column can be on both sides, and the history belongs to the query."
            )
        return features

    def retrieves(self, features: Features) -> bool:
        """Whether the model can rank a whole catalogue for a query."""
        if not isinstance(self.model, TwoTowerOptions):
            return False
        query, candidate = self.model.query, self.model.candidate
        sources = {entry.name: set(entry.sources) for entry in features.entries}
        read = [set().union(*(sources.get(name, ()) for name in side)) for side in (query, candidate)]
        has_ids = {query[0], candidate[0]} <= {entry.name for entry in features.categorical}
        return has_ids and not read[0] & read[1] and set(candidate) <= set(sources)
