"""Assign rows to the training, validation and test splits."""

import itertools
from collections.abc import Collection
from datetime import datetime, timezone

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.data import Split, seconds
from rec_spark.errors import RecSparkError
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.lake.xxhash import xxhash64
from rec_spark.terminal import warn

SPLIT = "_rec_spark_part"
ROW_ID = "_rec_spark_id"
"""The row's identity, which decides a random split and a sample."""
ROW_HASH = "_rec_spark_hash"
"""The hash that shuffles rows and breaks ties. It is `ROW_ID`, unless `split.key` lets several rows share that."""
EVENT_ORDER = "_rec_spark_event_order"
"""The order of a user's events of one time, if `data.order` or a list in a cell gives one. `ROW_HASH` rises with it."""
LIST_HASH = "_rec_spark_list"
_TIME = "_rec_spark_time"

_AFTER_ALL_ROWS = 2**62
# At most this many rows, and this share of all, can be strays: rows that follow the others after a long gap.
_MOST_STRAYS = 100
_MOST_STRAY_SHARE = 0.01
_STRAY_GAP_SECONDS = 90 * 86_400


def uniform_draw(hashed: Column, *salts: int | str) -> Column:
    """Return a pseudo-random number in [0, 1) that depends only on the hash and the salts."""
    return F.shiftrightunsigned(F.xxhash64(hashed, *(F.lit(str(salt)) for salt in salts)), 11) / 2.0**53


def uniform_draws(hashes: np.ndarray, salt: int | str) -> np.ndarray:
    """Do in a task what `uniform_draw` does."""
    return (xxhash64(hashes, str(salt)).view(np.uint64) >> np.uint64(11)) / 2.0**53


def held_out_sizes(split: Split, separate_sources: Collection[str]) -> tuple[float, float]:
    """Return how much validation and test take from the main source, as shares, seconds or rows by the method.

    A split that is among `separate_sources` has a source to itself, and takes nothing.
    """
    validation: float
    test: float
    if split.method == "last_n":
        validation, test = (1 if size is None else int(size) for size in (split.validation, split.test))
    elif by_duration(split):
        validation, test = (seconds(size or 0) for size in (split.validation, split.test))
    else:
        _, validation, test = split.fractions
    if "validation" in separate_sources:
        validation = 0
    if "test" in separate_sources:
        test = 0
    return validation, test


def by_duration(split: Split) -> bool:
    return split.method == "time" and (split.validation, split.test) != (None, None)


def time_cutoffs(
    frame: DataFrame, split: Split, sizes: tuple[float, float], *, time: str, ignore_strays: bool = True
) -> tuple[int, int]:
    """Return the last microsecond of training and that of validation. Rows in the far future do not move them."""
    validation, test = sizes
    times = frame.select(F.unix_micros(column(time)).alias("micros"))
    oldest, newest, row_count = times.agg(F.min("micros"), F.max("micros"), F.count("*")).collect()[0]
    if oldest == newest and any(sizes):
        raise RecSparkError(
            f"Every row has the same {time}, so a split by time cannot hold any out. "
            "Check data.time, or set `split.method: random`."
        )
    if by_duration(split):
        if ignore_strays:
            gap = max(validation + test, _STRAY_GAP_SECONDS) * 10**6
            newest = _newest_ignoring_strays(times, row_count, gap=gap, name=time)
        training_end = int(newest - (validation + test) * 10**6)
        validation_end = int(newest - test * 10**6)
    else:
        quantiles = [max(round(1.0 - held_out, 9), 0.0) for held_out in (validation + test, test)]
        training_end, validation_end = times.agg(F.percentile_approx("micros", quantiles, 100_000)).collect()[0][0]
        if validation and training_end == (validation_end if test else newest):
            # So many rows share that time, as with dates, that validation would have none. It takes those.
            earlier = times.where(F.col("micros") < training_end).agg(F.max("micros")).collect()[0][0]
            training_end = training_end if earlier is None else earlier
    if not test:
        validation_end = _AFTER_ALL_ROWS
    if not test and not validation:
        training_end = _AFTER_ALL_ROWS
    return training_end, validation_end


def _newest_ignoring_strays(times: DataFrame, row_count: int, *, gap: float, name: str) -> int:
    """Return the latest time, ignoring rows dated after tomorrow, and a few that come `gap` after all the others."""
    most_strays = min(_MOST_STRAYS, int(row_count * _MOST_STRAY_SHARE))

    def latest_of(candidates: DataFrame) -> list[int]:
        return [row.micros for row in candidates.orderBy(F.desc("micros")).limit(most_strays + 1).collect()]

    latest = latest_of(times.where(F.col("micros") < tomorrow())) or latest_of(times)
    before_gaps = [earlier for later, earlier in itertools.pairwise(latest) if later - earlier > gap]
    newest = before_gaps[-1] if before_gaps else latest[0]
    if stray_count := times.where(F.col("micros") > newest).count():
        split_end = datetime.fromtimestamp(newest / 10**6, timezone.utc)
        warn(
            f"{stray_count:,} rows have a {name} in the far future. They are held out, and the split ends at the "
            f"newest of the others, {split_end:%Y-%m-%d %H:%M} UTC."
        )
    return newest


def with_random_split(frame: DataFrame, sizes: tuple[float, float], *, seed: int, whole_lists: bool) -> DataFrame:
    """Add `SPLIT` by a seeded hash of the row's identity, or of its list."""
    validation, test = sizes
    draw = uniform_draw(F.col(LIST_HASH if whole_lists else ROW_ID), seed)
    return frame.withColumn(SPLIT, _split_name(is_test=draw < test, is_held_out=draw < validation + test))


def with_time_split(frame: DataFrame, cutoffs: tuple[int, int], *, time: str, whole_lists: bool) -> DataFrame:
    """Add `SPLIT` by time, so that training sees nothing later than a held-out row.

    Rows with equal times stay together, and a list goes by the time of its last row.
    """
    training_end, validation_end = cutoffs
    micros = _list_time(time, whole_lists)
    return frame.withColumn(SPLIT, _split_name(is_test=micros > validation_end, is_held_out=micros > training_end))


def with_last_rows_held_out(
    frame: DataFrame, sizes: tuple[float, float], *, user: str, time: str, whole_lists: bool, ties: Column
) -> DataFrame:
    """Add `SPLIT`, holding out each user's last rows or last lists. A user's first one always goes to training.

    `ties` sorts the rows of one instant from the last to the first.
    """
    validation, test = sizes
    by_user = Window.partitionBy(column(user))
    if whole_lists:
        rank = F.dense_rank().over(by_user.orderBy(F.desc(_TIME), LIST_HASH))
    else:
        rank = F.row_number().over(by_user.orderBy(F.desc(_TIME), ties))
    # `SPLIT` first holds the rank from the newest. The user's oldest gets a null instead, which is never held out.
    ranked = frame.withColumn(_TIME, _list_time(time, whole_lists)).withColumn(SPLIT, rank)
    from_end = F.when(F.col(SPLIT) < F.max(SPLIT).over(by_user), F.col(SPLIT))
    split_name = _split_name(is_test=from_end <= test, is_held_out=from_end <= validation + test)
    return ranked.withColumn(SPLIT, split_name).drop(_TIME)


def _list_time(time: str, whole_lists: bool) -> Column:
    micros = F.unix_micros(column(time))
    return F.max(micros).over(Window.partitionBy(LIST_HASH)) if whole_lists else micros


def _split_name(*, is_test: Column, is_held_out: Column) -> Column:
    return F.when(is_test, "test").when(is_held_out, "validation").otherwise("train")
