"""Spark column expressions that every package uses."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError
from rec_spark.lake.tables import quoted


def column(name: str) -> Column:
    """The column with exactly this name, whatever dots or quotes it holds."""
    return F.col(quoted(name))


def is_internal(name: str) -> bool:
    """Whether a column is one that rec_spark has added, and not the user's."""
    return name.startswith("_rec_spark")


def as_text(frame: DataFrame, name: str) -> Column:
    """A column of ids, spelt as the encoder spells them, so that 7, 7.0 and "7" are equal and "007" is not."""
    kind, value = frame.schema[name].dataType.typeName(), column(name)
    if kind in ("float", "double", "decimal"):
        whole = F.when(value == F.floor(value), value.try_cast("decimal(38, 0)")).cast("string")
        return F.coalesce(whole, F.when(~F.isnan(value), value.cast("string")))
    return value.cast("array<string>" if kind == "array" else "string")


def optimizer_barrier(number: Column) -> Column:
    """An integer that is made of many columns, hidden from Spark's optimizer.

    That copies what it knows of an expression once for every subset of its columns that a later step renames, and with
    Criteo's 40 it runs out of memory. It leaves alone one that depends on the partition.
    """
    return number + 0 * F.spark_partition_id()


def rows_where(frame: DataFrame, condition: Column) -> DataFrame:
    """A filter whose condition reads many columns."""
    return frame.where(optimizer_barrier(condition.cast("int")) == 1)


def refuse_repeated_names(names: Sequence[str], source: str) -> None:
    folded = [normalized_name(name) for name in names]
    if repeated := [name for name in names if folded.count(normalized_name(name)) > 1]:
        raise RecSparkError(f"{source} has more than one column named {repeated[0]!r}. Rename one.")


def normalized_name(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return " ".join(name.casefold().split())
