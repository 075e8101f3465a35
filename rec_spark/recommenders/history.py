"""Each user's earlier items: as of each row for training, and as of now for inference."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StringType, StructType

from rec_spark.config.features import History
from rec_spark.features.keys import id_text
from rec_spark.lake.arrow import sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.serving.runtime import SEEN

_ROWS_PER_CHUNK = 20_000
_IS_PAST = "_rec_spark_is_past"
_RECENCY_RANK = "_rec_spark_age"


def with_history(frame: DataFrame, history: History, *, time: str) -> DataFrame:
    """Add each row's history: the user's latest training items from strictly earlier times, without the row's item."""
    user = as_text(frame, history.by)
    item = column(history.column)
    # Rows with no user have no history. They are spread by their own hash, so that they do not all go to one task.
    user_key = F.when(user.isNull(), F.col(ROW_HASH)).otherwise(F.xxhash64(user))
    is_event = (F.col(SPLIT) == "train") & user.isNotNull() & item.isNotNull()
    rows = with_positional_names(
        frame, [*frame.columns, item, is_event, F.unix_micros(column(time)), F.col(ROW_HASH), user_key]
    )
    *kept_columns, item_column, is_event_column, time_column, row_hash_column, _ = rows.columns
    schema = StructType(rows.schema.fields[: len(kept_columns)]).add(History.NAME, ArrayType(StringType()))
    output_names = schema.names

    def add_history(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, rows_per_user in whole_lists(batches):
            chunks = _earlier_items(
                id_text(batch[item_column], history.column),
                batch[is_event_column].to_numpy(zero_copy_only=False),
                batch[time_column].to_numpy(),
                rows_per_user,
                history.length,
            )
            kept = batch.select(kept_columns)
            for start, histories in zip(range(0, batch.num_rows, _ROWS_PER_CHUNK), chunks, strict=True):
                yield pa.record_batch([*kept.slice(start, len(histories)).columns, histories], output_names)

    by_user_and_time = sorted_by_key(rows, time_column, row_hash_column)
    return by_user_and_time.mapInArrow(add_history, schema).toDF(*frame.columns, History.NAME)


def _earlier_items(
    items: pa.Array, is_event: np.ndarray, times: np.ndarray, rows_per_user: np.ndarray, max_length: int
) -> Iterator[pa.Array]:
    """Yield the rows' histories, a chunk of rows at a time. The rows must be sorted by user and then by time."""
    positions = np.arange(len(items))
    first_of_user = np.repeat(np.cumsum(rows_per_user) - rows_per_user, rows_per_user)
    starts_new_time = (positions == first_of_user) | (times != np.roll(times, 1))
    first_at_same_time = np.maximum.accumulate(np.where(starts_new_time, positions, 0))
    # A row's history is a slice of the events, which stops before the first row that has the same user and time.
    events = items.filter(pa.array(is_event))
    events_before = np.cumsum(is_event) - is_event
    stops = events_before[first_at_same_time]
    sizes = np.minimum(stops - events_before[first_of_user], max_length)
    for start in range(0, len(items), _ROWS_PER_CHUNK):
        chunk = slice(start, start + _ROWS_PER_CHUNK)
        chunk_sizes = sizes[chunk]
        # The chunk's histories are laid end to end, and `row_of` gives the row that each of their items belongs to.
        row_of = np.repeat(np.arange(len(chunk_sizes)), chunk_sizes)
        shifts = stops[chunk] - np.cumsum(chunk_sizes)
        earlier = events.take(np.arange(len(row_of)) + shifts[row_of])
        is_kept = pc.not_equal(earlier, items.take(start + row_of)).fill_null(True).to_numpy(zero_copy_only=False)
        offsets = np.searchsorted(row_of[is_kept], np.arange(len(chunk_sizes) + 1)).astype(np.int32)
        yield pa.ListArray.from_arrays(offsets, earlier.filter(pa.array(is_kept)))


def latest(columns: Sequence[str], *, time: str | None, among: Column | None = None) -> list[Column]:
    """Return aggregates that take each of `columns` from a group's latest row, of the rows for which `among` holds.

    The row hash breaks ties, and picks the row if there is no `time`.
    """
    order = F.struct(column(time), ROW_HASH) if time else F.struct(ROW_HASH)
    if among is not None:
        order = F.when(among, order)
    return [F.max_by(column(name), order).alias(name) for name in columns]


def user_profiles(
    rows: DataFrame,
    columns: Sequence[str],
    *,
    item: str,
    time: str | None,
    history: History | None,
    is_held_out: Column | None = None,
    static: Sequence[str] = (),
    extra_aggregates: Sequence[Column] = (),
) -> DataFrame:
    """Return one row per user, with the id, the latest value of each feature, `SEEN` and any history.

    The first of `columns` is the user's id. The features and the history come only from rows before the user's first
    held-out row. The `static` columns are exempt from this, because they depend on the user alone.
    """
    user, *feature_columns = [name for name in columns if name != History.NAME or not history]
    rows = rows.where(column(user).isNotNull())
    by_user = Window.partitionBy(column(user))
    is_known = F.lit(True) if is_held_out is None else ~is_held_out
    is_past = is_known
    if is_held_out is not None and time:
        first_held_out = F.min(F.when(is_held_out, column(time))).over(by_user)
        is_past = is_known & F.coalesce(column(time) < first_held_out, F.lit(True))
    rows = rows.withColumn(_IS_PAST, is_past)
    aggregates = [
        *latest([name for name in feature_columns if name in static], time=time),
        *latest([name for name in feature_columns if name not in static], time=time, among=F.col(_IS_PAST)),
        F.collect_set(F.when(is_known, as_text(rows, item))).alias(SEEN),
        *extra_aggregates,
    ]
    if history:
        # The events are ranked first so that the collected list stays short, however many events a user has.
        is_event = F.col(_IS_PAST) & column(history.column).isNotNull()
        newest_first = by_user.orderBy(is_event.desc(), column(str(time)).desc(), F.desc(ROW_HASH))
        rows = rows.withColumn(_RECENCY_RANK, F.when(is_event, F.row_number().over(newest_first)))
        event = F.struct(_RECENCY_RANK, as_text(rows, history.column).alias("item"))
        events = F.collect_list(F.when(F.col(_RECENCY_RANK) <= history.length, event))
        aggregates.append(F.sort_array(events).getField("item").alias(History.NAME))
    return rows.groupBy(column(user)).agg(*aggregates)
