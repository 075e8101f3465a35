"""Join side tables, such as those of user and item attributes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import as_text, column, is_internal
from rec_spark.lake.ids import canonical

_AT, _LEFT, _RIGHT = "_rec_spark_at", "_rec_spark_left", "_rec_spark_right"
_IS_LATEST, _HAS_MATCH, _VARIANTS = "_rec_spark_is_latest", "_rec_spark_has_match", "_rec_spark_variants"
_TO_THE_MICROSECOND = dict.fromkeys(("timestampFormat", "timestampNTZFormat"), "yyyy-MM-dd HH:mm:ss.SSSSSS")


def as_of_join(left: DataFrame, right: DataFrame, *, on: Sequence[str], time: str) -> DataFrame:
    """Add to `left` the other columns of the latest row of `right` that has the same keys and a strictly earlier time.

    Both sides are sorted together, so the cost does not grow with the number of rows that one key has.
    """
    values = F.struct(*(column(name) for name in right.columns if name not in (*on, time)))
    both = left.select(*on, time, F.struct("*").alias(_LEFT)).unionByName(
        right.select(*on, time, values.alias(_RIGHT)).dropna(subset=list(on)), allowMissingColumns=True
    )
    # Rows with no key match nothing. They are spread by their times, so that they do not all go to one task.
    spread = F.when(F.array_contains(F.array(*(F.col(name).isNull() for name in on)), True), F.col(time))
    so_far = Window.partitionBy(*on, spread).orderBy(time, F.col(_RIGHT).isNotNull())
    latest = F.last(_RIGHT, ignorenulls=True).over(so_far.rowsBetween(Window.unboundedPreceding, 0))
    return both.withColumn(_RIGHT, latest).where(F.col(_LEFT).isNotNull()).select(f"{_LEFT}.*", f"{_RIGHT}.*")


@dataclass(frozen=True)
class SideTable:
    name: str
    frame: DataFrame
    key: Sequence[str]
    any_spelling: Collection[str] = ()
    """The columns of the key in which "7.0" matches 7, and "True" matches true."""
    is_computed: bool = False
    """Whether it comes from the events, so that its keys are unique, and a key that it lacks is merely new."""
    holds_ids_of: Mapping[str, str] = field(default_factory=dict)
    """For a column whose values are the ids of a column with another name, that name."""
    time: str | None = None
    """The column that says from when each row holds. With one, a key may have many rows."""
    event_time: str | None = None
    """The column of the rows' own time, as a timestamp or in microseconds. Rows without it take the newest values."""

    def columns_for(self, wanted: Collection[str], present: Collection[str]) -> list[str]:
        """Return the `wanted` columns that this table adds to rows that already have the `present` columns."""
        return [name for name in self.frame.columns if name in wanted and name not in (*present, *self.key, self.time)]

    def before(self, micros: int | None) -> "SideTable":
        """Return each key's latest row from before a time, or with None its newest row."""
        if self.time is None:
            return self
        frame = self.frame if micros is None else self.frame.where(F.unix_micros(column(self.time)) < micros)
        newest_first = Window.partitionBy(*(self._text(frame, name) for name in self.key)).orderBy(
            column(self.time).desc()
        )
        latest = frame.withColumn(_IS_LATEST, F.row_number().over(newest_first) == 1).where(_IS_LATEST)
        return replace(self, frame=latest.drop(_IS_LATEST), time=None)

    def with_prefix(self, prefix: str) -> "SideTable":
        """Rename the columns other than the key."""
        names = [name if name in self.key else prefix + name for name in self.frame.columns]
        holds_ids_of = {prefix + name: ids for name, ids in self.holds_ids_of.items()}
        return replace(self, frame=self.frame.toDF(*names), holds_ids_of=holds_ids_of)

    def newest(self) -> "SideTable":
        return self.before(None)

    def with_unique_keys(self) -> "SideTable":
        """Return this very table if no key repeats, or else one without the repeats. Rows that differ are refused."""
        times = {self.time: column(self.time).cast("string")} if self.time else {}
        groups = self.frame.groupBy(*self._keys(), *times.values())
        if groups.count().where(F.col("count") > 1).isEmpty():
            return self
        others = [column(name) for name in self.frame.columns if name not in self.key and not is_internal(name)]
        content = F.to_json(F.struct(F.lit(0), *others), _TO_THE_MICROSECOND)
        variants = groups.agg(F.count_distinct(content).alias(_VARIANTS))
        if differing := variants.where(F.col(_VARIANTS) > 1).limit(1).collect():
            *values, count = differing[0]
            key = ", ".join(f"{name} {value!r}" for name, value in zip([*self.key, *times], values, strict=True))
            advice = "" if self.time else " If the table keeps its history, name the column of its times in `time`."
            raise RecSparkError(
                f"{self.name} has {count} rows with {key} that differ, so a join would repeat rows. Keep one.{advice}"
            )
        return self.without_repeats()

    def without_repeats(self) -> "SideTable":
        """Keep one of the rows with the same key and time, which must be known to be equal."""
        times = [column(self.time).alias(_AT)] if self.time else []
        keyed = self.frame.select("*", *self._keys(), *times)
        added = keyed.columns[len(self.frame.columns) :]
        return replace(self, frame=keyed.dropDuplicates(added).drop(*added))

    def joined_to(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """Left-join this table's `columns` to `rows`. They are null where it has no earlier row with a row's key."""
        if self.time and self.event_time not in rows.columns:
            return self.newest().joined_to(rows, columns)
        side_table = self.frame.select(*self._keys(rows), *map(column, columns))
        key_aliases = side_table.columns[: len(self.key)]
        if not self.time:
            return rows.join(side_table, self._matches(rows), "left").drop(*key_aliases)
        micros = column(str(self.event_time))
        if dict(rows.dtypes)[str(self.event_time)] == "timestamp":
            micros = F.unix_micros(micros)
        keys = {alias: self._text(rows, name) for alias, name in zip(key_aliases, self.key, strict=True)}
        versions = self.frame.select(
            *self._keys(rows), F.unix_micros(column(self.time)).alias(_AT), *map(column, columns)
        )
        joined = as_of_join(rows.withColumns(keys | {_AT: micros}), versions, on=key_aliases, time=_AT)
        return joined.drop(*key_aliases, _AT)

    def match_counts(self, rows: DataFrame) -> tuple[int, int]:
        """Count the rows that this table has no row for, and all the rows."""
        needed = [name for name in dict.fromkeys([*self.key, self.event_time]) if name and name in rows.columns]
        flagged = replace(self, frame=self.frame.withColumn(_HAS_MATCH, F.lit(True)))
        joined = flagged.joined_to(rows.select(*map(column, needed)), [_HAS_MATCH])
        unmatched, total = joined.agg(F.count_if(F.col(_HAS_MATCH).isNull()), F.count("*")).collect()[0]
        return unmatched, total

    def _keys(self, rows: DataFrame | None = None) -> list[Column]:
        """Return the key as text. Where `rows` has a timestamp, a date or ISO 8601 is spelled as that timestamp."""
        row_types = {} if rows is None else dict(rows.dtypes)
        keys = []
        for index, name in enumerate(self.key):
            text = self._text(self.frame, name)
            if row_types.get(name) == "timestamp":
                text = F.try_to_timestamp(text).cast("string")
            keys.append(text.alias(f"_rec_spark_key{index}"))
        return keys

    def _matches(self, rows: DataFrame) -> list[Column]:
        return [self._text(rows, name) == F.col(f"_rec_spark_key{index}") for index, name in enumerate(self.key)]

    def _text(self, frame: DataFrame, name: str) -> Column:
        is_respelled = name in self.any_spelling and dict(frame.dtypes)[name] == "string"
        return canonical(column(name)) if is_respelled else as_text(frame, name)


def with_side_tables(rows: DataFrame, side_tables: Sequence[SideTable], wanted: Collection[str]) -> DataFrame:
    """Add each `wanted` column that `rows` lacks, from the first side table that has it."""
    keys = [name for side_table in side_tables for name in side_table.key]
    for side_table in side_tables:
        columns = side_table.columns_for([*wanted, *keys], rows.columns)
        if columns and set(side_table.key) <= set(rows.columns):
            rows = side_table.joined_to(rows, columns)
    return rows
