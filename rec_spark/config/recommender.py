"""A recommender's config, and the rules that span its sections."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from rec_spark.config.columns import Kind, RequiredColumn, VectorColumn, history_condition, is_glob
from rec_spark.config.features import Features
from rec_spark.config.model import BUILT_IN, ModelOptions, RetrieverOptions, TwoTowerOptions, parse_options
from rec_spark.config.root import DEFAULT_TIME_COLUMN, ONLY_MODEL, LabelledConfig, Variant
from rec_spark.config.section import Section, as_list
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.metrics.definitions import Metric
from rec_spark.records import added
from rec_spark.tasks import IMPLICIT_FEEDBACK_LOSS, task_for
from rec_spark.tasks.task import Task

_FEATURE_KINDS: dict[str, Kind] = {
    "categorical": "id",
    "crosses": "id",
    "multi_hot": "ids",
    "numeric": "number",
    "text": "text",
}


Cutoff = Annotated[int, Field(gt=0, le=10_000)]


class Evaluate(Section):
    """How a recommender is measured."""

    top: Cutoff | Annotated[tuple[Cutoff, ...], Field(min_length=1)] = 10
    """For implicit feedback, the k of NDCG@k and Recall@k, or a list of several. The gate uses the first. If this is
    not set, k is 10, 20 and 50."""
    by: Annotated[tuple[str, ...], BeforeValidator(as_list)] = added((), in_format=2)
    """Columns by which the metrics are broken down. Each column's 20 most frequent values are shown apart."""
    als: bool = False
    """For implicit feedback, whether to train and measure Spark's ALS too. If this is not set, it
    is done for up to two million training rows."""

    @property
    def cutoffs(self) -> tuple[int, ...]:
        if "top" not in self.model_fields_set:
            return (10, 20, 50)
        return (self.top,) if isinstance(self.top, int) else tuple(dict.fromkeys(self.top))


