"""Each row's history: the items that its user had before the row's own time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StringType, StructType

from rec_spark.config.columns import MEETS_HISTORY_CONDITION
from rec_spark.config.features import History
from rec_spark.features.fitted import FittedFeatures, HistoryRule
from rec_spark.features.keys import id_text
from rec_spark.features.time_parsing import as_mask
from rec_spark.lake.arrow import map_batches, sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import EVENT_ORDER, ROW_HASH, SPLIT
from rec_spark.sources.identity import SOURCE_ORDER

_ROWS_PER_CHUNK = 20_000


@dataclass(frozen=True)
class HistoryView:
    """Which events form a user's history. A history is always ordered oldest first."""

    user: str
    item: str
    length: int
    keeps_own_item: bool
    is_sequence: bool = False
    """Whether events of one instant always follow each other, and so see the ones before them."""
    attributes: tuple[str, ...] = ()
    has_times: bool = False
    where: str | None = None
    label: str | None = None
    min_label: float | None = None
    is_applied_by_model: bool = True
    """Whether the model itself cuts a history, and leaves out the row's own item."""
    ties_in_source_order: bool = False

    @classmethod
    def of(
        cls, features: FittedFeatures, section: History | None = None, *, label: str | None = None
    ) -> "HistoryView | None":
        """Return the view of a fitted history. The config's `section` and `label` give what its rule does not.

        A model with no rule was trained on histories of all rows, whatever their labels.
        """
        history = features.history
        rule = history.rule if history else None
        user = (rule and rule.by) or (section.by if section else None)
        if history is None or user is None:
            return None
        if rule is None:
            assert section is not None
            return cls(user, section.column, section.length, keeps_own_item=False, is_applied_by_model=False)
        return cls(
            user,
            str(history.shares),
            rule.length,
            rule.keeps_own_item,
            is_sequence=bool(rule.user),
            attributes=tuple(feature.shares for feature in features.ids if feature.history_item and feature.shares),
            has_times=any(feature.is_times for feature in features.ids),
            where=rule.where,
            label=rule.label or label,
            min_label=rule.min_label,
            ties_in_source_order=rule.ties_in_source_order,
        )

    @classmethod
    def declared(cls, history: History, rule: HistoryRule) -> "HistoryView":
        """Return the view of a history of events with no label, before any feature is fitted."""
        return cls(
            history.by,
            history.column,
            rule.length,
            rule.keeps_own_item,
            attributes=history.attributes,
            has_times=history.times,
            where=rule.where,
        )

    @property
    def is_event(self) -> Column:
        # This is no field, since a column cannot be made before Spark has started.
        is_event = column(self.item).isNotNull()
        if self.label is not None and self.min_label is not None:
            is_event &= F.coalesce(column(self.label) >= self.min_label, F.lit(False))
        return is_event & F.col(MEETS_HISTORY_CONDITION) if self.where else is_event

    @property
    def columns(self) -> list[str]:
        """The names of the lists that make up a history."""
        return [History.NAME, *map(History.name_for, self.attributes), *([History.TIMES] if self.has_times else [])]

    def tie_breaker(self, frame: DataFrame) -> Column:
        """Return what sorts the events of one instant within a history."""
        is_recorded = SOURCE_ORDER in frame.columns and EVENT_ORDER not in frame.columns
        return F.col(SOURCE_ORDER if self.ties_in_source_order and is_recorded else ROW_HASH)

    def step(self, frame: DataFrame) -> Column:
        """Return a number such that, of the events of its own instant, a row sees those with a lower one."""
        return self.tie_breaker(frame) if self.is_sequence else given_order(frame)

    def values_beside_item(self, frame: DataFrame, time: str) -> list[Column]:
        """Return an event's value for each of `columns` but the first."""
        times = [F.unix_seconds(column(time))] if self.has_times else []
        return [*(as_text(frame, name) for name in self.attributes), *times]


def given_order(frame: DataFrame) -> Column:
    """Return the order that the source gives to events of one instant. Where it gives none, they are all equal."""
    return F.col(EVENT_ORDER) if EVENT_ORDER in frame.columns else F.lit(0)


