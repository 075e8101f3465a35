"""Reading `--queries`, whose `seen`, `events` and history mean what they do in a request to the registered model."""

from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, NullType, StringType

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.features import History
from rec_spark.datasets.inference_inputs import inference_input
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.lake.columns import column
from rec_spark.lake.joins import SideTable
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.inputs import EVENTS_ARE_UNREAD, reads_events, require_whole_history
from rec_spark.serving.runtime import EVENTS, SEEN
from rec_spark.sources.reader import Source
from rec_spark.workspace.context import Context

LISTS = (SEEN, EVENTS, EVENT_KINDS)
KEEPS_SEEN = "--keep-seen is given, which leaves no seen item out"


def read_queries(
    context: Context,
    source: Source,
    model: StoredRecommender,
    required_columns: list[RequiredColumn],
    *,
    with_seen: bool,
    no_seen_because: str | None,
    known: Callable[[], Sequence[SideTable]] | None = None,
) -> DataFrame:
    """Return one row for each query, with the required columns, and any `SEEN` and `NEW_EVENTS` of the source's.

    `with_seen` says that the items of the ingested rows are left out. `no_seen_because` is the reason to refuse `seen`.
    """
    features, frame, required_names = model.features, source.frame, names_of(required_columns)
    read = required_names if model.kind == "retrieval" else features.columns
    history = [name for name in features.history_columns if name in read]
    if history:
        require_whole_history(features, frame.columns, source=source.name)
    unread = {SEEN: f"{source.name} has `seen`, but {no_seen_because}. Drop that column."} if no_seen_because else {}
    if not (with_seen or reads_events(features, read, [each.features for each in model.retrievers])):
        unread[EVENTS] = EVENTS_ARE_UNREAD
    lists = []
    for name in (name for name in LISTS if name in frame.columns and name not in features.columns):
        is_list = isinstance(frame.schema[name].dataType, ArrayType | StringType | NullType)
        if name in unread:
            if is_list and not frame.where(~column(name).cast("string").isin("", "[]")).isEmpty():
                raise RecSparkError(unread[name])
        elif is_list:
            lists.append(name)
        else:
            raise RecSparkError(f"In {source.name}, {name} must hold a list of item ids for each row. Or rename it.")

    added = [RequiredColumn(name, "ids", "--queries") for name in lists if name not in required_names]
    rows = inference_input(context, source, [*required_columns, *added], known=known).typed()
    query = required_names[0]
    if given := [*lists, *(name for name in history if name in frame.columns)]:
        _require_one_past_each(rows, query, given, source=source.name)
    for name in given:
        # A column of nulls or of empty lists has no type that Arrow could carry.
        if "void" in dict(rows.dtypes)[name]:
            rows = rows.withColumn(name, column(name).cast("array<string>"))
    if EVENTS in lists:
        rows = rows.withColumnRenamed(EVENTS, NEW_EVENTS)
        if not with_seen and SEEN not in rows.columns:
            # The events join the seen items, so they are left out even where the rest of the past may come back.
            rows = rows.withColumn(SEEN, F.lit(None).cast("array<string>"))
    return rows.dropDuplicates([query])


def _require_one_past_each(rows: DataFrame, query: str, lists: list[str], *, source: str) -> None:
    """The output tells lists apart by the query alone, so a second basket under one id would be lost."""
    pasts = F.count_distinct(F.struct(*(column(name).cast("string") for name in lists))).alias("_rec_spark_pasts")
    if repeated := rows.groupBy(column(query)).agg(pasts).where(F.col("_rec_spark_pasts") > 1).take(1):
        raise RecSparkError(
            f"{source} has rows of {query} {repeated[0][0]!r} that differ in {listing(lists)}, but a query gets one "
            "list. Give each row an id of its own. One that the model does not know is a new user."
        )


def profiles_of(context: Context, model: StoredRecommender, columns: Sequence[str], *, with_seen: bool) -> SideTable:
    """Return these columns of every user in the ingested rows, including the held-out rows."""
    history = model.history if History.NAME in columns else None
    read = model.required([name for name in columns if not history or name not in history.columns])
    past = PointInTime.now(context, model.user, model.item, read, newest=True)
    return past.profiles(columns, history, with_seen=with_seen)
