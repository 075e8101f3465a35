"""Which rows train, which validate and which test."""

import itertools
from collections.abc import Collection
from datetime import UTC, datetime

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.data import Split, seconds
from rec_spark.errors import RecSparkError
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.terminal import warn

SPLIT = "_rec_spark_part"
ROW_ID = "_rec_spark_id"
"""The row's identity, which decides a random split and a sample."""
ROW_HASH = "_rec_spark_hash"
"""Shuffles rows and breaks ties. It is `ROW_ID`, unless `split.key` lets several rows share that."""
LIST_HASH = "_rec_spark_list"
_TIME = "_rec_spark_time"

_AFTER_ALL_ROWS = 2**62
# At most this many rows, and this share of all, can be strays: rows that follow the others after a long gap.
_MOST_STRAYS, _MOST_STRAY_SHARE = 100, 0.01
_STRAY_GAP_SECONDS = 90 * 86_400


def uniform_draw(hashed: Column, *salts: int | str) -> Column:
    """A number in [0, 1) that only the hash and the salts decide."""
    return F.shiftrightunsigned(F.xxhash64(hashed, *(F.lit(str(salt)) for salt in salts)), 11) / 2.0**53


def held_out_sizes(split: Split, own_sources: Collection[str]) -> tuple[float, float]:
    """How much validation and test take from the main source: shares, seconds or rows, by the method."""
    sizes: tuple[float, ...] = split.fractions[1:]
    if split.method == "last_n":
        sizes = tuple(1 if size is None else int(size) for size in (split.validation, split.test))
    elif by_duration(split):
        sizes = tuple(seconds(size or 0) for size in (split.validation, split.test))
    return 0 if "validation" in own_sources else sizes[0], 0 if "test" in own_sources else sizes[1]


def by_duration(split: Split) -> bool:
    return split.method == "time" and (split.validation, split.test) != (None, None)


def time_cutoffs(
    frame: DataFrame, split: Split, sizes: tuple[float, float], *, time: str, ignore_strays: bool = True
) -> tuple[int, int]:
    """The last microsecond of training, and of validation. Rows in the far future do not move them."""
    times, (validation, test) = frame.select(F.unix_micros(column(time)).alias("micros")), sizes
    oldest, newest, count = times.agg(F.min("micros"), F.max("micros"), F.count("*")).collect()[0]
    if oldest == newest and any(sizes):
        raise RecSparkError(f"Every row has the same {time}, so a split by time cannot hold any out. Check data.time.")
    if ignore_strays and by_duration(split):
        newest = _newest_but_strays(times, count, gap=max(validation + test, _STRAY_GAP_SECONDS) * 10**6, name=time)
    if by_duration(split):
        first, second = int(newest - (validation + test) * 10**6), int(newest - test * 10**6)
    else:
        shares = [max(round(1.0 - held_out, 9), 0.0) for held_out in (validation + test, test)]
        first, second = times.agg(F.percentile_approx("micros", shares, 100_000)).collect()[0][0]
    return first if validation or test else _AFTER_ALL_ROWS, second if test else _AFTER_ALL_ROWS


def _newest_but_strays(times: DataFrame, count: int, *, gap: float, name: str) -> int:
    """Return the latest time, ignoring rows dated after tomorrow, and a few that come `gap` after all the others."""
    latest = []
    for candidates in (times.where(F.col("micros") < tomorrow()), times):
        wanted = min(_MOST_STRAYS, int(count * _MOST_STRAY_SHARE)) + 1
        if latest := [row[0] for row in candidates.orderBy(F.desc("micros")).limit(wanted).collect()]:
            break
    before_gaps = [earlier for later, earlier in itertools.pairwise(latest) if later - earlier > gap]
    newest = before_gaps[-1] if before_gaps else latest[0]
    if strays := times.where(F.col("micros") > newest).count():
        warn(
            f"{strays:,} rows have a {name} in the far future. They are held out, and the split ends at the newest of "
            f"the others, {datetime.fromtimestamp(newest / 10**6, UTC):%Y-%m-%d %H:%M} UTC."
        )
    return newest


def with_random_part(frame: DataFrame, sizes: tuple[float, float], *, seed: int, whole_lists: bool) -> DataFrame:
    draw = uniform_draw(F.col(LIST_HASH if whole_lists else ROW_ID), seed)
    return frame.withColumn(SPLIT, _part(is_test=draw < sizes[1], is_held_out=draw < sum(sizes)))


def with_part_by_time(frame: DataFrame, cutoffs: tuple[int, int], *, time: str, whole_lists: bool) -> DataFrame:
    """Rows with equal times stay together, and a list goes by its last row, so training sees nothing later."""
    micros = _list_time(time, whole_lists)
    return frame.withColumn(SPLIT, _part(is_test=micros > cutoffs[1], is_held_out=micros > cutoffs[0]))


def with_last_rows_held_out(
    frame: DataFrame, sizes: tuple[float, float], *, user: str, time: str, whole_lists: bool
) -> DataFrame:
    """Hold out each user's last rows, or last lists. A user's first always trains."""
    users = Window.partitionBy(column(user))
    ordinal, tie_break = (F.dense_rank, LIST_HASH) if whole_lists else (F.row_number, ROW_HASH)
    timed = frame.withColumn(_TIME, _list_time(time, whole_lists))
    placed = timed.withColumn(SPLIT, ordinal().over(users.orderBy(F.desc(_TIME), tie_break)))
    from_end = F.when(F.col(SPLIT) < F.max(SPLIT).over(users), F.col(SPLIT))
    return placed.withColumn(SPLIT, _part(is_test=from_end <= sizes[1], is_held_out=from_end <= sum(sizes))).drop(_TIME)


def _list_time(time: str, whole_lists: bool) -> Column:
    micros = F.unix_micros(column(time))
    return F.max(micros).over(Window.partitionBy(LIST_HASH)) if whole_lists else micros


def _part(*, is_test: Column, is_held_out: Column) -> Column:
    return F.when(is_test, "test").when(is_held_out, "validation").otherwise("train")
