"""Finding the columns that `recommend`'s rules name: in its own input, in a side table, or else in the latest event."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.inference_inputs import (
    current_side_tables,
    inference_input,
    known_by_id,
    open_input,
    tables_for_inference,
)
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.features.layout import NEW_EVENTS
from rec_spark.lake.columns import column, distinct_ids
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.past.events import Events
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.rules import IS_LISTED, Rules, query_column, resolve
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.workspace.context import Context


def with_rule_columns(
    context: Context, model: StoredRecommender, users: DataFrame, request: ListRequest, *, key: str | None = None
) -> tuple[DataFrame, str | None]:
    """Return the users with their columns, and the folder of the items' columns.

    `key` names the queries' id, if it is not the user. The items' columns include those that a history takes
    from the items of a query's events.
    """
    rules = request.options.rules
    names = rules.columns("item") if rules else []
    if NEW_EVENTS in users.columns:
        ids = [feature for each in (model, *model.retrievers) for feature in each.features.ids]
        names += [feature.shares for feature in ids if feature.history_item and feature.shares]
    if rules:
        users = _with_query_columns(context, model, users, rules, key or model.user, given=request.queries)
    return users, store_item_columns(context, model, names, given=request.items) if rules or names else None


def _with_query_columns(
    context: Context,
    model: StoredRecommender,
    queries: DataFrame,
    rules: Rules,
    key: str,
    *,
    given: "str | DataFrame | None",
) -> DataFrame:
    if not (names := rules.columns("query")):
        return queries
    tables, resolved = _tables_with(context, model, "query", names, key, given)
    values = with_side_tables(queries.select(column(key)), tables, resolved)
    values = values.select(
        column(key), *(column(each).alias(query_column(name)) for name, each in zip(names, resolved, strict=True))
    )
    return SideTable("the rules", values, [key]).joined_to(queries, list(map(query_column, names)))


def store_item_columns(
    context: Context, model: StoredRecommender, names: Sequence[str], *, given: "str | DataFrame | None"
) -> str:
    """Write the items' columns into a keyed store, and return its folder."""
    key = model.item
    tables, resolved = _tables_with(context, model, "item", list(dict.fromkeys(names)), key, given)
    wanted = {*resolved, *(name for table in tables for name in table.key)}
    needed = [table for table in tables if table.columns_for(wanted - {key}, ())]
    narrow = [
        replace(table, frame=table.frame.select(*(column(name) for name in table.frame.columns if name in wanted)))
        for table in needed
    ]
    folder = context.new_scratch()
    write_keyed_store(narrow, f"{folder}/items", scratch=folder)
    return f"{folder}/items"


def store_choices(context: Context, model: StoredRecommender, given: "str | DataFrame") -> str:
    """Write the ids of the only items that may be listed into a keyed store, and return its folder."""
    required, folder = model.required([model.item]), context.new_scratch()
    ids = distinct_ids(inference_input(context, open_input(context, given, required), required).typed(), model.item)
    if ids.isEmpty():
        raise RecSparkError("There are no items to recommend.")
    write_keyed_store([known_by_id(context, ids, model.item)], f"{folder}/items", scratch=folder)
    return f"{folder}/items"


def _tables_with(
    context: Context,
    model: StoredRecommender,
    side: str,
    names: Sequence[str],
    key: str,
    given: "str | DataFrame | None",
) -> tuple[list[SideTable], list[str]]:
    """Return the tables that can be joined to `key`, and each of `names` as they spell it."""
    ingested = context.ingested_for_inference()
    # The model's features are typed as they are in the tables that it carries, decimal commas and all.
    features = model.event_columns
    tables = []
    if given is not None:
        source = open_input(context, given, [RequiredColumn(key, "id", "The model"), *features])
        types = dict(source.frame.dtypes)
        numbers = [each for each in features if each.kind == "number" and types.get(each.name) == "string"]
        frame = ParsedRows(source.frame, numbers, source.value_format).typed()
        frame = with_ids_respelled(frame, ingested.id_forms).dropDuplicates([key]).withColumn(IS_LISTED, F.lit(True))
        tables.append(SideTable("the input", frame, [key], ingested.any_spelling([key])))

    def available() -> list[str]:
        return list(dict.fromkeys([key, *(name for table in tables for name in table.frame.columns)]))

    def lacking() -> list[str]:
        return [name for name in names if name.casefold() not in {each.casefold() for each in available()}]

    for table in current_side_tables(context, features) if lacking() else ():
        if set(table.key) <= set(available()):
            tables.append(table)
    offered = available()
    if lacking():
        assert isinstance(context.config, LabelledConfig)
        events = Events.of(tables_for_inference(context).every_row(), context.config, key, key)
        offered += events.frame.columns
        of_events = [resolve(side, name, offered) for name in lacking()]
        tables.append(PointInTime(events, ingested).latest_of(key, of_events))
    return tables, [resolve(side, name, offered) for name in names]
