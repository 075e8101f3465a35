"""The commands `recommend`, `similar` and `vectors`, which apply a retriever to every user or item."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType, StructField

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import current_side_tables, inference_input, known_by_id, open_input
from rec_spark.datasets.ingested import union
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.features.fitted import Columns
from rec_spark.features.layout import NEW_EVENTS
from rec_spark.lake.columns import column, try_cast
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.lake.parquet import materialized
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.lists.queries import KEEPS_SEEN, LISTS, profiles_of, read_queries
from rec_spark.recommenders.lists.rule_columns import with_rule_columns
from rec_spark.recommenders.lists.states import with_state
from rec_spark.recommenders.lists.top_k import REASON_ITEM, top_k_frame
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.retrieval.catalogue import as_list_array, stored_vectors, with_items, with_trend_as_of
from rec_spark.recommenders.retrieval.faiss_index import faiss_index
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.inputs import history_that_is_seen
from rec_spark.serving.items import FaissIndex, SearchResults
from rec_spark.serving.list_requests import NOT_BY_STATE
from rec_spark.serving.recent_events import with_history_as_seen
from rec_spark.serving.runtime import EVENTS, SEEN, Runtime
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest


@dataclass(frozen=True)
class RetrieverInference:
    context: Context
    config: RecommenderConfig
    model: StoredRecommender
    runtime: Runtime

    def recommend(self, request: ListRequest) -> DataFrame:
        options = request.options
        top, rules, keep_seen = options.top, options.rules, options.keep_seen
        with_seen = not (keep_seen or self.config.data.repeats)
        reason = KEEPS_SEEN if keep_seen else None
        users, given = self._users(request.queries, with_seen=with_seen, no_seen_because=reason)
        history = None if keep_seen else history_that_is_seen(self.model.features, given)
        users, item_store = with_rule_columns(self.context, self.model, users, request)
        model = self._among(request.items).with_folders(carried=item_store)
        worker = model.on_workers(self.runtime)
        approximate = self._tuned_index(users, worker, top) if request.index == "faiss" else None

        explainer = None
        if options.reasons:
            if not model.learns_from_events:
                raise RecSparkError(f"A reason is found by taking away an earlier event. {NOT_BY_STATE}")
            explainer = with_state(self.context, model, self.context.new_scratch()).list_maker(self.runtime)

        def find(columns: Columns) -> SearchResults:
            columns = with_history_as_seen(columns, history) if history else columns
            results = worker().best_items(columns, top, approximate=approximate, rules=rules)
            if explainer is None:
                return results
            given = {EVENTS if name == NEW_EVENTS else name: values for name, values in columns.items()}
            return explainer().explained(given, results, options)

        workers = worker.workers(users.sparkSession)
        lists = top_k_frame(
            users, find, model.catalogue, top=top, keep=[model.user], workers=workers, with_reasons=options.reasons
        )
        return (
            lists.withColumn(REASON_ITEM, try_cast(REASON_ITEM, model.catalogue.id_type)) if options.reasons else lists
        )

    def similar(self, request: ListRequest) -> DataFrame:
        model, allowed, top, rules = self.model, request.items, request.options.top, request.options.rules
        item, *features = model.item_columns
        if allowed is None and model.has_content:
            side_tables = current_side_tables(self.context, model.required(model.item_columns))
            frames = [
                self._past([item]).events.frame,
                *(each.frame for each in side_tables if list(each.key) == [item]),
            ]
            allowed = union([frame.select(column(item)) for frame in frames]).distinct()
        if allowed is not None:
            model = self._among(allowed)
        if request.queries is None:
            rows = stored_vectors(self.context.spark, model).select(column(item))
        else:
            rows = self._read_items(request.queries, lambda: [self._past(model.item_columns).latest_of(item, features)])
        rows, item_store = with_rule_columns(self.context, model, rows, request, key=item)
        worker = model.with_folders(carried=item_store).on_workers(self.runtime)
        return top_k_frame(
            rows,
            lambda columns: worker().similar_items(columns, top, rules),
            model.catalogue.model_copy(update={"column": f"similar_{item}"}),
            top=top,
            keep=[item],
            workers=worker.workers(rows.sparkSession),
        )

    def query_vectors(self, queries: "str | DataFrame | None") -> DataFrame:
        users, _ = self._users(queries, with_seen=False, no_seen_because="a vector does not depend on it")
        _, item_store = with_rule_columns(self.context, self.model, users, ListRequest(queries=queries))
        worker = self.model.with_folders(carried=item_store).on_workers(self.runtime)
        return with_predictions(
            users,
            {name: name for name in users.columns},
            lambda columns: [as_list_array(worker().query_vectors(columns))],
            keep=[self.model.user],
            workers=worker.workers(users.sparkSession),
            added=[StructField("vector", ArrayType(FloatType()))],
        )

    def item_vectors(self, items: "str | DataFrame | None") -> DataFrame:
        return stored_vectors(self.context.spark, self._among(items))

    def with_current_items(self, folder: str | None = None) -> StoredRecommender:
        """Return the model with its trend as of the newest ingested row, and its items' newest values."""
        model, trend = self.model, self.model.trend
        # A job that only scores may have no ingested rows.
        if self.context.last_manifest(IngestManifest) is None:
            return model
        item, *features = model.item_columns
        newest = self.context.ingested_for_inference().newest
        is_trend_stale = trend is not None and (newest is None or newest > (trend.newest or 0))
        if not is_trend_stale and not (features and any(join.time for join in self.config.data.joins)):
            return model
        events = self._past(model.item_columns, needs_time=True).events
        scratch = folder or self.context.new_scratch()
        if trend:
            return with_trend_as_of(model, events, scratch=scratch, runtime=self.runtime)
        stored_ids = stored_vectors(self.context.spark, model).select(column(item))
        known = SideTable("the events", item_shares(events, features=features), [item])
        items = known.joined_to(stored_ids, [*features, SHARE])
        return with_items(model, items, f"{scratch}/items", trend=None, runtime=self.runtime)

    def with_trend_before(self, micros: int | None) -> StoredRecommender:
        """Return the model with the trend of the events before a time, or with None of all the events."""
        has_events = self.context.last_manifest(IngestManifest) is not None
        if micros is None or not has_events or micros > (self.context.ingested_for_inference().newest or micros):
            return self.with_current_items()
        earlier = self._past(self.model.item_columns, needs_time=True).before(micros).events
        return with_trend_as_of(self.model, earlier, scratch=self.context.new_scratch(), runtime=self.runtime)

    def profiles(self, *, with_seen: bool) -> SideTable:
        return profiles_of(self.context, self.model, self.model.query_columns, with_seen=with_seen)

    def _past(self, columns: list[str], *, needs_time: bool = False) -> PointInTime:
        """Return all the ingested rows, with these columns of the model's."""
        model = self.model
        past = PointInTime.now(self.context, model.user, model.item, model.required(columns), newest=True)
        if needs_time and past.events.time is None:
            raise RecSparkError("The model has a trend, so the config needs data.time, and every source that column.")
        return past

    def _tuned_index(self, users: DataFrame, worker: WorkerModel, top: int) -> FaissIndex:
        tracking = self.context.tracking
        index, recall = faiss_index(users, worker, top=top)
        say(f"With {index.probes} probes, FAISS keeps {recall:.1%} of the exact top {top} on a sample.")
        run = tracking.start_run({"top": top, "probes": index.probes}, name="recommend")
        with tracking.running(run):
            tracking.log_values(run, {"index/recall": recall})
        return index

    def _users(
        self, queries: "str | DataFrame | None", *, with_seen: bool, no_seen_because: str | None
    ) -> tuple[DataFrame, list[str]]:
        """Return each query once, and the names of the columns that `queries` itself has."""
        required_columns = self.model.required(self.model.query_columns)
        if with_seen:
            required_columns.append(RequiredColumn(SEEN, "ids", "recommend"))
        if queries is None:
            return self.profiles(with_seen=with_seen).frame.select(*map(column, names_of(required_columns))), []
        source = open_input(self.context, queries, required_columns, optional=LISTS)
        users = read_queries(
            self.context,
            source,
            self.model,
            required_columns,
            with_seen=with_seen,
            no_seen_because=no_seen_because,
            known=lambda: [replace(self.profiles(with_seen=with_seen), is_computed=False)],
        )
        return users, source.frame.columns

    def _among(self, allowed: "str | DataFrame | None") -> StoredRecommender:
        """Return the model, with its catalogue replaced by the `allowed` items if there are any."""
        if allowed is None:
            return self.with_current_items()
        model, trend, scratch = self.model, self.model.trend, self.context.new_scratch()
        events = self._past([model.item], needs_time=trend is not None).events
        features = [name for name in model.item_columns[1:] if name in events.frame.columns]
        shares = item_shares(
            events.weighted_by(model.features.kinds), half_life=trend.half_life if trend else None, features=features
        )
        known = known_by_id(self.context, materialized(shares, f"{scratch}/known"), model.item)
        items = self._read_items(allowed, lambda: [known]).where(column(model.item).isNotNull())
        return with_items(model, known.joined_to(items, [SHARE]), f"{scratch}/items", trend=trend, runtime=self.runtime)

    def _read_items(self, rows: "str | DataFrame", known: Callable[[], list[SideTable]]) -> DataFrame:
        """Return one row per id of a source. A feature that it lacks comes from a side table, or else from `known`."""
        required_columns = self.model.required(self.model.item_columns)
        source = open_input(self.context, rows, required_columns)
        return (
            inference_input(self.context, source, required_columns, known=known)
            .typed()
            .dropDuplicates([self.model.item])
        )
