"""The commands `recommend`, `similar` and `vectors`, which apply a retriever to every user or item."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import (
    current_side_tables,
    inference_input,
    known_by_id,
    open_input,
    production_rows,
)
from rec_spark.datasets.ingested import union
from rec_spark.datasets.weights import row_weight
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.lake.parquet import materialized
from rec_spark.past.events import Events, cutoff_before
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.catalogue import with_items, with_trend_as_of
from rec_spark.recommenders.known import Known
from rec_spark.recommenders.query_lists import KEEPS_SEEN, LISTS, read_queries
from rec_spark.recommenders.rule_columns import with_rule_columns
from rec_spark.recommenders.stored_model import (
    features_of,
    has_content,
    history_of,
    required_for,
    side_columns,
    trend_of,
)
from rec_spark.recommenders.top_k import RECOMMENDER, faiss_index, read_catalogue, top_k_frame
from rec_spark.serving.inputs import history_that_is_seen
from rec_spark.serving.items import ItemShard, SearchResults
from rec_spark.serving.recent_events import with_history_as_seen
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import SEEN, Runtime
from rec_spark.sources.parsing import require
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest


@dataclass
class Retrieval:
    context: Context
    config: RecommenderConfig
    bundle: Bundle
    runtime: Runtime

    def __post_init__(self) -> None:
        if features_of(self.bundle).candidates:
            raise RecSparkError(
                "A two-stage model's ranker scores whole pairs, so it has no vectors. Use `recommend` or `score`."
            )
        if not self.bundle.items:
            raise RecSparkError(
                "Only a retriever, such as a two-tower model, can rank a catalogue. Each of its sides must start with "
                "a categorical id, and they must share no column."
            )
        self.query_columns = side_columns(self.bundle, "query")
        self.candidate_columns = side_columns(self.bundle, "candidate")
        self.user_column = self.query_columns[0]
        self.item_column = self.candidate_columns[0]

    def recommend(
        self,
        top: int,
        *,
        queries: "str | DataFrame | None",
        candidates: "str | DataFrame | None",
        keep_seen: bool,
        index: str,
        rules: Rules | None = None,
    ) -> DataFrame:
        with_seen = not (keep_seen or self.config.data.repeats)
        users, given = self._users(queries, with_seen=with_seen, no_seen_because=KEEPS_SEEN if keep_seen else None)
        history = None if keep_seen else history_that_is_seen(features_of(self.bundle), given)
        keys = (self.user_column, self.item_column)
        users, item_store = with_rule_columns(
            self.context, self.bundle, users, keys, rules, queries=queries, items=candidates
        )
        bundle = self._bundle_for(candidates).model_copy(update={"carried": item_store})
        model = WorkerModel(RECOMMENDER, bundle, self.runtime)
        approximate = None
        if index == "faiss":
            approximate, recall = faiss_index(users, model, top=top)
            say(f"With {approximate.probes} probes, FAISS keeps {recall:.1%} of the exact top {top} on a sample.")
            run = self.context.tracking.start_run({"top": top, "probes": approximate.probes}, name="recommend")
            with self.context.tracking.running(run):
                self.context.tracking.log_values(run, {"index/recall": recall})

        def find(columns: Columns) -> SearchResults:
            columns = with_history_as_seen(columns, history) if history else columns
            return model().best_items(columns, top, approximate=approximate, rules=rules)

        return top_k_frame(
            users,
            find,
            read_catalogue(str(bundle.items)),
            top=top,
            keep=[self.user_column],
            max_tasks=model.max_tasks(users),
        )

    def query_vectors(self, queries: "str | DataFrame | None") -> DataFrame:
        users, _ = self._users(queries, with_seen=False, no_seen_because="a vector does not depend on it")
        keys = (self.user_column, self.item_column)
        _, item_store = with_rule_columns(self.context, self.bundle, users, keys, None, queries=queries, items=None)
        model = WorkerModel(RECOMMENDER, self.bundle.model_copy(update={"carried": item_store}), self.runtime)
        return with_predictions(
            users,
            {name: name for name in users.columns},
            lambda columns: [_as_list_array(model().query_vectors(columns))],
            keep=[self.user_column],
            max_tasks=model.max_tasks(users),
            added=[StructField("vector", ArrayType(FloatType()))],
        )

    def similar(self, top: int, *, items: "str | DataFrame | None", candidates: "str | DataFrame | None") -> DataFrame:
        bundle, item = self.bundle, self.item_column
        required_columns = required_for(features_of(bundle), self.candidate_columns)
        if candidates is None and has_content(bundle):
            frames = [
                table.frame
                for table in current_side_tables(self.context, required_columns)
                if list(table.key) == [item]
            ]
            ids = union([frame.select(column(item)) for frame in (self._events([item]).frame, *frames)])
            candidates = ids.distinct()
        if candidates is not None:
            bundle = self._bundle_for(candidates)
        if items is None:
            rows = self._stored_items(str(bundle.items)).select(column(item))
        else:
            rows = self._read_input(
                items,
                required_columns,
                lambda: [
                    Known(self._events(self.candidate_columns), self.context.ingested_for_inference()).latest_of(
                        item, self.candidate_columns[1:]
                    )
                ],
            )
        model = WorkerModel(RECOMMENDER, bundle, self.runtime)
        catalogue = read_catalogue(str(bundle.items)).model_copy(update={"column": f"similar_{item}"})
        return top_k_frame(
            rows,
            lambda columns: model().similar_items(columns, top),
            catalogue,
            top=top,
            keep=[item],
            max_tasks=model.max_tasks(rows),
        )

    def candidate_vectors(self, candidates: "str | DataFrame | None") -> DataFrame:
        return self._stored_items(str(self._bundle_for(candidates).items))

    def _stored_items(self, folder: str) -> DataFrame:
        catalogue = read_catalogue(folder)

        def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for index in batch["id"].to_pylist():
                    shard = ItemShard(storage.local_copy(folder), catalogue.parts[index])
                    yield pa.record_batch([shard.ids, _as_list_array(shard.vectors)], ["item", "vector"])

        task_per_shard = self.context.spark.range(len(catalogue.parts), numPartitions=len(catalogue.parts))
        vectors = task_per_shard.mapInArrow(read, f"item {catalogue.id_type}, vector array<float>")
        return vectors.toDF(catalogue.column, "vector")

    def with_current_items(self, folder: str | None = None) -> Bundle:
        """Return the bundle with its trend as of the newest ingested row, and its items' newest values."""
        trend = trend_of(self.bundle)
        # A job that only scores may have no ingested rows.
        if self.context.last_manifest(IngestManifest) is None:
            return self.bundle
        item, *features = self.candidate_columns
        newest = self.context.ingested_for_inference().newest
        is_trend_stale = trend is not None and (newest is None or newest > (trend.newest or 0))
        if not is_trend_stale and not (features and any(join.time for join in self.config.data.joins)):
            return self.bundle
        events = self._events(self.candidate_columns, needs_time=True)
        scratch = folder or self.context.new_scratch()
        if trend:
            return with_trend_as_of(self.bundle, events, trend, scratch=scratch, runtime=self.runtime)
        stored_ids = self._stored_items(str(self.bundle.items)).select(column(item))
        known = SideTable("the events", item_shares(events, features=features), [item])
        items = known.joined_to(stored_ids, [*features, SHARE])
        return with_items(self.bundle, items, f"{scratch}/items", trend=None, runtime=self.runtime)

    def with_trend_before(self, micros: int | None) -> Bundle:
        """Return the bundle with the trend of the events before a time, or with None of all the events."""
        trend = trend_of(self.bundle)
        if micros is None or trend is None or self.context.last_manifest(IngestManifest) is None:
            return self.with_current_items()
        if micros > (self.context.ingested_for_inference().newest or micros):
            return self.with_current_items()
        events = self._events(self.candidate_columns, needs_time=True)
        earlier = events.where(F.unix_micros(column(str(events.time))) <= cutoff_before(events, micros))
        scratch = self.context.new_scratch()
        return with_trend_as_of(self.bundle, earlier, trend, scratch=scratch, runtime=self.runtime)

    def profiles(self, *, with_seen: bool) -> SideTable:
        """Return the profile of every user in the ingested rows, including the held-out rows."""
        history = history_of(self.bundle, self.config.features.history, label=self.config.label.column)
        source_columns = [name for name in self.query_columns if not history or name not in history.columns]
        known = Known(self._events(source_columns), self.context.ingested_for_inference())
        return known.profiles(self.query_columns, history, with_seen=with_seen)

    def _events(self, columns: list[str], *, needs_time: bool = False) -> Events:
        """Return all the ingested rows, with these columns of the model's."""
        required_columns = required_for(features_of(self.bundle), columns)
        rows = production_rows(self.context, required_columns, newest=True)
        require(rows, required_columns, source="data.source")
        time = self.config.time_column if self.config.time_column in rows.columns else None
        if needs_time and time is None:
            raise RecSparkError("The model has a trend, so the config needs data.time, and every source that column.")
        return Events(rows, self.user_column, self.item_column, time, row_weight(self.config.label))

    def _users(
        self, queries: "str | DataFrame | None", *, with_seen: bool, no_seen_because: str | None
    ) -> tuple[DataFrame, list[str]]:
        """Return each query once, and the names of the columns that `queries` itself has."""
        required_columns = required_for(features_of(self.bundle), self.query_columns)
        if with_seen:
            required_columns.append(RequiredColumn(SEEN, "ids", "recommend"))
        if queries is None:
            return self.profiles(with_seen=with_seen).frame.select(*map(column, names_of(required_columns))), []
        source = open_input(self.context, queries, required_columns, optional=LISTS)
        users = read_queries(
            self.context,
            source,
            self.bundle,
            required_columns,
            with_seen=with_seen,
            no_seen_because=no_seen_because,
            known=lambda: [replace(self.profiles(with_seen=with_seen), is_computed=False)],
        )
        return users, source.frame.columns

    def _bundle_for(self, candidates: "str | DataFrame | None") -> Bundle:
        """Return the model's bundle, with its catalogue replaced by `candidates` if there are any."""
        if candidates is None:
            return self.with_current_items()
        scratch = self.context.new_scratch()
        trend = trend_of(self.bundle)
        events = self._events([self.item_column], needs_time=trend is not None)
        features = [name for name in self.candidate_columns[1:] if name in events.frame.columns]
        known = item_shares(events, half_life=trend.half_life if trend else None, features=features)
        known_items = known_by_id(self.context, materialized(known, f"{scratch}/known"), self.item_column)
        required_columns = required_for(features_of(self.bundle), self.candidate_columns)
        items = self._read_input(candidates, required_columns, lambda: [known_items])
        items = known_items.joined_to(items.where(column(self.item_column).isNotNull()), [SHARE])
        return with_items(self.bundle, items, f"{scratch}/items", trend=trend, runtime=self.runtime)

    def _read_input(
        self, rows: "str | DataFrame", required_columns: list[RequiredColumn], known: Callable[[], list[SideTable]]
    ) -> DataFrame:
        """Return one row per id of a source. A feature that it lacks comes from a side table, or else from `known`."""
        source = open_input(self.context, rows, required_columns)
        typed = inference_input(self.context, source, required_columns, known=known).typed()
        id_column = typed.columns[0]
        return typed.dropDuplicates([id_column])


def _as_list_array(vectors: np.ndarray) -> pa.Array:
    offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, vectors.ravel())
