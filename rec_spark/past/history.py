"""Each row's history: the items that its user had before the row's own time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StringType, StructType

from rec_spark.config.features import History
from rec_spark.features.fitted import HistoryRule
from rec_spark.features.keys import id_text
from rec_spark.lake.arrow import map_batches, sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import ROW_HASH, SPLIT

_ROWS_PER_CHUNK = 20_000


@dataclass(frozen=True)
class HistoryView:
    """Which events form a user's history. A history is always ordered oldest first."""

    user: str
    item: str
    length: int
    is_event: Column
    keeps_own_item: bool

    @classmethod
    def of(cls, history: History, rule: HistoryRule | None, *, label: str | None) -> "HistoryView":
        """A model with no stored rule was trained on histories of all rows, whatever their labels."""
        is_event = column(history.column).isNotNull()
        if rule is None:
            return cls(history.by, history.column, history.length, is_event, keeps_own_item=False)
        if label is not None and rule.min_label is not None:
            is_event &= F.coalesce(column(label) >= rule.min_label, F.lit(False))
        return cls(history.by, history.column, rule.length, is_event, rule.keeps_own_item)


def with_history(frame: DataFrame, history: HistoryView, *, time: str) -> DataFrame:
    """Add each row's history: the user's latest training events from strictly earlier times."""
    user = as_text(frame, history.user)
    item = column(history.item)
    # Rows with no user have no history. They are spread by their own hash, so that they do not all go to one task.
    user_key = F.when(user.isNull(), F.col(ROW_HASH)).otherwise(F.xxhash64(user))
    is_event = (F.col(SPLIT) == "train") & user.isNotNull() & history.is_event
    rows = with_positional_names(
        frame, [*frame.columns, item, is_event, F.unix_micros(column(time)), F.col(ROW_HASH), user_key]
    )
    *kept_columns, item_column, is_event_column, time_column, row_hash_column, _ = rows.columns
    schema = StructType(rows.schema.fields[: len(kept_columns)]).add(History.NAME, ArrayType(StringType()))
    output_names = schema.names
    # A Spark column cannot travel to the workers, so the function below must not refer to `history`.
    item_name, length, keeps_own_item = history.item, history.length, history.keeps_own_item

    def add_history(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, rows_per_user in whole_lists(batches):
            chunks = _earlier_items(
                id_text(batch[item_column], item_name),
                batch[is_event_column].to_numpy(zero_copy_only=False),
                batch[time_column].to_numpy(),
                rows_per_user,
                length,
                keeps_own_item=keeps_own_item,
            )
            kept = batch.select(kept_columns)
            for start, histories in zip(range(0, batch.num_rows, _ROWS_PER_CHUNK), chunks, strict=True):
                yield pa.record_batch([*kept.slice(start, len(histories)).columns, histories], output_names)

    by_user_and_time = sorted_by_key(rows, time_column, row_hash_column)
    return map_batches(by_user_and_time, add_history, schema).toDF(*frame.columns, History.NAME)


def _earlier_items(
    items: pa.Array,
    is_event: np.ndarray,
    times: np.ndarray,
    rows_per_user: np.ndarray,
    max_length: int,
    *,
    keeps_own_item: bool,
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
        is_kept = is_kept | keeps_own_item
        offsets = np.searchsorted(row_of[is_kept], np.arange(len(chunk_sizes) + 1)).astype(np.int32)
        yield pa.ListArray.from_arrays(offsets, earlier.filter(pa.array(is_kept)))
