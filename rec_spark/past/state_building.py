"""Building a state from events on Spark. Tasks count each user's events, and then add up each item's counts."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.lake.arrow import large_batches
from rec_spark.lake.arrow_ipc import from_block
from rec_spark.lake.blocks import blocks_by_bucket, blocks_of, tables_by_bucket
from rec_spark.lake.clock import time_range
from rec_spark.lake.columns import column
from rec_spark.lake.ids import IdForm
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.lake.tasks import ArrowRows
from rec_spark.past.events import Events
from rec_spark.state.counting import (
    EVENTS,
    StateSettings,
    distinct,
    hashes_of,
    item_counts,
    merged_counts,
    merged_pairs,
    pair_counts,
)
from rec_spark.state.segments import SegmentManifest, write_counts, write_events, write_manifest, write_segment

# This bounds a task's memory, most of which goes to the pairs.
_EVENTS_PER_SHARD = 400_000


def as_state_events(events: Events, settings: StateSettings, *, newest: int, step: Column | None = None) -> DataFrame:
    """Return the columns of `EVENTS`. An event after `newest` has a wrong clock, and counts as long past."""
    micros = F.unix_micros(column(events.time)) if events.time and settings.is_timed else F.lit(0)
    columns = [
        F.nullif(events.user_text, F.lit("")),
        events.item_text,
        F.when(micros <= newest, micros).otherwise(0).cast("long"),
        F.lit("") if events.kind is None else events.kind,
        (events.weight / settings.mean_weight).cast("float"),
        (F.lit(0) if step is None else step).cast("int"),
    ]
    rows = events.frame.where(events.item_text != "")
    rows = rows.select(*(each.alias(name) for each, name in zip(columns, EVENTS.names, strict=True)))
    # An event with no user is that of a user of its own. Equal ones are numbered, or they would count as one repeated.
    alike = EVENTS.names[1:]
    number = F.row_number().over(Window.partitionBy(*alike).orderBy("item")) if settings.is_timed else F.lit(0)
    anonymous = F.concat(F.lit("_rec_spark_"), F.xxhash64(*alike, number).cast("string"))
    has_user = F.col("user").isNotNull()
    return rows.where(has_user).union(rows.where(~has_user).withColumn("user", anonymous))


def newest_plausible(events: Events) -> int:
    """A few events that are dated later today have a wrong clock. If many are, they have another time zone."""
    if not events.time:
        return 0
    newest, soon = time_range(events.frame, events.time)[1], int(time.time() + 300) * 10**6
    later = events.frame.where(F.unix_micros(column(events.time)).between(soon, newest))
    return soon if newest > soon and later.limit(20).count() < 20 else newest


def build_state(events: Events, settings: StateSettings, folder: str, *, step: Column | None = None) -> None:
    newest = newest_plausible(events)
    write_base(as_state_events(events, settings, newest=newest, step=step), settings, folder, clock=newest)


def write_base(rows: DataFrame, settings: StateSettings, folder: str, *, clock: int) -> None:
    """Write a segment of rows that have the columns of `EVENTS`."""
    first_rows = to_arrow_table(rows.limit(_EVENTS_PER_SHARD + 1))
    if first_rows.num_rows <= _EVENTS_PER_SHARD:
        events, counts, pairs = _counted(first_rows.cast(EVENTS), settings, clock)
        write_segment(folder, settings, events, counts, pairs, clock=clock)
        return
    event_count = rows.count()
    shard_count = math.ceil(event_count / _EVENTS_PER_SHARD)
    by_user = ArrowRows.of_frame(rows).then(partial(_by_user, shard_count)).shuffled(shard_count)
    by_item = by_user.then(partial(_write_users, folder, settings, clock, shard_count)).shuffled(shard_count)
    item_parts = sorted(
        number for numbers in by_item.results(partial(_write_items, folder, settings)) for number in numbers
    )
    user_parts = [
        int(found[1]) for name in storage.children(folder) if (found := re.fullmatch(r"events-(\d+)\.arrow", name))
    ]
    manifest = SegmentManifest(settings=settings, clock=clock, events=event_count)
    write_manifest(folder, manifest, shard_count=shard_count, user_parts=user_parts, item_parts=item_parts)


def _counted(rows: pa.Table, settings: StateSettings, clock: int) -> tuple[pa.Table, pa.Table, pa.Table | None]:
    events, _ = distinct(rows, settings)
    return (
        events,
        item_counts(events, settings),
        pair_counts(events, settings, clock=clock) if settings.has_pairs else None,
    )


def _by_user(shard_count: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in large_batches(batches):
        yield blocks_of(pa.Table.from_batches([batch]).cast(EVENTS), hashes_of(batch["user"]) % shard_count)


def _write_users(
    folder: str, settings: StateSettings, clock: int, shard_count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """A block has a table of counts or one of pairs, which their columns tell apart."""
    for number, rows in tables_by_bucket(batches):
        events, counts, pairs = _counted(rows, settings, clock)
        write_events(folder, number, events)
        yield blocks_of(counts, hashes_of(counts["item"]) % shard_count)
        if pairs is not None and pairs.num_rows:
            yield blocks_of(pairs, pairs["item"].to_numpy() % shard_count)


def _write_items(folder: str, settings: StateSettings, batches: Iterable[pa.RecordBatch]) -> list[int]:
    numbers = []
    for number, blocks in blocks_by_bucket(batches):
        tables = list(map(from_block, blocks))
        counts = merged_counts(pa.concat_tables(each for each in tables if "sums" in each.column_names), settings)
        pairs = [each for each in tables if "other" in each.column_names]
        pairs = pairs or [pair_counts(EVENTS.empty_table(), settings, clock=0)]
        write_counts(folder, number, counts, merged_pairs(pa.concat_tables(pairs)) if settings.has_pairs else None)
        numbers.append(number)
    return numbers


def state_settings(events: Events, id_forms: Mapping[str, IdForm] | None, **fields: Any) -> StateSettings:
    """A text that `ingest` has not respelled stays as it is, so that a list has the ids of the user's own table."""
    types = dict(events.frame.dtypes)
    verbatim = [
        name
        for name in (events.user, events.item)
        if types[name] == "string" and (id_forms or {}).get(name) not in ("integer", "boolean")
    ]
    return StateSettings(
        user=events.user, item=events.item, verbatim=tuple(verbatim), is_timed=bool(events.time), **fields
    )
