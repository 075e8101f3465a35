"""The rows that a config asks for: its columns, typed, selected, joined and split."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config import Config
from rec_spark.config.data import PARTS
from rec_spark.config.needs import NUMBER_KINDS, Need, names_of
from rec_spark.config.root import LabelledConfig
from rec_spark.errors import RecSparkError
from rec_spark.lake import splits
from rec_spark.lake.columns import FAULT, Spelling, as_text, column, opaque, parsed, respelled, rows_where
from rec_spark.lake.joins import Side, with_sides
from rec_spark.lake.periods import Timeline
from rec_spark.lake.splits import PART, ROW_HASH
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Ingested

_RAW, _WHY, _UNPARSED = "_rec_spark_raw", "_rec_spark_why", "_rec_spark_unparsed"


def needs_within(frame: DataFrame, needs: list[Need]) -> list[Need]:
    return [need for need in needs if need.name in frame.columns]


def readable(frame: DataFrame, needs: list[Need], spelling: Spelling) -> DataFrame:
    """The rows with no fault, typed."""
    values, fault = parsed(frame, needs, spelling)
    typed = [values.get(name, column(name)).alias(name) for name in frame.columns if name != FAULT]
    return rows_where(frame, fault.isNull()).select(*typed)


def selected(
    frame: DataFrame, config: Config, needs: list[Need], spelling: Spelling, *, limit: int | None = None
) -> tuple[DataFrame, DataFrame]:
    """The rows that `data.where` keeps, and of those the readable ones, typed and sampled.

    Applying it to its own second result changes nothing, so a copied source and a pinned one are read alike.
    """
    if config.data.where:
        values, fault = parsed(frame, needs, spelling)
        typed = [values.get(name, column(name)).alias(name) for name in frame.columns if name != FAULT]
        # The condition is on typed values. An unreadable row that it cannot judge is kept, to be rejected in the open.
        unparsed = column(FAULT).isNotNull() if FAULT in frame.columns else F.lit(False)
        judged = frame.select(*typed, F.struct("*").alias(_RAW), fault.alias(_WHY), unparsed.alias(_UNPARSED))
        meets = F.coalesce(F.expr(config.data.where), F.col(_WHY).isNotNull())
        frame = rows_where(judged, F.when(F.col(_UNPARSED), True).otherwise(meets)).select(f"{_RAW}.*")
    frame = frame.limit(limit) if limit else frame
    rows = readable(frame, needs, spelling)
    if config.data.sample:
        numbers = names_of(needs, kinds=NUMBER_KINDS)
        unit = splits.list_hash(config.group) if config.group else splits.row_hash(rows, numbers=numbers)
        rows = rows_where(rows, splits.uniform(unit, "sample") < config.data.sample)
    return frame, rows


@dataclass(frozen=True)
class Stored:
    """The ingested tables."""

    context: Context
    ingested: Ingested

    def columns(self) -> list[str]:
        """Of the main source and the side tables."""
        roles = [role for role in self.ingested.sources if role not in PARTS[1:]]
        return list(dict.fromkeys(name for role in roles for name in self._table(role).columns))

    def rows(self, role: str = "train", *, also: Collection[str] = ()) -> DataFrame:
        """A source's rows within the period, with `ROW_HASH`, and the side tables' columns that are needed."""
        config, data = self.context.config, self.context.config.data
        needs = config.needs(self.columns(), main=role == "train")
        frame = respelled(self._table(role), names_of(needs), source=role)
        if role == "train" and config.time_column:
            frame = Timeline(frame, config.time_column, data).within(self.ingested.period)
        _, frame = selected(frame, config, needs_within(frame, needs), Spelling(data.decimal, data.time_format))
        # Hashed before the joins, a row keeps its split when a side table changes.
        frame = frame.withColumn(ROW_HASH, opaque(splits.row_hash(frame, numbers=names_of(needs, kinds=NUMBER_KINDS))))
        sides = []
        for number, join in enumerate(data.joins):
            table = self._table(f"join{number}")
            typed = readable(table, side_needs(table, join.key, needs), Spelling(join.decimal, join.time_format))
            sides.append(Side(join.source, typed, join.key))
        return with_sides(frame, sides, [*names_of(needs), *also])

    def every_row(self, *, also: Collection[str] = ()) -> DataFrame:
        """Of the main source and of any held-out ones, in the columns that they share."""
        return _union([self.rows(role, also=also) for role in PARTS if role in self.ingested.sources])

    def _table(self, role: str) -> DataFrame:
        config, table = self.context.config, self.context.resolved(self.ingested.sources[role].table)
        return respelled(table.read(self.context.spark), wanted_names(config), source=table.location)


def wanted_names(config: Config) -> list[str]:
    return [*names_of(config.needs()), *(name for join in config.data.joins for name in join.key)]


def side_needs(table: DataFrame, key: Collection[str], needs: list[Need]) -> list[Need]:
    """A side table gives features. A label or a time that it lacked for some key would be missed in silence."""
    features = [need for need in needs_within(table, needs) if need.kind in ("id", "ids", "text", "number")]
    return [*(Need(name, "key", "data.joins") for name in key), *(need for need in features if need.name not in key)]


@dataclass(frozen=True)
class Rows:
    frame: DataFrame
    """The needed columns, `PART` and `ROW_HASH`."""
    columns: list[str]
    """All that the sources have."""
    cutoffs: tuple[int, int] | None
    list_key: Column | None

    def part(self, *names: str) -> DataFrame:
        return self.frame.where(F.col(PART).isin(*names))


def split_rows(
    context: Context,
    config: LabelledConfig,
    ingested: Ingested,
    *,
    cutoffs: tuple[int, int] | None = None,
    also: Collection[str] = (),
) -> Rows:
    """Every ingested row with its part. `cutoffs` repeat an earlier split by time, and `also` names more columns."""
    stored, group = Stored(context, ingested), config.group
    columns = stored.columns()
    frames = {role: stored.rows(role, also=also) for role in PARTS if role in ingested.sources}
    main, split, time = frames.pop("train"), config.split, str(config.time_column)
    sizes = splits.held_out_sizes(split, frames)
    if split.method == "random":
        main = splits.with_random_part(main, sizes, seed=split.seed, group=group)
    elif split.method == "time":
        cutoffs = cutoffs or splits.time_cutoffs(main, split, sizes, time=time)
        main = splits.with_part_by_time(main, cutoffs, time=time, group=group)
    elif split.method == "last_n":
        user = config.user_column(columns)
        if user is None or user == group:
            raise RecSparkError("split.by must name the user's column, and one user must have several rows or lists.")
        main = splits.with_last_rows_held_out(main, sizes, user=user, time=time, group=group)
    else:
        main = main.withColumn(PART, column(str(split.column)))

    parts = [main, *(frame.withColumn(PART, F.lit(role)) for role, frame in frames.items())]
    names = {*names_of(config.needs(columns)), *also, PART, ROW_HASH}
    frame = _union([own.select(*(column(name) for name in own.columns if name in names)) for own in parts])
    # A list that a column or a second source puts in two splits is one list in each.
    return Rows(frame, columns, cutoffs, F.xxhash64(splits.list_hash(group), F.col(PART)) if group else None)


def example_of(frame: DataFrame, names: list[str], *, rows: int = 2) -> dict[str, list[object]]:
    """A few rows, as a request."""
    as_json = F.to_json(F.struct(*map(column, names)))
    few = [json.loads(row[0]) for row in frame.select(as_json).limit(rows).collect()]
    return {name: [row.get(name) for row in few] for name in names}


def _union(frames: list[DataFrame]) -> DataFrame:
    """Of the columns that all have, as text where their types differ. Spark would read the id `007` as a number."""
    names = [name for name in frames[0].columns if all(name in frame.columns for frame in frames)]
    differs = {name for name in names if len({frame.schema[name].dataType.simpleString() for frame in frames}) > 1}
    alike = [
        frame.select(*((as_text(frame, name) if name in differs else column(name)).alias(name) for name in names))
        for frame in frames
    ]
    return reduce(lambda left, right: left.unionByName(right), alike)
