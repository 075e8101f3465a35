"""A recommender's config, and the rules that span its sections."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveInt, SerializeAsAny, model_validator

from rec_spark.config.columns import Kind, RequiredColumn, is_glob
from rec_spark.config.features import Features
from rec_spark.config.model import ModelOptions, parse_options
from rec_spark.config.root import ONLY_MODEL, LabelledConfig, Variant
from rec_spark.config.section import Section
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.metrics.definitions import Metric
from rec_spark.tasks import IMPLICIT_FEEDBACK_LOSS, task_for
from rec_spark.tasks.task import Task

_KINDS: dict[str, Kind] = {"categorical": "id", "crosses": "id", "multi_hot": "ids", "numeric": "number"}


class Evaluate(Section):
    """How a model trained with `softmax` is measured."""

    top: PositiveInt = 10
    """The k of Recall@k and NDCG@k."""
    als: bool = False
    """Also train and measure Spark's implicit ALS, on the same split and at the same width."""


class RecommenderConfig(LabelledConfig):
    """A pipeline that trains a recommender."""

    FAMILY = "recommender"
    FAMILY_NAME = "A recommender"

    features: Features
    model: Annotated[SerializeAsAny[ModelOptions], BeforeValidator(parse_options)]
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="before")
    @classmethod
    def _implicit_feedback(cls, given: Any) -> Any:
        label, model = given.get("label", {}), given.get("model")
        if isinstance(label, dict) and not label.get("column") and isinstance(model, dict):
            return given | {"model": {"loss": IMPLICIT_FEEDBACK_LOSS} | model}
        return given

    @model_validator(mode="after")
    def _resolve_train_defaults(self) -> Self:
        self._resolve("train", self.train.with_defaults(self.model.train_defaults()))
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        label, task = self.label, self.task
        if not label.column and (task.has_label or self.model.retrieval_sides() is None):
            raise ValueError(
                "label.column is missing. Only a two_tower model, or another retriever, with `loss: softmax` does "
                "without one"
            )
        if not task.has_label and (label.column or label.group or label.binarize is not None):
            raise ValueError(
                f"under `loss: {self.model.loss}` every row is a positive, so `label` takes only `weight`. "
                "Choose the rows with data.where, such as `rating >= 4`"
            )
        if task.has_lists and not label.group:
            raise ValueError(f"model.loss is {self.model.loss}, which ranks lists. Set label.group to form them")
        sources = [name for entry in self.features.entries for name in entry.sources]
        if label.column in sources:
            raise ValueError(f"{label.column!r} is the label, so it cannot be a feature too")
        if self.time_column in sources:
            raise ValueError(f"{self.time_column!r} is the rows' time, so it cannot be a feature too. Copy the column")
        if not any(map(is_glob, sources)):
            self.features_among([])
        return self

    @property
    def task(self) -> Task:
        return task_for(self.model.loss, has_lists=bool(self.label.group))

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        return self.task.validation_metrics

    @property
    def evaluation_metrics(self) -> tuple[Metric, ...]:
        return self.task.evaluation_metrics(self.evaluate.top)

    @property
    def time_column(self) -> str | None:
        return super().time_column or ("timestamp" if self.features.history else None)

    @property
    def max_list_length(self) -> int:
        return self.label.max_list_length or self.task.max_list_length

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        features, label = self.features if columns is None else self.features_among(columns), self.label
        label_kind: Kind = "label" if label.binarize is not None else self.task.label_kind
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
        model = (self.model.MIN_COUNT, self.max_list_length, self.model.retrieval_sides())
        return self.label, self.split, self.features, model, self.train.init_from

    def variants(self) -> dict[str, Variant]:
        return {ONLY_MODEL: Variant(self.model.model_dump(mode="json"), self.train)}

    @property
    def splits_within_lists(self) -> bool:
        # With whole lists held out, the model would be measured only on ids that it has never seen.
        features = self.features
        id_columns = [name for entry in features.categorical + features.crosses for name in entry.sources]
        return self.label.group in [*id_columns, features.history and features.history.by] and bool(self.label.group)

    def user_column(self, columns: list[str], *, is_format_1: bool = False) -> str | None:
        ids = [entry.name for entry in self.features_among(columns).categorical]
        sides = self.model.retrieval_sides()
        if sides and sides.query[0] in ids and not is_format_1:
            ids = [sides.query[0]]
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
        if not self.task.has_label and not self.retrieves(features):
            raise RecSparkError(
                "Under `loss: softmax`, the first feature of model.query and of model.candidate is its id, and must "
                "be categorical. No column can be on both sides, and the history belongs to the query."
            )
        return features

    def retrieves(self, features: Features) -> bool:
        """Whether the model can rank a whole catalogue for a query."""
        sides = self.model.retrieval_sides()
        if sides is None:
            return False
        query, candidate = sides
        sources = {entry.name: set(entry.sources) for entry in features.entries}
        read = [set().union(*(sources.get(name, ()) for name in side)) for side in (query, candidate)]
        has_ids = {query[0], candidate[0]} <= {entry.name for entry in features.categorical}
        return has_ids and not read[0] & read[1] and set(candidate) <= set(sources)
