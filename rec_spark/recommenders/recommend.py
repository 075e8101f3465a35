"""`recommend` and `vectors`: a two-tower model over every user."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import inference_input, open_input, production_rows
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.recommenders.catalogue import SHARE, write_items
from rec_spark.recommenders.history import user_profiles
from rec_spark.recommenders.top_k import RECOMMENDER, faiss_index, read_catalogue, top_k_frame
from rec_spark.serving.items import ItemShard
from rec_spark.serving.runtime import SEEN, Runtime, check_top
from rec_spark.sources.parsing import require
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest, new_id


def features_of(bundle: Bundle) -> FittedFeatures:
    return FittedFeatures.read(storage.join(bundle.features, FILE_NAME))


def required_for(features: FittedFeatures, columns: list[str]) -> list[RequiredColumn]:
    numbers, lists = [feature.name for feature in features.numeric], features.list_columns
    return [
        RequiredColumn(own, "number" if own in numbers else "ids" if own in lists else "id", "The model")
        for own in columns
    ]


def side_columns(bundle: Bundle, side: str) -> list[str]:
    """The raw columns of a two-tower model's `query` or `candidate`, with its id first."""
    return features_of(bundle).columns_of(Weights.read(storage.join(bundle.weights, MANIFEST)).model[side])


@dataclass
class Retrieval:
    context: Context
    config: RecommenderConfig
    bundle: Bundle
    runtime: Runtime

    def __post_init__(self) -> None:
        if not self.bundle.items:
            raise RecSparkError(
                "Only a two-tower model can rank a catalogue. Each of its sides must start with a categorical id, and "
                "they must share no column."
            )
        self.query, self.candidate = (side_columns(self.bundle, side) for side in ("query", "candidate"))

    def recommend(
        self,
        top: int,
        *,
        queries: "str | DataFrame | None",
        candidates: "str | DataFrame | None",
        keep_seen: bool,
        index: str,
    ) -> DataFrame:
        check_top(top)
        if index not in ("exact", "faiss"):
            raise RecSparkError(f"The index is exact or faiss, and not {index!r}.")
        bundle = self.bundle if candidates is None else self._among(candidates)
        model, approximate = WorkerModel(RECOMMENDER, bundle, self.runtime), None
        users = self._users(queries, with_seen=not keep_seen)
        if index == "faiss":
            approximate, recall = faiss_index(users, model, top=top)
            say(f"With {approximate.probes} probes, FAISS keeps {recall:.1%} of the exact top {top} on a sample.")
            run = self.context.tracking.start_run({"top": top, "probes": approximate.probes}, name="recommend")
            with self.context.tracking.running(run):
                self.context.tracking.log_values(run, {"index/recall": recall})
        return top_k_frame(
            users,
            lambda columns: model().best_items(columns, top, approximate=approximate),
            read_catalogue(str(bundle.items)),
            top=top,
            keep=self.query[:1],
        )

    def query_vectors(self, queries: "str | DataFrame | None") -> DataFrame:
        users, model = self._users(queries, with_seen=False), WorkerModel(RECOMMENDER, self.bundle, self.runtime)
        return with_predictions(
            users,
            {name: column(name) for name in users.columns},
            lambda columns: [_lists(model().query_vectors(columns))],
            keep=self.query[:1],
            added=[StructField("vector", ArrayType(FloatType()))],
        )

    def candidate_vectors(self, candidates: "str | DataFrame | None") -> DataFrame:
        folder = str((self.bundle if candidates is None else self._among(candidates)).items)
        catalogue = read_catalogue(folder)

        def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for place in (place for batch in batches for place in batch["id"].to_pylist()):
                part = ItemShard(storage.local_copy(folder), catalogue.parts[place])
                yield pa.record_batch([part.ids, _lists(part.vectors)], ["item", "vector"])

        parts = self.context.spark.range(len(catalogue.parts), numPartitions=len(catalogue.parts))
        return parts.mapInArrow(read, f"item {catalogue.id_type}, vector array<float>").toDF(catalogue.column, "vector")

    @cached_property
    def _known_users(self) -> DataFrame:
        """From all the ingested rows, held-out ones included."""
        history = self.config.features.history if features_of(self.bundle).history else None
        required_columns = required_for(
            features_of(self.bundle), [name for name in self.query if not history or name != history.NAME]
        )
        rows = production_rows(self.context, required_columns)
        require(rows, required_columns, source="data.source")
        return user_profiles(rows, self.query, item=self.candidate[0], time=self.config.time_column, history=history)

    def _users(self, queries: "str | DataFrame | None", *, with_seen: bool) -> DataFrame:
        required_columns = (
            required_for(features_of(self.bundle), self.query) + [RequiredColumn(SEEN, "ids", "recommend")] * with_seen
        )
        if queries is None:
            return self._known_users.select(*map(column, names_of(required_columns)))
        return self._given(
            queries, required_columns, lambda: SideTable("the ingested rows", self._known_users, self.query[:1])
        )

    def _among(self, candidates: "str | DataFrame") -> Bundle:
        """The model, with these items for its catalogue."""
        prepared = self.context.last(PrepareManifest) or self.context.result_of(PrepareManifest)
        catalogue = prepared.production_catalogue or prepared.catalogue
        if catalogue is None:
            raise RecSparkError(
                "--candidates needs the catalogue that `rec-spark prepare` makes for a two-tower model."
            )
        known = SideTable(
            "the catalogue", self.context.resolved(catalogue).read(self.context.spark), self.candidate[:1]
        )
        items = self._given(candidates, required_for(features_of(self.bundle), self.candidate), lambda: known)
        items = known.joined_to(items.where(column(self.candidate[0]).isNotNull()), [SHARE])
        folder, model = (
            self.context.path("scratch", new_id(), "items"),
            WorkerModel(RECOMMENDER, self.bundle, self.runtime),
        )
        write_items(items, self.candidate, lambda columns: model().candidate_vectors(columns), folder)
        return self.bundle.model_copy(update={"items": folder})

    def _given(
        self, rows: "str | DataFrame", required_columns: list[RequiredColumn], known: Callable[[], SideTable]
    ) -> DataFrame:
        """One row for each id of a source, with the features that it lacks filled in."""
        given = inference_input(
            self.context, open_input(self.context, rows, required_columns), required_columns, known=known
        ).typed()
        return given.dropDuplicates(given.columns[:1])


def _lists(vectors: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32), vectors.ravel())
