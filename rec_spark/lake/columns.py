"""Spark column expressions that every package uses."""

from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.tables import quoted


def column(name: str) -> Column:
    """Return the column with exactly this name, even if the name has dots or backticks."""
    return F.col(quoted(name))


def try_cast(name: str, type_name: str) -> Column:
    """Convert a column to a type, with null where it has no such value, whether or not ANSI mode is on."""
    return F.expr(f"try_cast({quoted(name)} AS {type_name})")


def file_metadata(frame: DataFrame) -> Column:
    """Return what a file reader knows of each row. Spark adds underscores while the source has a column of its name."""
    name = "_metadata"
    while name in map(str.casefold, frame.columns):
        name = f"_{name}"
    return F.col(name)


def as_valid_text(name: str) -> Column:
    """Put U+FFFD in place of bytes that are not UTF-8, as Java does to whatever it searches."""
    return F.regexp_replace(column(name), "^", "")


def is_internal(name: str) -> bool:
    """Whether a column is one that rec_spark has added, and not the user's."""
    return name.startswith("_rec_spark")


def as_text(frame: DataFrame, name: str) -> Column:
    """Return ids as the encoder spells them, so that 7, 7.0 and "7" are equal and "007" is not."""
    type_name = frame.schema[name].dataType.typeName()
    value = column(name)
    if type_name in ("float", "double", "decimal"):
        whole = F.when(value == F.floor(value), try_cast(name, "decimal(38, 0)")).cast("string")
        return F.coalesce(whole, F.when(~F.isnan(value), value.cast("string")))
    return value.cast("array<string>" if type_name == "array" else "string")


def optimizer_barrier(number: Column) -> Column:
    """Hide an integer expression over many columns from Spark's constraint propagation.

    Constraint propagation is exponential in the number of the expression's columns that a later step aliases, and runs
    out of memory at Criteo's 40. A non-deterministic term disables it for this expression.
    """
    return number + 0 * F.spark_partition_id()


def rows_where(frame: DataFrame, condition: Column) -> DataFrame:
    """Filter by a condition over many columns, behind an `optimizer_barrier`."""
    return frame.where(optimizer_barrier(condition.cast("int")) == 1)


def normalized_name(name: str) -> str:
    """Return a column's name in a form for comparison, which ignores letter case and spacing."""
    return " ".join(name.casefold().split())


def with_columns(frame: DataFrame, columns: Mapping[str, Column]) -> DataFrame:
    """Call `withColumns`, which over Spark Connect refuses to add none."""
    return frame.withColumns(dict(columns)) if columns else frame


def distinct_ids(frame: DataFrame, name: str) -> DataFrame:
    """Return a column's distinct values, without null. `dropna` would take a dot in its name for a field's path."""
    return frame.select(column(name)).where(column(name).isNotNull()).distinct()
