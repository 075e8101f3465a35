"""A config's sources, opened and checked against the columns that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import Column, DataFrame

from rec_spark.config.columns import Need, names_of
from rec_spark.config.data import Join
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import meeting_condition, readable, side_needs, wanted_names
from rec_spark.errors import RecSparkError
from rec_spark.lake.frames import to_spark
from rec_spark.lake.joins import Side
from rec_spark.sources.files import File
from rec_spark.sources.identity import POSITION, RowKey, with_identity
from rec_spark.sources.parsing import parsed, require, respelled
from rec_spark.sources.periods import Period, Timeline
from rec_spark.sources.reader import Source, SourceReader
from rec_spark.sources.rejects import Audit, audit
from rec_spark.workspace.context import Context


@dataclass
class Opened:
    source: Source
    frame: DataFrame
    """All of the source's rows, or of a table those within `period`."""
    needs: list[Need]
    condition: str | None = None
    limit: int | None = None
    period: Period | None = None
    """The time range already applied to `frame`. None for file sources, which are filtered after ingest."""

    @cached_property
    def rows(self) -> DataFrame:
        """The rows that `data.where` and `data.limit` select, as they came."""
        rows = meeting_condition(self.frame, self.condition, self.needs, self.source.spelling)
        return rows.limit(self.limit) if self.limit else rows

    @property
    def fault(self) -> Column:
        return parsed(self.rows, self.needs, self.source.spelling)[1]

    @property
    def readable(self) -> DataFrame:
        return readable(self.rows, self.needs, self.source.spelling).drop(POSITION)

    def identified(self, key: RowKey, *, earlier: DataFrame | None) -> DataFrame:
        """The readable rows with their identities. Numbered before any are left out, they do not depend on that."""
        spelling = self.source.spelling
        rows = with_identity(self.rows if self.limit else self.frame, key, spelling, earlier=earlier)
        return readable(meeting_condition(rows, self.condition, self.needs, spelling), self.needs, spelling)

    @cached_property
    def audit(self) -> Audit:
        return audit(self.rows, self.fault, source=self.source.name, with_digest=self.source.identity is None)


def open_sources(
    context: Context, *, choose: Callable[[str, list[File]], list[File]] | None = None, refresh: bool = False
) -> dict[str, Opened]:
    """By role: `train`, `validation`, `test`, then `join0` and so on. `choose` picks among the main source's files."""
    config, data = context.config, context.config.data
    main = data.source if context.source is None else to_spark(context.spark, context.source)
    if main is None:
        raise RecSparkError("data.source is missing. Name a file or a table there, or pass a DataFrame as `source`.")
    reader = SourceReader(
        context.spark, data, context.cache, wanted_names(config), config.number_patterns, refresh=refresh
    )
    row_reader = replace(reader, with_position=isinstance(config, LabelledConfig))
    first = context.family.reshaped(replace(row_reader, choose=choose).open(main))
    tables = [replace(reader, data=join).open(join.source) for join in data.joins]
    columns = list(
        dict.fromkeys(name for source in (first, *tables) for name in source.frame.columns if name != POSITION)
    )
    sides = [opened_side(table, join, config.needs(columns)) for table, join in zip(tables, data.joins, strict=True)]

    opened = {}
    others = replace(row_reader, data=data.model_copy(update={"version": None}), trust_names=True)
    for role, given in {"train": main, "validation": data.validation, "test": data.test}.items():
        if given is None:
            continue
        source = first if role == "train" else others.open(given)
        needs = config.needs(columns, main=role == "train")
        frame = respelled(source.frame, names_of(needs), source=source.name)
        needs = own_needs(frame, needs, as_sides(sides, data.joins))
        require(frame, needs, source=source.name)
        period = None
        if role == "train" and config.time_column and not isinstance(source.identity, list):
            timeline = Timeline(frame, config.time_column, data)
            frame = timeline.within(period := timeline.period())
        opened[role] = Opened(source, frame, needs, data.where, data.limit, period)
    return opened | {f"join{number}": side for number, side in enumerate(sides)}


def opened_side(source: Source, join: Join, needs: list[Need]) -> Opened:
    needs = side_needs(source.frame, join.key, needs)
    require(source.frame, needs, source=source.name)
    return Opened(source, source.frame, needs)


def as_sides(opened: list[Opened], joins: tuple[Join, ...]) -> list[Side]:
    return [Side(own.source.name, own.readable, join.key) for own, join in zip(opened, joins, strict=True)]


def own_needs(frame: DataFrame, needs: list[Need], sides: list[Side]) -> list[Need]:
    """What `frame` itself must have: all that no side table gives, and the keys to those that give anything."""
    for side in reversed(sides):
        given = names_of(side_needs(side.frame, side.key, needs))
        if joined := side.columns_for(given, frame.columns):
            needs = [need for need in needs if need.name not in joined]
            needs += [Need(name, "id", "data.joins") for name in side.key]
    return needs
