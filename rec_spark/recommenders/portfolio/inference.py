"""What reads a state: a portfolio's `recommend` and `similar`, and any model's `complete` and `audience`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StructField

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import (
    current_side_tables,
    earliest_event_time,
    inference_input,
    open_input,
    production_rows,
    with_event_time,
)
from rec_spark.datasets.ingested import union
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.features.layout import NEW_EVENTS
from rec_spark.lake.arrow import large_batches, repartition_evenly, with_positional_names
from rec_spark.lake.columns import as_text, column, distinct_ids, try_cast
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.members.replay import BASKET
from rec_spark.recommenders.lists.queries import KEEPS_SEEN, LISTS, profiles_of, read_queries
from rec_spark.recommenders.lists.rule_columns import store_choices, store_item_columns, with_rule_columns
from rec_spark.recommenders.lists.states import with_state
from rec_spark.recommenders.lists.top_k import REASON_ITEM, top_k_frame
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.items import Catalogue, SearchResults
from rec_spark.serving.list_requests import NO_BASKETS, NOT_BY_STATE
from rec_spark.serving.runtime import EVENTS
from rec_spark.sources.reader import Source
from rec_spark.workspace.context import Context

MAX_ASKED_ITEMS = 100_000
_BASKET_ID = "basket of rec_spark"


@dataclass(frozen=True)
class StateInference:
    context: Context
    config: RecommenderConfig
    model: StoredRecommender
    request: ListRequest

    def recommend(self) -> DataFrame:
        if self.request.index != "exact":
            raise RecSparkError("A blend, like each simple model, scores every item. Leave out --index.")
        users, model = self._with_rules(self._users())
        maker, options = model.list_maker(self.request.runtime), self.request.options
        return self._frame(
            users, lambda columns: maker().lists(columns, options), maker, keep=model.user, column_name=model.item
        )

    def similar(self) -> DataFrame:
        item, given = self.model.item, self.request.queries
        required = self.model.required([item])
        if given is None:
            tables = (
                current_side_tables(self.context, self.model.required(self.model.item_columns))
                if self.model.has_content
                else []
            )
            frames = [
                production_rows(self.context, required),
                *(each.frame for each in tables if list(each.key) == [item]),
            ]
            rows = union([frame.select(column(item)) for frame in frames])
        else:
            rows = inference_input(self.context, open_input(self.context, given, required), required).typed()
        rows, model = self._with_rules(distinct_ids(rows, item), key=item)
        maker, options = model.list_maker(self.request.runtime), self.request.options
        return self._frame(
            rows, lambda columns: maker().similar(columns, options), maker, keep=item, column_name=f"similar_{item}"
        )

    def complete(self) -> DataFrame:
        """The input has a row for each basket and item, and may have the user."""
        model, name = self.model, self.config.data.basket
        if not (name and model.portfolio and model.portfolio.baskets):
            raise RecSparkError(NO_BASKETS)
        assert self.request.queries is not None
        required = [RequiredColumn(name, "key", "data.basket"), *model.required([model.item])]
        source = open_input(self.context, self.request.queries, required, optional=(model.user,))
        required += model.required({model.user} & set(source.frame.columns))
        lines = inference_input(self.context, source, required).typed()
        user = F.min(as_text(lines, model.user)) if model.user in lines.columns else F.lit(None).cast("string")
        items = F.sort_array(F.collect_set(as_text(lines, model.item)))
        baskets = lines.groupBy(column(name).alias(_BASKET_ID)).agg(items.alias(BASKET), user.alias(model.user))
        baskets, model = self._with_rules(
            baskets, key=_BASKET_ID, given=source.frame.withColumn(_BASKET_ID, column(name))
        )
        maker, options = model.list_maker(self.request.runtime), self.request.options
        lists = self._frame(
            baskets, lambda columns: maker().lists(columns, options), maker, keep=_BASKET_ID, column_name=model.item
        )
        return lists.withColumnRenamed(_BASKET_ID, name)

    def audience(self) -> DataFrame:
        """Each task keeps the best of its own users for every item, and Spark then keeps the best of those."""
        model, options = self.model, self.request.options
        if model.kind == "two_stage" or not model.learns_from_events:
            raise RecSparkError(f"`audience` compares users. {NOT_BY_STATE}")
        assert self.request.items is not None
        required = model.required([model.item])
        asked = distinct_ids(
            inference_input(self.context, open_input(self.context, self.request.items, required), required).typed(),
            model.item,
        )
        ids = to_arrow_table(asked.select(as_text(asked, model.item)).limit(MAX_ASKED_ITEMS + 1)).column(0).to_pylist()
        if len(ids) > MAX_ASKED_ITEMS:
            raise RecSparkError(f"`audience` takes up to {MAX_ASKED_ITEMS:,} items at a time. Ask for them in parts.")
        users, model = self._with_rules(self._users().where(column(model.user).isNotNull()), restricts=False)
        maker, names = model.list_maker(self.request.runtime), users.columns

        def best_users(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            items = pa.array(ids, pa.string())
            for batch in large_batches(batches) if ids else ():
                found = maker().audience(columns_of(batch, names), items, options)
                yield pa.record_batch([items.take(found.queries), found.ids, found.scores], ["item", "user", "score"])

        schema = f"item string, user {users.schema[model.user].dataType.simpleString()}, score double"
        found = maker.workers(users.sparkSession).map(
            repartition_evenly(with_positional_names(users, names)), best_users, schema
        )
        best_first = Window.partitionBy("item").orderBy(F.desc("score"), F.xxhash64("user"))
        ranked = found.select("item", "user", F.row_number().over(best_first).alias("rank"), "score").where(
            F.col("rank") <= options.top
        )
        item_type = asked.schema[model.item].dataType.simpleString() if ids else "string"
        typed = ranked.withColumn("item", try_cast("item", item_type))
        return typed.toDF(model.item, model.user, "rank", "score")

    def score(self, source: Source, *, name: str) -> DataFrame:
        """Rows that have a time see only the events before the earliest of them."""
        context, source = self.context, with_event_time(self.context, source)
        model = with_state(context, self.model, context.new_scratch(), before=earliest_event_time(source.frame))
        required = model.required([*self._query_columns, model.item])
        rows = inference_input(context, source, required, known=lambda: [self._profiles()])
        maker = model.list_maker(self.request.runtime)
        return with_predictions(
            rows.frame,
            rows.values,
            lambda columns: [pa.array(maker().scores(columns), from_pandas=True)],
            keep=rows.source_columns,
            added=[StructField(name, DoubleType())],
            skip=rows.unreadable,
            workers=maker.workers(context.spark),
        )

    @property
    def _query_columns(self) -> list[str]:
        return self.model.query_columns if self.model.has_network else [self.model.user]

    def _profiles(self) -> SideTable:
        return profiles_of(self.context, self.model, self._query_columns, with_seen=False)

    def _users(self) -> DataFrame:
        """Return each query once, with what the network reads of it, and any `seen` and `events` of its own."""
        model, given = self.model, self.request.queries
        if given is None:
            return self._profiles().frame.select(*map(column, self._query_columns))
        required = model.required(self._query_columns)
        source = open_input(self.context, given, required, optional=LISTS)
        users = read_queries(
            self.context,
            source,
            model,
            required,
            with_seen=True,
            no_seen_because=KEEPS_SEEN if self.request.options.keep_seen else None,
            known=lambda: [replace(self._profiles(), is_computed=False)],
        )
        return users.withColumnRenamed(NEW_EVENTS, EVENTS)

    def _with_rules(
        self, queries: DataFrame, *, key: str | None = None, given: DataFrame | None = None, restricts: bool = True
    ) -> tuple[DataFrame, StoredRecommender]:
        """Return the queries with their rules' columns, and the model with its state and the items' columns."""
        context, model, request = self.context, self.model, self.request
        request = request if given is None else replace(request, queries=given)
        queries, store = with_rule_columns(context, model, queries, request, key=key)
        model = with_state(context, model, context.new_scratch())
        choices = None
        if request.items is not None:
            names = [*model.item_columns, *(request.options.rules.columns("item") if request.options.rules else ())]
            store = store_item_columns(context, model, names, given=request.items)
            choices = store_choices(context, model, request.items) if restricts else None
        return queries, model.with_folders(carried=store, choices=choices)

    def _frame(
        self,
        queries: DataFrame,
        find: Callable[[Columns], SearchResults],
        maker: WorkerModel,
        *,
        keep: str,
        column_name: str,
    ) -> DataFrame:
        options, item_type = self.request.options, self.model.portfolio.item_type if self.model.portfolio else "string"
        lists = top_k_frame(
            queries,
            find,
            Catalogue(column=column_name, id_type="string", parts=(), size=0),
            top=options.top,
            keep=[keep],
            workers=maker.workers(queries.sparkSession),
            with_reasons=options.reasons,
        )
        return lists.withColumns(
            {name: try_cast(name, item_type) for name in (column_name, REASON_ITEM) if name in lists.columns}
        )
