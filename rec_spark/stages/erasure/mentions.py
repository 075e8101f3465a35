"""Finding the ids in other columns, such as a referrer. The user 7 is not the movie 7, so that takes evidence."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import names_of
from rec_spark.datasets.forgotten import ids_in
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake.columns import is_internal
from rec_spark.lake.ids import canonical
from rec_spark.lake.spark_versions import from_arrow_table
from rec_spark.terminal import say

_ID_TYPES = re.compile(r"string|\w*int|double|decimal.*|array<(string|\w*int)>")
# An address, or a long code of letters and digits, is never another kind of id by chance.
_UNMISTAKABLE = re.compile(r".+@.+\..+|(?=.*\d)(?=.*[a-z])\S{16,}", re.IGNORECASE)
_SERIAL_NUMBER = r"(?i)^(?:id|no)?[\W_]*(\d+)$"
_MIN_SHARED = 5
_MIN_SPACING = 1000


class Overlap(NamedTuple):
    """How the distinct values of another column compare with those of an id column."""

    values: int
    shared: int
    """How many of them the id column has too."""
    spacing: float | None
    """The typical gap between one id and the next, or None if the ids are not numbers."""

    @property
    def is_large(self) -> bool:
        return self.shared >= max(_MIN_SHARED, self.values / 2)


def holds_same_ids(name: str, other: str, overlap: Overlap) -> bool:
    """Any two columns of serial numbers overlap, so for those the name must agree too, as `friend_user_id` does."""
    own_letters, other_letters = (re.sub(r"[\W_]", "", each.lower()) for each in (name, other))
    is_named_after = (
        len(own_letters) > len("uuid") and own_letters.endswith("id") and other_letters.endswith(own_letters)
    )
    return overlap.is_large and (is_named_after or overlap.spacing is None or overlap.spacing >= _MIN_SPACING)


def find_mentions(
    tables: IngestedTables, ids: Mapping[str, pa.Array], *, separators: Mapping[str, str], verbatim: Collection[str]
) -> dict[str, pa.Array]:
    """Return, for each other column that has one of the ids and holds their kind, the ids to forget in it."""
    required = tables.context.config.required_columns(tables.columns())
    no_ids = set(names_of(required)) - set(names_of(required, kinds=("id", "ids", "key", "text")))
    frames = [tables.table(role) for role in tables.ingested.sources]
    types = {name: data_type for frame in frames for name, data_type in frame.dtypes if not is_internal(name)}
    searched = [name for name, data_type in types.items() if name not in no_ids and _ID_TYPES.fullmatch(data_type)]

    def values_of(names: Sequence[str]) -> DataFrame:
        """Return each `value` of the columns, in any table, with the name of its column as `other`."""
        parts = [tables.context.spark.createDataFrame([], "other string, value string")]
        for frame in frames:
            present = [name for name in names if name in frame.columns]
            if pairs := [part for name in present for part in (F.lit(name), ids_in(frame, name, separators))]:
                lists = frame.select(F.explode(F.create_map(*pairs)).alias("other", "values"))
                parts.append(lists.select("other", F.explode("values").alias("value")))
        value = F.when(F.col("other").isin(*verbatim, ""), F.col("value")).otherwise(canonical(F.col("value")))
        return (
            reduce(lambda left, right: left.union(right), parts)
            .select("other", value.alias("value"))
            .where(F.col("value") != "")
        )

    mentions: dict[str, set[str]] = {}
    for name, values in ids.items():
        wanted = F.broadcast(from_arrow_table(tables.context.spark, pa.table({"value": values})))
        found = values_of([other for other in searched if other != name]).join(wanted, "value", "left_semi")
        for other, hits in found.groupBy("other").agg(F.collect_set("value")).collect():
            overlap = _overlap(values_of([name]), values_of([other]))
            if holds_same_ids(name, other, overlap):
                same = set(values.to_pylist())
            else:
                same = set(filter(_UNMISTAKABLE.fullmatch, hits))
            if same:
                say(f"{other} holds ids of {name} too, so they are forgotten there as well.")
                mentions.setdefault(other, set()).update(same)
            elif overlap.is_large and other not in ids:
                say(
                    f"{other} has some of the same numbers, but nothing shows that they are ids of {name}, so they "
                    "stay. If they are, add that column to the input, or leave it out of your source."
                )
    return {name: pa.array(sorted(values), pa.string()) for name, values in mentions.items()}


def _overlap(own: DataFrame, other: DataFrame) -> Overlap:
    is_own, is_other = F.col("is_own"), F.col("is_other")
    both = own.select("value", F.lit(True).alias("own")).union(other.select("value", F.lit(False)))
    distinct = both.groupBy("value").agg(F.max("own").alias("is_own"), F.max(~F.col("own")).alias("is_other"))
    number = F.when(is_own, F.nullif(F.regexp_extract("value", _SERIAL_NUMBER, 1), F.lit("")).cast("double"))
    values, shared, id_count, number_count, quartiles = distinct.agg(
        F.count_if(is_other),
        F.count_if(is_other & is_own),
        F.count_if(is_own),
        F.count(number),
        F.percentile_approx(number, [0.25, 0.75]),
    ).collect()[0]
    is_numeric = 2 * number_count > id_count
    return Overlap(values, shared, 2 * (quartiles[1] - quartiles[0]) / number_count if is_numeric else None)
