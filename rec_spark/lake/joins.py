"""Join side tables, such as those of user and item attributes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.ids import canonical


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

    def columns_for(self, wanted: Collection[str], present: Collection[str]) -> list[str]:
        """Return the `wanted` columns that this table adds to rows that already have the `present` columns."""
        return [name for name in self.frame.columns if name in wanted and name not in (*present, *self.key)]

    def require_unique_keys(self) -> None:
        repeated = self.frame.groupBy(*self._keys()).count().where(F.col("count") > 1).limit(1).collect()
        if repeated:
            *values, count = repeated[0]
            key = ", ".join(f"{name} {value!r}" for name, value in zip(self.key, values, strict=True))
            raise RecSparkError(f"{self.name} has {count} rows with {key}, so a join would repeat rows. Keep one.")

    def joined_to(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """Left-join this table's `columns` to `rows`. They are null where the table lacks a row's key."""
        side_table = self.frame.select(*self._keys(rows), *map(column, columns))
        key_aliases = side_table.columns[: len(self.key)]
        return rows.join(side_table, self._matches(rows), "left").drop(*key_aliases)

    def unmatched(self, rows: DataFrame) -> int:
        """Count the rows whose key this table lacks."""
        return rows.join(self.frame.select(*self._keys(rows)), self._matches(rows), "left_anti").count()

    def _keys(self, rows: DataFrame | None = None) -> list[Column]:
        """Return the key as text. Where `rows` has a timestamp, a date or ISO 8601 is spelled as that timestamp."""
        row_types = {} if rows is None else dict(rows.dtypes)
        keys = []
        for index, name in enumerate(self.key):
            text = self._text(self.frame, name)
            if row_types.get(name) == "timestamp":
                text = text.try_cast("timestamp").cast("string")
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
