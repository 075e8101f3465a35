"""Ids that come and go: idle and stale ones give up their rows to new ones, and living ones stay where they are."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.data import seconds
from rec_spark.config.features import Categorical
from rec_spark.features.encoder import columns_of, shared_encoder
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, Turnover
from rec_spark.features.hashing import HASH_BITS, hash_keys, salt_of
from rec_spark.features.vocabulary import (
    ACTIVITY_SCHEMA,
    FIRST_INDEX,
    UNKNOWN_INDEX,
    with_activity_columns,
    with_digests,
    write_shard,
)
from rec_spark.lake.arrow import large_batches, map_batches, with_positional_names
from rec_spark.lake.clock import newest_time
from rec_spark.lake.columns import column
from rec_spark.lake.parquet import materialized
from rec_spark.lake.shards import numbered, write_shards

_ENTRIES = "hash long, feature int, digest long, members array<long>, index int, count long, last_seen long"
_NEVER = -(2**62)


@dataclass(frozen=True)
class Churn:
    entries: Mapping[int, Categorical]
    """The features whose ids can retire, by their positions."""
    min_count: int
    time: str
    parent_folder: str | None
    scratch: str

    def renumber(
        self, rows: DataFrame, others: FittedFeatures, others_folder: str, folder: str, *, keys_per_shard: int
    ) -> FittedFeatures:
        """Write to `folder` the vocabulary of `others`, with the entries of these features decided anew."""
        micros = F.unix_micros(column(self.time))
        oldest, now = rows.agg(F.min(micros), newest_time(micros)).collect()[0]
        seen = self._stored(self._activity(rows, others, now), "seen")
        earlier = self._parent_entries(rows)
        parent_newest = dict(map(tuple, earlier.groupBy("feature").agg(F.max("last_seen")).collect()))
        # An id that the parent has no time for, and that no row has now, was last seen before all the rows.
        is_recent = F.col("last_seen") > self._by_feature(
            {index: parent_newest.get(index) or oldest - 1 for index in self.entries}
        )
        idle_since = {
            index: now - seconds(entry.max_idle) * 10**6 if entry.max_idle else _NEVER
            for index, entry in self.entries.items()
        }
        is_active = F.col("last_seen") >= self._by_feature(idle_since)

        again = seen.groupBy("feature", "index").agg(
            F.sum("count").alias("now_count"), F.max("last_seen").alias("now_seen")
        )
        known = earlier.join(again, ["feature", "index"], "left").withColumns(
            {
                "count": F.coalesce("now_count", "count"),
                "last_seen": F.coalesce(F.greatest("now_seen", "last_seen"), F.lit(oldest - 1)),
            }
        )
        known = self._stored(known.select(*earlier.columns), "known")
        min_counts = self._by_feature(
            {index: entry.min_count or self.min_count for index, entry in self.entries.items()}
        )
        new = seen.where((F.col("index") == UNKNOWN_INDEX) & (F.col("count") >= min_counts) & is_active).drop("index")
        known_counts = self._counts(known, F.lit(True), is_active, is_active & ~is_recent)
        new_counts = self._counts(new, F.lit(True), is_recent)

        ids, evicted, admitted = list(others.ids), {}, {}
        for index, entry in self.entries.items():
            (before, active, stale), (new_count, recent_count) = known_counts[index], new_counts[index]
            # As in any warm start, a `max_size` that has been lowered does not shrink the table.
            room = max(entry.max_size, ids[index].rows - FIRST_INDEX) - active if entry.max_size else new_count
            evicted[index] = min(max(recent_count - room, 0), stale)
            admitted[index] = min(new_count, room + evicted[index])
            kept = active - evicted[index]
            changes = {
                "rows": max(ids[index].rows, FIRST_INDEX + kept + admitted[index]),
                "turnover": Turnover(added=admitted[index], retired=before - kept),
            }
            ids[index] = ids[index].model_copy(update=changes)

        staying = known.where(is_active)
        if any(evicted.values()):
            stalest_first = self._numbered(staying, [F.col("last_seen"), F.col("count"), F.col("hash")], "stalest")
            staying = stalest_first.where(F.col("number") >= self._by_feature(evicted)).drop("number")
        spark = rows.sparkSession
        tables = [
            spark.range(FIRST_INDEX, ids[index].rows).select(
                F.lit(index).alias("feature"), F.col("id").cast("int").alias("index")
            )
            for index in self.entries
        ]
        free = reduce(lambda left, right: left.unionByName(right), tables).join(
            staying, ["feature", "index"], "left_anti"
        )
        arriving = self._numbered(new, [is_recent.desc(), F.col("count").desc(), F.col("hash")], "new")
        arriving = arriving.where(F.col("number") < self._by_feature(admitted)).join(
            self._numbered(free, [F.col("index")], "free"), ["feature", "number"], "inner"
        )
        entries = staying.withColumn("is_new", F.lit(False)).unionByName(
            arriving.drop("number").withColumn("is_new", F.lit(True))
        )

        size = sum(feature.rows - FIRST_INDEX for feature in ids if not feature.hashed)
        part_bits = math.ceil(math.log2(max(size / keys_per_shard, 1)))
        parts = self._write(entries, others_folder, folder, part_bits)
        features = others.model_copy(update={"ids": tuple(ids), "part_bits": part_bits, "parts": parts})
        features.write(storage.join(folder, FILE_NAME))
        return features

    def _activity(self, rows: DataFrame, features: FittedFeatures, now: int) -> DataFrame:
        """Return each id of the rows with its count, its latest time, and its index in the parent's vocabulary."""
        chosen = {index: features.ids[index] for index in self.entries}
        names = list(dict.fromkeys(name for feature in chosen.values() for name in feature.columns))
        parent_folder = self.parent_folder
        column_counts = [len(feature.columns) for feature in features.ids]

        def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in large_batches(batches):
                times = batch.columns[-1].to_numpy()
                for index, feature in chosen.items():
                    keys, lengths = feature.keys(columns_of(batch, names))
                    pairs = pa.table({"key": keys, "time": times if lengths is None else np.repeat(times, lengths)})
                    totals = pairs.drop_null().group_by("key").aggregate([("time", "count"), ("time", "max")])
                    distinct = totals["key"].combine_chunks()
                    salts = np.full(len(distinct), salt_of(feature.name))
                    indices = np.full(len(distinct), UNKNOWN_INDEX, np.int32)
                    if parent_folder:
                        indices = shared_encoder(parent_folder).vocabulary.look_up_any_spelling(distinct, salts)
                    entries = {
                        "hash": hash_keys(distinct, salts),
                        "feature": np.full(len(distinct), index, np.int32),
                        "key": distinct,
                        "index": indices,
                        "count": totals["time_count"],
                        "last_seen": totals["time_max"],
                    }
                    yield from with_digests(pa.table(entries), column_counts).to_batches()

        inputs = with_positional_names(rows, [*names, F.least(F.unix_micros(column(self.time)), F.lit(now))])
        counted = map_batches(inputs, count, _ENTRIES).groupBy("hash", "feature", "digest", "members", "index")
        return counted.agg(F.sum("count").alias("count"), F.max("last_seen").alias("last_seen"))

    def _parent_entries(self, rows: DataFrame) -> DataFrame:
        folder, positions = self.parent_folder, list(self.entries)
        parts = FittedFeatures.read(storage.join(folder, FILE_NAME)).parts if folder else ()

        def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for number in (number for batch in batches for number in batch["id"].to_pylist()):
                entries = shared_encoder(str(folder)).vocabulary.activity_in(parts[number]).drop_columns(["is_new"])
                entries = entries.filter(pc.is_in(entries["feature"], pa.array(positions, pa.int32())))
                yield from entries.to_batches()

        return rows.sparkSession.range(len(parts), numPartitions=max(len(parts), 1)).mapInArrow(read, _ENTRIES)

    def _write(self, entries: DataFrame, others_folder: str, folder: str, part_bits: int) -> tuple[int, ...]:
        positions = list(self.entries)

        def write(part: int, shard: pa.Table) -> bool:
            others = shared_encoder(others_folder).vocabulary.entries_of(part, part_bits=part_bits)
            others = others.filter(pc.invert(pc.is_in(others["feature"], pa.array(positions, pa.int32()))))
            own = shard.filter(shard["hash"].is_valid()).select(ACTIVITY_SCHEMA.names).cast(ACTIVITY_SCHEMA)
            together = pa.concat_tables([with_activity_columns(others), own])
            if together.num_rows:
                write_shard(folder, part, together)
            return together.num_rows > 0

        every_part = entries.sparkSession.range(2**part_bits, numPartitions=1).toDF("part")
        parted = entries.withColumn("part", F.shiftright("hash", HASH_BITS - part_bits)).unionByName(
            every_part, allowMissingColumns=True
        )
        return write_shards(parted, write, tasks=2**part_bits)

    def _numbered(self, frame: DataFrame, order: list[Column], name: str) -> DataFrame:
        return numbered(frame, within=["feature"], order=order, scratch=f"{self.scratch}/turnover-{name}")

    def _counts(self, frame: DataFrame, *conditions: Column) -> dict[int, list[int]]:
        rows = frame.groupBy("feature").agg(*map(F.count_if, conditions)).collect()
        return {index: [0] * len(conditions) for index in self.entries} | {index: counts for index, *counts in rows}

    def _by_feature(self, values: Mapping[int, int]) -> Column:
        pairs = [part for index, value in values.items() for part in (F.lit(index), F.lit(value).cast("long"))]
        return F.create_map(*pairs)[F.col("feature")]

    def _stored(self, frame: DataFrame, name: str) -> DataFrame:
        return materialized(frame, f"{self.scratch}/turnover-{name}")
