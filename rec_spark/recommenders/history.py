"""What each user did before: before a row for training, and before now for inference."""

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

_ROWS_AT_ONCE = 20_000
_IS_PAST, _AGE = "_rec_spark_is_past", "_rec_spark_age"


def with_history(frame: DataFrame, history: History, *, time: str) -> DataFrame:
    """Add each row's history: the user's last training items from strictly earlier times, less the row's own."""
    user, item, count = as_text(frame, history.by), column(history.column), len(frame.columns)
    # Rows with no user have no history, and must not all go to one task.
    key = F.when(user.isNull(), F.col(ROW_HASH)).otherwise(F.xxhash64(user))
    counts = (F.col(SPLIT) == "train") & user.isNotNull() & item.isNotNull()
    rows = with_positional_names(
        frame, [*frame.columns, item, counts, F.unix_micros(column(time)), F.col(ROW_HASH), key]
    )
    schema = StructType(rows.schema.fields[:count]).add(History.NAME, ArrayType(StringType()))
    names = schema.names

    def add(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, lengths in whole_lists(batches):
            items, usable, times = batch.columns[count : count + 3]
            lists = _earlier_items(
                id_text(items, history.column),
                usable.to_numpy(zero_copy_only=False),
                times.to_numpy(),
                lengths,
                history.length,
            )
            for start, own in zip(range(0, batch.num_rows, _ROWS_AT_ONCE), lists, strict=True):
                yield pa.record_batch([*batch.slice(start, len(own)).columns[:count], own], names)

    return sorted_by_key(rows, *rows.columns[-3:-1]).mapInArrow(add, schema).toDF(*frame.columns, History.NAME)


def _earlier_items(
    items: pa.Array, usable: np.ndarray, times: np.ndarray, lengths: np.ndarray, most: int
) -> Iterator[pa.Array]:
    """The rows are sorted by user and time, and `lengths` are each user's."""
    places, firsts = np.arange(len(items)), np.repeat(np.cumsum(lengths) - lengths, lengths)
    first_at_its_time = np.maximum.accumulate(np.where((places == firsts) | (times != np.roll(times, 1)), places, 0))
    usable_before, pool = np.cumsum(usable) - usable, items.filter(pa.array(usable))
    stops = usable_before[first_at_its_time]
    sizes = np.minimum(stops - usable_before[firsts], most)
    for start in range(0, len(items), _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        rows = np.repeat(np.arange(len(sizes[own])), sizes[own])
        earlier = pool.take(np.arange(len(rows)) + (stops[own] - np.cumsum(sizes[own]))[rows])
        kept = pc.not_equal(earlier, items.take(start + rows)).fill_null(True).to_numpy(zero_copy_only=False)
        offsets = np.searchsorted(rows[kept], np.arange(len(sizes[own]) + 1)).astype(np.int32)
        yield pa.ListArray.from_arrays(offsets, earlier.filter(pa.array(kept)))


def latest(columns: Sequence[str], *, time: str | None, among: Column | None = None) -> list[Column]:
    """For a `groupBy`, these columns from each group's latest row `among` some, or from one that a hash picks."""
    order = F.struct(*[column(time)] if time else [], ROW_HASH)
    order = order if among is None else F.when(among, order)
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
    more: Sequence[Column] = (),
) -> DataFrame:
    """A row for each user, whose id is the first of `columns`: the latest of the others, `SEEN`, and any history.

    Features and the history come only from rows before the user's first held-out row. The exception is the `static`
    columns, which depend on the user alone.
    """
    user, *others = [name for name in columns if name != History.NAME or not history]
    rows, by_user = rows.where(column(user).isNotNull()), Window.partitionBy(column(user))
    is_known = F.lit(True) if is_held_out is None else ~is_held_out
    is_past = is_known
    if is_held_out is not None and time:
        first_held_out = F.min(F.when(is_held_out, column(time))).over(by_user)
        is_past = is_known & F.coalesce(column(time) < first_held_out, F.lit(True))
    rows = rows.withColumn(_IS_PAST, is_past)
    made = [
        *latest([name for name in others if name in static], time=time),
        *latest([name for name in others if name not in static], time=time, among=F.col(_IS_PAST)),
        F.collect_set(F.when(is_known, as_text(rows, item))).alias(SEEN),
        *more,
    ]
    if history:
        # Ranking first bounds what is collected, however many events a user has.
        is_event = F.col(_IS_PAST) & column(history.column).isNotNull()
        newest_first = by_user.orderBy(is_event.desc(), column(str(time)).desc(), F.desc(ROW_HASH))
        rows = rows.withColumn(_AGE, F.when(is_event, F.row_number().over(newest_first)))
        event = F.struct(_AGE, as_text(rows, history.column).alias("item"))
        events = F.collect_list(F.when(F.col(_AGE) <= history.length, event))
        made.append(F.sort_array(events).getField("item").alias(History.NAME))
    return rows.groupBy(column(user)).agg(*made)
