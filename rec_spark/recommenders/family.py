"""Recommenders, as the stages see them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.features import History
from rec_spark.config.needs import Need
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import as_text, column, require
from rec_spark.lake.inference import Loader, with_predictions
from rec_spark.lake.joins import Side
from rec_spark.lake.sources import Source
from rec_spark.recommenders.architecture import differences
from rec_spark.recommenders.catalogue import write_items
from rec_spark.recommenders.history import profiles
from rec_spark.recommenders.plan import plan
from rec_spark.recommenders.preparation import label_column, prepare, with_features
from rec_spark.recommenders.recommend import Retrieval, features_of, needs_of, side_columns
from rec_spark.recommenders.retrieval import RECOMMENDER
from rec_spark.recommenders.row_metrics import measure_rows
from rec_spark.recommenders.top_metrics import measure_top
from rec_spark.serving.runtime import SEEN, Runtime
from rec_spark.stages.family import Family, Interface
from rec_spark.stages.inputs import given_rows
from rec_spark.stages.manifests import Evaluation, Ingested, Preparation, Prepared, Trained
from rec_spark.stages.rows import Rows, Stored, split_rows
from rec_spark.terminal import show_table


class Recommenders(Family[RecommenderConfig]):
    KEY = "recommender"
    KIND = "A recommender"
    PREDICTOR = RECOMMENDER

    @property
    def learner(self) -> str:
        return "rec_spark.training." + ("retriever:Retriever" if self.config.is_implicit else "recommender:Recommender")

    def prepare(self, ingested: Ingested, *, folder: str, parent: Bundle | None) -> Preparation:
        rows, earlier = split_rows(self.context, self.config, ingested), parent.features if parent else None
        return prepare(self.context, self.config, rows, count=ingested.most_rows, folder=folder, earlier=earlier)

    def check_parent(self, parent: Bundle, ingested: Ingested) -> None:
        features = self.config.features_among(Stored(self.context, ingested).columns())
        earlier = Weights.read(storage.join(parent.weights, MANIFEST)).model
        if found := differences(earlier, features_of(parent), self.config.model, features):
            raise RecSparkError(
                f"train.init_from names a model of another architecture: {'; '.join(found)}. "
                "To start cold, run once with --set train.init_from=null."
            )

    def write_items(self, prepared: Prepared, bundle: Bundle, folder: str) -> bool:
        if prepared.catalogue is None:
            return False
        items, model = (
            self.context.resolved(prepared.catalogue).read(self.context.spark),
            Loader(RECOMMENDER, bundle, Runtime()),
        )
        write_items(
            items, side_columns(bundle, "candidate"), lambda columns: model().candidate_vectors(columns), folder
        )
        return True

    def measure(self, ingested: Ingested, prepared: Prepared, part: str, bundles: Mapping[str, Bundle]) -> Evaluation:
        # A champion may read columns that this config no longer names.
        needs = [need for bundle in bundles.values() for need in self.input_needs(bundle)]
        names = list(dict.fromkeys(need.name for need in needs))
        rows = split_rows(self.context, self.config, ingested, cutoffs=prepared.cutoffs, also=names)
        frame = self._held_out(rows, part)
        require(frame, needs, source="the data")
        if self.config.is_implicit:
            if not all(bundle.items for bundle in bundles.values()):
                raise RecSparkError("it cannot rank a catalogue")
            return measure_top(self.context, self.config, rows, part, bundles)
        label, facts = label_column(self.config, prepared.label.threshold), prepared.label
        return measure_rows(
            frame, names, bundles, label=label, facts=facts, list_key=rows.list_key, count=prepared.rows[part]
        )

    def show_examples(self, ingested: Ingested, prepared: Prepared, part: str, bundle: Bundle) -> None:
        if self.config.is_implicit:
            return
        rows, names = (
            split_rows(self.context, self.config, ingested, cutoffs=prepared.cutoffs),
            features_of(bundle).columns,
        )
        few = (
            self._held_out(rows, part)
            .limit(5)
            .withColumn("_rec_spark_label", label_column(self.config, prepared.label.threshold))
        )
        scored = _with_scores(
            few,
            {name: column(name) for name in names},
            bundle,
            Runtime(),
            [*names[:4], "_rec_spark_label"],
            "_rec_spark_score",
        )
        examples = [(*(str(value)[:24] for value in row[:-2]), f"{row[-2]:g}", row[-1]) for row in scored.collect()]
        show_table((*names[:4], "expected", "predicted"), examples)

    def interface(self, trained: Trained) -> Interface:
        bundle = self.context.bundle(trained)
        features = features_of(bundle)
        columns = features.columns
        optional = {features.history.name} if features.history else set()
        numbers = {feature.name for feature in features.numeric}
        example: dict[str, list[object]] = {
            name: [0.0, 1.0] if name in numbers else ["example-1", "example-2"]
            for name in columns
            if name not in optional
        }
        if not bundle.items:
            return Interface(columns, {None: "double"}, example, optional)
        # A request for the top items has only the query's side.
        optional |= {SEEN, *side_columns(bundle, "candidate")}
        return Interface([*columns, SEEN], {None: "double"}, example, optional, {"top": 0})

    def input_needs(self, bundle: Bundle) -> list[Need]:
        features = features_of(bundle)
        return needs_of(features, features.columns)

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        history = self.config.features.history if features_of(bundle).history else None
        known = (lambda: self._histories(history)) if history else None
        given = given_rows(self.context, source, self.input_needs(bundle), known=known)
        inputs = given.values
        if history and History.NAME not in given.own_columns:
            item = as_text(given.frame, history.column)
            inputs = inputs | {History.NAME: F.filter(column(History.NAME), lambda earlier: ~earlier.eqNullSafe(item))}
        return _with_scores(given.frame, inputs, bundle, runtime, given.own_columns, name, skip=given.unreadable)

    def retrieval(self, bundle: Bundle, runtime: Runtime) -> Retrieval:
        return Retrieval(self.context, self.config, bundle, runtime)

    def plan(self, **hardware: Any) -> str:
        return plan(self.context, self.config, **hardware)

    def _held_out(self, rows: Rows, part: str) -> DataFrame:
        return replace(rows, frame=with_features(self.config, rows.frame)).part(part)

    def _histories(self, history: History) -> Side:
        rows = Stored(self.context, self.context.last(Ingested) or self.context.result_of(Ingested)).every_row()
        users = profiles(rows, [history.by], item=history.column, time=self.config.time_column, history=history)
        return Side("the ingested rows", users.drop(SEEN), [history.by])


def _with_scores(
    frame: DataFrame,
    inputs: dict[str, Column],
    bundle: Bundle,
    runtime: Runtime,
    keep: list[str],
    name: str,
    *,
    skip: Column | None = None,
) -> DataFrame:
    model, added = Loader(RECOMMENDER, bundle, runtime), [StructField(name, DoubleType())]
    return with_predictions(frame, inputs, lambda columns: [model().scores(columns)], keep=keep, added=added, skip=skip)
