"""A trained recommender as the driver sees it: what its files say of it, without loading the model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import Kind, RequiredColumn, VectorColumn, history_condition
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake.inference import WorkerModel
from rec_spark.members.portfolio import PortfolioManifest, stored_portfolio
from rec_spark.members.row_blend import BLEND_FILE, RowBlend
from rec_spark.past.history import HistoryView
from rec_spark.serving.items import FILE_NAME as CATALOGUE_FILE
from rec_spark.serving.items import Catalogue, Trend
from rec_spark.serving.runtime import Runtime
from rec_spark.tasks import task_for

PREDICTOR = "rec_spark.serving.recommender:Recommender"
LIST_MAKER = "rec_spark.serving.list_maker:ListMaker"


@dataclass(frozen=True)
class StoredRecommender:
    bundle: Bundle
    config: RecommenderConfig | None = None
    """Says whose history the model reads, and of which label, if its features do not."""

    def with_folders(self, **folders: object) -> "StoredRecommender":
        """Return the model with some of its bundle's folders replaced."""
        return replace(self, bundle=self.bundle.model_copy(update=folders))

    def on_workers(self, runtime: Runtime | None = None) -> WorkerModel:
        return WorkerModel(PREDICTOR, self.bundle.model_copy(update={"state": None}), runtime or Runtime())

    def list_maker(self, runtime: Runtime | None = None) -> WorkerModel:
        """The model must have a state."""
        return WorkerModel(LIST_MAKER, self.bundle, runtime or Runtime())

    @cached_property
    def portfolio(self) -> PortfolioManifest | None:
        return stored_portfolio(self.bundle)

    @cached_property
    def row_blend(self) -> RowBlend | None:
        return (
            RowBlend.read_if_present(storage.join(self.bundle.selection, BLEND_FILE)) if self.bundle.selection else None
        )

    @property
    def has_network(self) -> bool:
        return Weights.read(storage.join(self.bundle.weights, MANIFEST)).has_network

    @cached_property
    def features(self) -> FittedFeatures:
        return FittedFeatures.read(storage.join(self.bundle.features, FILE_NAME))

    @cached_property
    def options(self) -> dict[str, Any]:
        """The `model` section that it was trained with."""
        return Weights.read(storage.join(self.bundle.weights, MANIFEST)).model

    @property
    def kind(self) -> Literal["ranking", "retrieval", "two_stage", "portfolio"]:
        if self.portfolio and self.portfolio.lists:
            return "portfolio"
        if self.features.candidates:
            return "two_stage"
        return "retrieval" if self.bundle.items else "ranking"

    @property
    def learns_from_events(self) -> bool:
        """Whether it makes lists, and has no label."""
        return self.kind != "ranking" and (self.kind != "retrieval" or not task_for(self.options["loss"]).has_label)

    @cached_property
    def retrievers(self) -> tuple["StoredRecommender", ...]:
        """The models that generate candidates for this one."""
        return tuple(map(StoredRecommender, self.bundle.retrievers))

    @cached_property
    def query_columns(self) -> list[str]:
        """The columns of a query for a list, with its id first."""
        candidates = self.features.candidates
        return [candidates.query] if candidates else self.features.columns_of_side(self.options["query"])

    @cached_property
    def item_columns(self) -> list[str]:
        """The columns of an item that can be listed, with its id first."""
        candidates = self.features.candidates
        return [candidates.item] if candidates else self.features.columns_of_side(self.options["candidate"])

    @property
    def user(self) -> str:
        return self.query_columns[0]

    @property
    def item(self) -> str:
        return self.item_columns[0]

    @cached_property
    def catalogue(self) -> Catalogue:
        return read_catalogue(str(self.bundle.items))

    @property
    def trend(self) -> Trend | None:
        return self.catalogue.trend if self.bundle.items else None

    @property
    def has_content(self) -> bool:
        """Whether a retriever can place an item by its text or its vector alone."""
        return any(each.is_words or each.length for each in self.features.ids if each.name in self.item_columns)

    @cached_property
    def history(self) -> HistoryView | None:
        if self.config is None:
            return HistoryView.of(self.features)
        return HistoryView.of(self.features, self.config.features.history, label=self.config.label.column)

    def required(self, columns: Iterable[str]) -> list[RequiredColumn]:
        """Return some of the model's input columns, each with the kind of value that it must hold."""
        features = self.features
        kinds: dict[str, Kind] = dict.fromkeys(features.list_columns, "ids")
        kinds |= {feature.name: "number" for feature in features.numeric}
        lengths = {each.name: each.length for each in features.ids if each.length and not each.pretrained}
        return [
            VectorColumn(name, "vector", "The model", lengths[name])
            if name in lengths
            else RequiredColumn(name, kinds.get(name, "id"), "The model")
            for name in dict.fromkeys(columns)
        ]

    @property
    def event_columns(self) -> list[RequiredColumn]:
        """The columns of the events from which the model's inputs, and its retrievers', are read or computed."""
        features = self.features
        computed = {*features.history_columns, *features.computed_numbers}
        names = [name for name in features.columns if name not in computed] + features.count_keys
        if self.kind == "two_stage":
            names += [self.user, self.item]
        labels = dict.fromkeys(label.column for count in features.counts for label in count.labels)
        return [
            *self.required(names),
            *(RequiredColumn(name, "optional_label", "The model") for name in labels),
            *(each for retriever in self.retrievers for each in retriever.event_columns),
        ]

    @property
    def conditions(self) -> list[RequiredColumn]:
        """The condition of the model's history, or of its retrievers', which all share it."""
        histories = [each.features.history for each in (self, *self.retrievers)]
        rules = [each.rule for each in histories if each and each.rule]
        return history_condition(next((rule.where for rule in rules if rule.where), None))


def read_catalogue(folder: str) -> Catalogue:
    return Catalogue.read(storage.join(folder, CATALOGUE_FILE))
