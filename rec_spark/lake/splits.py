"""Which rows train, which validate and which test."""

from collections.abc import Collection

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.data import Split, seconds
from rec_spark.lake.columns import column

PART, ROW_HASH, _TIME = "_rec_spark_part", "_rec_spark_hash", "_rec_spark_time"


def row_hash(frame: DataFrame, *, numbers: Collection[str]) -> Column:
    """A hash of a row's values, whatever the order of its columns, its partition, or the types of its ids."""
    fields = sorted(frame.schema, key=lambda field: field.name.casefold())
    return F.xxhash64(
        *(
            column(field.name)
            if field.name in numbers or isinstance(field.dataType, T.TimestampType)
            else column(field.name).cast("string")
            for field in fields
        )
    )


def list_hash(group: str) -> Column:
    return F.xxhash64(column(group).cast("string"))


def uniform(hashed: Column, *salts: int | str) -> Column:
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


def time_cutoffs(frame: DataFrame, split: Split, sizes: tuple[float, float], *, time: str) -> tuple[int, int]:
    """The last microsecond of training, and of validation."""
    micros, (validation, test) = F.unix_micros(column(time)), sizes
    if by_duration(split):
        last = frame.agg(F.max(micros)).collect()[0][0]
        return int(last - (validation + test) * 10**6), int(last - test * 10**6)
    quantiles = F.percentile_approx(
        micros, [max(round(1.0 - held, 9), 0.0) for held in (validation + test, test)], 100_000
    )
    first, second = frame.agg(quantiles).collect()[0][0]
    return first, second


def with_random_part(frame: DataFrame, sizes: tuple[float, float], *, seed: int, group: str | None) -> DataFrame:
    draw = uniform(list_hash(group) if group else F.col(ROW_HASH), seed)
    return frame.withColumn(PART, _part(is_test=draw < sizes[1], is_held_out=draw < sum(sizes)))


def with_part_by_time(frame: DataFrame, cutoffs: tuple[int, int], *, time: str, group: str | None) -> DataFrame:
    """Rows with equal times stay together, and a list goes by its last row, so training sees nothing later."""
    micros = _list_time(time, group)
    return frame.withColumn(PART, _part(is_test=micros > cutoffs[1], is_held_out=micros > cutoffs[0]))


def with_last_rows_held_out(
    frame: DataFrame, sizes: tuple[float, float], *, user: str, time: str, group: str | None
) -> DataFrame:
    """Hold out each user's last rows, or last lists. A user's first always trains."""
    tie_break = list_hash(group) if group else F.col(ROW_HASH)
    users = Window.partitionBy(column(user))
    ordinal = F.dense_rank if group else F.row_number
    timed = frame.withColumn(_TIME, _list_time(time, group))
    placed = timed.withColumn(PART, ordinal().over(users.orderBy(F.desc(_TIME), tie_break)))
    from_end = F.when(F.col(PART) < F.max(PART).over(users), F.col(PART))
    return placed.withColumn(PART, _part(is_test=from_end <= sizes[1], is_held_out=from_end <= sum(sizes))).drop(_TIME)


def _list_time(time: str, group: str | None) -> Column:
    micros = F.unix_micros(column(time))
    return F.max(micros).over(Window.partitionBy(column(group))) if group else micros


def _part(*, is_test: Column, is_held_out: Column) -> Column:
    return F.when(is_test, "test").when(is_held_out, "validation").otherwise("train")