def with_history(frame: DataFrame, history: HistoryView, *, time: str, in_windows: bool = False) -> DataFrame:
    """Add each row's history: the user's latest training events from before it.

    A user with no training row, such as a new session, sees their own earlier held-out events instead.
    With `in_windows`, only the rows that `_window_ends` picks are returned, so each event is stored about once.
    """
    user = as_text(frame, history.user)
    item = column(history.item)
    # Rows with no user have no history. They are spread by their own hash, so that they do not all go to one task.
    user_key = F.when(user.isNull(), F.col(ROW_HASH)).otherwise(F.xxhash64(user))
    beside_item = history.values_beside_item(frame, time)
    flags = [user.isNotNull() & history.is_event, F.col(SPLIT) == "train"]
    order = [F.unix_micros(column(time)), history.step(frame), history.tie_breaker(frame)]
    rows = with_positional_names(frame, [*frame.columns, *beside_item, item, *flags, *order, user_key])
    *_, item_column, is_event_column, is_training_column, time_column, step_column, tie_column, _ = rows.columns
    kept_columns = rows.columns[: len(frame.columns)]
    other_columns = rows.columns[len(kept_columns) :][: len(beside_item)]
    schema = StructType(rows.schema.fields[: len(kept_columns)]).add(History.NAME, ArrayType(StringType()))
    for name in other_columns:
        schema = schema.add(name, ArrayType(rows.schema[name].dataType))
    output_names = schema.names
    length = history.length

    def add_history(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, rows_per_user in whole_lists(batches):
            is_event, is_training = (as_mask(batch[name]) for name in (is_event_column, is_training_column))
            is_known_user = np.logical_or.reduceat(is_training, np.cumsum(rows_per_user) - rows_per_user)
            is_event = is_event & (is_training | ~np.repeat(is_known_user, rows_per_user))
            times, steps = batch[time_column].to_numpy(), batch[step_column].to_numpy()
            is_wanted = _window_ends(is_event, rows_per_user, length) if in_windows else np.ones(len(is_event), bool)
            items = id_text(batch[item_column], history.item)
            chunks = _earlier_events(
                items,
                is_event,
                (times != np.roll(times, 1)) | (steps != np.roll(steps, 1)) | history.is_sequence,
                rows_per_user,
                length,
                keeps_own_item=history.keeps_own_item,
                wanted_rows=np.flatnonzero(is_wanted),
            )
            kept = batch.select(kept_columns)
            if in_windows:
                kept = kept.filter(pa.array(is_wanted))
            for start, (offsets, events) in zip(range(0, kept.num_rows, _ROWS_PER_CHUNK), chunks, strict=True):
                values = [items, *(batch[name] for name in other_columns)]
                lists = [pa.ListArray.from_arrays(offsets, each.take(events)) for each in values]
                yield pa.record_batch([*kept.slice(start, len(offsets) - 1).columns, *lists], output_names)

    by_user_and_time = sorted_by_key(rows, time_column, tie_column)
    return map_batches(by_user_and_time, add_history, schema).toDF(*frame.columns, *history.columns)


def histories_before(rows: DataFrame, events: DataFrame, history: HistoryView, *, time: str, at: str) -> DataFrame:
    """Return a row for each user and microsecond `at` of `rows`, with the history of the events before that time."""
    user = history.user
    moments = rows.select(as_text(rows, user).alias(user), at).where(column(user).isNotNull()).distinct()
    texts = [as_text(events, name).alias(name) for name in dict.fromkeys([user, history.item, *history.attributes])]
    events = events.where(history.is_event).select(*texts, column(time), history.tie_breaker(events).alias(ROW_HASH))
    events = events.join(moments.select(column(user).alias(at)), column(user) == F.col(at), "left_semi")
    asked = [column(user), *(F.lit(None).cast("string") for _ in texts[1:]), F.timestamp_micros(at), F.col(at)]
    both = events.withColumn(SPLIT, F.lit("train")).union(moments.select(*asked, F.lit("asked")))
    every_event = replace(history, keeps_own_item=True, is_sequence=False, where=None, label=None)
    answered = with_history(both, every_event, time=time).where(F.col(SPLIT) == "asked")
    return answered.select(column(user), F.unix_micros(column(time)).alias(at), *map(column, history.columns))


def _window_ends(is_event: np.ndarray, rows_per_user: np.ndarray, length: int) -> np.ndarray:
    """Pick each user's newest event, every `length`-th event before it, and the row that follows the newest.

    A user's first event is never picked, since nothing predicts it. The rows must be sorted by user and then by time.
    """
    ends = np.cumsum(rows_per_user)
    events_so_far = np.concatenate([[0], np.cumsum(is_event)])
    earlier_count = events_so_far[:-1] - np.repeat(events_so_far[ends - rows_per_user], rows_per_user)
    later_count = np.repeat(events_so_far[ends], rows_per_user) - events_so_far[1:]
    follows_newest = ~is_event & np.roll(is_event, 1) & (later_count == 0)
    return (earlier_count > 0) & ((is_event & (later_count % length == 0)) | follows_newest)


def _earlier_events(
    items: pa.Array,
    is_event: np.ndarray,
    follows_previous: np.ndarray,
    rows_per_user: np.ndarray,
    max_length: int,
    *,
    keeps_own_item: bool,
    wanted_rows: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the wanted rows' histories, a chunk at a time: the lists' offsets, and the rows that are their events.

    The rows must be sorted by user and then by time.
    """
    positions = np.arange(len(items))
    first_of_user = np.repeat(np.cumsum(rows_per_user) - rows_per_user, rows_per_user)
    starts_new_time = (positions == first_of_user) | follows_previous
    first_at_same_time = np.maximum.accumulate(np.where(starts_new_time, positions, 0))
    # A row's history is a slice of the events, which stops before the first row that has the same user and time.
    events = np.flatnonzero(is_event)
    events_before = np.cumsum(is_event) - is_event
    stops = events_before[first_at_same_time]
    sizes = np.minimum(stops - events_before[first_of_user], max_length)
    for start in range(0, len(wanted_rows), _ROWS_PER_CHUNK):
        chunk = wanted_rows[start : start + _ROWS_PER_CHUNK]
        chunk_sizes = sizes[chunk]
        # The chunk's histories are laid end to end, and `row_of` gives the row that each of their items belongs to.
        row_of = np.repeat(np.arange(len(chunk_sizes)), chunk_sizes)
        shifts = stops[chunk] - np.cumsum(chunk_sizes)
        earlier = events.take(np.arange(len(row_of)) + shifts[row_of])
        is_kept = (
            pc.not_equal(items.take(earlier), items.take(chunk[row_of])).fill_null(True).to_numpy(zero_copy_only=False)
        )
        is_kept = is_kept | keeps_own_item
        offsets = np.searchsorted(row_of[is_kept], np.arange(len(chunk_sizes) + 1)).astype(np.int32)
        yield offsets, earlier[is_kept]