class RecommenderConfig(LabelledConfig):
    """A pipeline that trains a recommender."""

    FAMILY = "recommender"
    FAMILY_NAME = "A recommender"

    features: Features
    model: Annotated[SerializeAsAny[ModelOptions], BeforeValidator(parse_options)]
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="before")
    @classmethod
    def _default_loss_without_label(cls, settings: Any) -> Any:
        label = settings.get("label", {})
        model = settings.get("model")
        if isinstance(label, dict) and not label.get("column") and isinstance(model, dict):
            return settings | {"model": {"loss": IMPLICIT_FEEDBACK_LOSS} | model}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _default_candidate_of_sequence_model(cls, settings: Any) -> Any:
        model, features = settings.get("model"), settings.get("features")
        if not isinstance(model, dict) or not isinstance(features, dict):
            return settings
        options_class, _ = BUILT_IN.get(str(model.get("type")), (ModelOptions, ""))
        if options_class.ATTENDS_TO_HISTORY and not features.get("history"):
            raise ValueError(f"{model['type']} needs features.history, such as {{column: itemId, by: userId}}")
        if options_class.IS_SEQUENTIAL and isinstance(features["history"], dict):
            return settings | {"model": {"candidate": [features["history"].get("column")]} | model}
        return settings

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        if isinstance(self.model, TwoTowerOptions) and self.has_item_content and not self.task.has_label:
            self._resolve("model", self.model.with_defaults(self.model.CONTENT_DEFAULTS))
        self._resolve("train", self.train.with_defaults(self.model.train_defaults()))
        return self

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        label = self.label
        task = self.task
        history = self.features.history
        sources = [name for entry in self.features.entries for name in entry.sources]
        if self.model.IS_SEQUENTIAL and (label.weight or not history or len(sources) > 1 + len(history.attributes)):
            raise ValueError(
                f"{self.model.type} takes no label.weight, and no feature but the item and features.history.attributes"
            )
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
        if self.recency not in ("auto", "none") and (task.has_label or not self.time_column):
            raise ValueError("a half-life in model.recency needs data.time, and implicit feedback with no label")
        if task.has_lists and not label.group:
            raise ValueError(f"model.loss is {self.model.loss}, which ranks lists. Set label.group to form them")
        if label.column in sources:
            raise ValueError(f"{label.column!r} is the label, so it cannot be a feature too")
        if self.time_column in sources:
            raise ValueError(f"{self.time_column!r} is the rows' time, so it cannot be a feature too. Copy the column")
        if not any(map(is_glob, sources)):
            # With no globs to match, the features can be checked before any source is opened.
            self.features_among([])
        return self

    @property
    def task(self) -> Task:
        return task_for(self.model.loss, has_lists=bool(self.label.group), is_sequential=self.model.IS_SEQUENTIAL)

    @property
    def recency(self) -> str:
        return self.model.recency if isinstance(self.model, RetrieverOptions) else "auto"

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        return self.task.validation_metrics

    @property
    def evaluation_metrics(self) -> tuple[Metric, ...]:
        return self.task.evaluation_metrics(self.evaluate.cutoffs)

    @property
    def time_column(self) -> str | None:
        if self.features.history:
            return super().time_column or DEFAULT_TIME_COLUMN
        return super().time_column

    @property
    def conditions(self) -> list[RequiredColumn]:
        return history_condition(self.features.history.where if self.features.history else None)

    @property
    def has_item_content(self) -> bool:
        """Whether a retriever can place an item by its text or its vector alone."""
        sides = self.model.retrieval_sides()
        return sides is not None and not set(sides.candidate).isdisjoint(self.features.content_names)

    @property
    def keeps_source_order(self) -> bool:
        return self.model.IS_SEQUENTIAL

    @property
    def max_list_length(self) -> int:
        return self.label.max_list_length or self.task.max_list_length

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        features = self.features if columns is None else self.features_among(columns)
        label_kind: Kind = "label" if self.label.binarize is not None else self.task.label_kind
        required_columns = self.required_target_columns(label_kind, main=main)
        for key, kind in _FEATURE_KINDS.items():
            required_columns += [
                RequiredColumn(name, kind, f"features.{key}")
                for entry in getattr(features, key)
                for name in entry.sources
            ]
        for entry in features.vector:
            required_columns += [
                VectorColumn(name, "vector", "features.vector", entry.length) for name in entry.sources
            ]
        if features.history:
            required_columns.append(RequiredColumn(features.history.by, "id", "features.history.by"))
            # The main source's time column is already among its target columns.
            if not main:
                required_columns.append(RequiredColumn(str(self.time_column), "time", "data.time"))
        return required_columns

    def preparation(self) -> object:
        model = (self.model.MIN_COUNT, self.max_list_length, self.model.retrieval_sides())
        settings: tuple[object, ...] = (self.label, self.split, self.features, model, self.train.init_from)
        if self.model.ATTENDS_TO_HISTORY:
            settings = (*settings, {"is_sequential": self.model.IS_SEQUENTIAL})
        return settings if self.recency == "auto" else (*settings, self.recency)

    def variants(self) -> dict[str, Variant]:
        return {ONLY_MODEL: Variant(self.model.model_dump(mode="json"), self.train)}

    @property
    def splits_within_lists(self) -> bool:
        # If the group is also an id that the model learns, holding out whole lists would leave only unseen ids to
        # evaluate the model on.
        if not self.label.group:
            return False
        features = self.features
        id_columns = [name for entry in features.categorical + features.crosses for name in entry.sources]
        if features.history:
            id_columns.append(features.history.by)
        return self.label.group in id_columns

    def user_column(self, columns: list[str], *, is_format_1: bool = False) -> str | None:
        categorical = [entry.name for entry in self.features_among(columns).categorical]
        if self.split.by:
            return self.split.by
        if self.model.IS_SEQUENTIAL and self.features.history:
            return self.features.history.by
        sides = self.model.retrieval_sides()
        if sides and sides.query[0] in categorical and not is_format_1:
            return sides.query[0]
        return categorical[0] if categorical else None

    def user_and_item(self, columns: list[str]) -> tuple[str | None, str | None]:
        """Return the columns that most likely hold the user and the item. By default they are the first two ids."""
        features = self.features_among(columns)
        ids = [entry.name for entry in features.categorical]
        sides = self.model.retrieval_sides()
        if sides and self.can_retrieve(features) and not self.model.IS_SEQUENTIAL:
            return sides.query[0], sides.candidate[0]
        if features.history:
            return features.history.by, features.history.column
        user = self.user_column(columns)
        return user, next((name for name in ids if name != user), None)

    def as_stored(self, settings: dict[str, Any]) -> Self:
        # A user's own class may have been edited or removed since. The rows do not depend on it, so a built-in type
        # stands in for it.
        stored_model = settings["model"]
        if stored_model["type"] in BUILT_IN and BUILT_IN[stored_model["type"]][0].IS_SEQUENTIAL:
            model = {"type": stored_model["type"]}
        elif "query" in stored_model and "candidate" in stored_model:
            model = {"type": "two_tower", "query": stored_model["query"], "candidate": stored_model["candidate"]}
        else:
            model = {"type": "dlrm"}
        if "loss" in stored_model:
            model["loss"] = stored_model["loss"]
        return super().as_stored(settings | {"model": model})

    def features_among(self, columns: list[str]) -> Features:
        """Expand the features' globs against a source's columns, and check the keys that refer to features."""
        label = self.label
        reserved = (label.column, label.weight, label.group, self.time_column, self.split.column)
        available = [name for name in columns if name not in reserved and not name.startswith("_rec_spark")]
        features = self.features.expanded(available)
        self._check_named_features_exist(features.names)
        self._check_features_are_used(features.names)
        if not self.task.has_label and not self.can_retrieve(features):
            raise RecSparkError(
                "Under `loss: softmax`, the first feature of model.query and of model.candidate is its id, and must "
                "be categorical. No column can be on both sides, and the history belongs to the query."
            )
        return features

    def can_retrieve(self, features: Features) -> bool:
        """Return whether the model can rank a whole catalogue for a query."""
        sides = self.model.retrieval_sides()
        if sides is None:
            return False
        columns_by_feature = {entry.name: entry.sources for entry in features.entries}

        def columns_of(side: tuple[str, ...]) -> set[str]:
            return {column for name in side for column in columns_by_feature.get(name, ())}

        categorical = {entry.name for entry in features.categorical}
        has_query_id = self.model.IS_SEQUENTIAL or sides.query[0] in categorical
        sides_start_with_ids = has_query_id and sides.candidate[0] in categorical
        sides_are_disjoint = columns_of(sides.query).isdisjoint(columns_of(sides.candidate))
        # The history is the only feature that has no entry.
        candidate_has_no_history = all(name in columns_by_feature for name in sides.candidate)
        return sides_start_with_ids and sides_are_disjoint and candidate_has_no_history

    def _check_named_features_exist(self, names: list[str]) -> None:
        names_by_key = {f"model.{key}": named for key, named in self.model.named_features().items()}
        if isinstance(self.train.sharding, dict):
            names_by_key["train.sharding"] = tuple(self.train.sharding)
        for key, named in names_by_key.items():
            for name in named:
                if name not in names:
                    raise RecSparkError(
                        f"{key} names {name!r}, but the features are {listing(names)}.{suggestion(name, names)}"
                    )

    def _check_features_are_used(self, names: list[str]) -> None:
        used = self.model.used_features(names)
        if unused := [name for name in names if name not in used]:
            raise RecSparkError(
                f"features names {listing(unused)}, which the model would not read. "
                f"Add to model.{' or model.'.join(self.model.named_features())}, or remove."
            )
