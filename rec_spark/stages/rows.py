"""The rows that a config asks for: its columns, typed, selected and split."""

from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config import Config
from rec_spark.config.features import Features, is_glob
from rec_spark.errors import RecSparkError
from rec_spark.lake import splits
from rec_spark.lake.columns import FAULT, NUMBER_KINDS, Kind, Need, Spelling, column, parsed, respelled, rows_where
from rec_spark.lake.splits import PART, ROW_HASH
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Ingested

_RAW, _WHY, _UNPARSED = "_rec_spark_raw", "_rec_spark_why", "_rec_spark_unparsed"


def needs_of(config: Config, features: Features, *, main: bool = True) -> list[Need]:
    """The columns that a source must have. Only the `main` one is split."""
    label, split = config.label, config.split
    label_kind: Kind = "label" if label.binarize is not None else "amount" if label.group else "binary"
    named: list[tuple[str | None, Kind, str]] = [
        (label.column, label_kind, "label.column"),
        (label.weight, "amount", "label.weight"),
        (label.group, "key", "label.group"),
    ]
    if main:
        named += [
            (config.time_column, "time", "data.time"),
            (split.column, "part", "split.column"),
            (split.by, "id", "split.by"),
        ]
    kinds: dict[str, Kind] = {"categorical": "id", "crosses": "id", "multi_hot": "ids", "numeric": "number"}
    for key, kind in kinds.items():
        named += [(name, kind, f"features.{key}") for entry in getattr(features, key) for name in entry.sources]
    needs = [Need(name, kind, key) for name, kind, key in named if name]
    if any(need.name == config.time_column and need.key.startswith("features") for need in needs):
        raise RecSparkError(
            f"{config.time_column!r} is the rows' time, so it cannot be a feature too. Copy the column."
        )
    return needs


def plain_names(needs: list[Need], *, kinds: tuple[Kind, ...] | None = None) -> list[str]:
    return [need.name for need in needs if not is_glob(need.name) and (kinds is None or need.kind in kinds)]


def selected(
    frame: DataFrame, config: Config, needs: list[Need], spelling: Spelling, *, limit: int | None = None
) -> tuple[DataFrame, DataFrame]:
    """The rows that `data.where` keeps, and of those the readable ones, typed and sampled.

    Applying it to its own second result changes nothing, so a copied source and a pinned one are read alike.
    """
    values, fault = parsed(frame, needs, spelling)
    typed = [values.get(name, column(name)).alias(name) for name in frame.columns if name != FAULT]
    if config.data.where:
        # The condition is on typed values. An unreadable row that it cannot judge is kept, to be rejected in the open.
        unparsed = column(FAULT).isNotNull() if FAULT in frame.columns else F.lit(False)
        judged = frame.select(*typed, F.struct("*").alias(_RAW), fault.alias(_WHY), unparsed.alias(_UNPARSED))
        meets = F.coalesce(F.expr(config.data.where), F.col(_WHY).isNotNull())
        frame = rows_where(judged, F.when(F.col(_UNPARSED), True).otherwise(meets)).select(f"{_RAW}.*")
    frame = frame.limit(limit) if limit else frame
    readable = rows_where(frame, fault.isNull()).select(*typed)
    if config.data.sample:
        group, numbers = config.label.group, plain_names(needs, kinds=NUMBER_KINDS)
        unit = splits.list_hash(group) if group else splits.row_hash(readable, numbers=numbers)
        readable = rows_where(readable, splits.uniform(unit, "sample") < config.data.sample)
    return frame, readable


@dataclass(frozen=True)
class Rows:
    frame: DataFrame
    """The needed columns, `PART` and `ROW_HASH`."""
    features: Features
    cutoffs: tuple[int, int] | None
    list_key: Column | None

    def part(self, name: str) -> DataFrame:
        return rows_where(self.frame, F.col(PART) == name)


def split_rows(context: Context, ingested: Ingested, *, cutoffs: tuple[int, int] | None = None) -> Rows:
    """Every ingested row with its part. `cutoffs` repeat an earlier split by time."""
    config, group = context.config, context.config.label.group
    features, frames = config.features, {}
    for role, source in ingested.sources.items():
        frame = context.resolved(source.table).read(context.spark)
        frame = respelled(frame, plain_names(needs_of(config, features)), source=source.table.location)
        features = config.features_among(frame.columns) if role == "train" else features
        needs = needs_of(config, features, main=role == "train")
        _, frame = selected(frame, config, needs, Spelling(config.data.decimal, config.data.time_format))
        frames[role] = frame.withColumn(
            ROW_HASH, splits.row_hash(frame, numbers=plain_names(needs, kinds=NUMBER_KINDS))
        )

    main, split, time = frames.pop("train"), config.split, str(config.time_column)
    sizes = splits.held_out_sizes(split, frames)
    if split.method == "random":
        main = splits.with_random_part(main, sizes, seed=split.seed, group=group)
    elif split.method == "time":
        cutoffs = cutoffs or splits.time_cutoffs(main, split, sizes, time=time)
        main = splits.with_part_by_time(main, cutoffs, time=time, group=group)
    elif split.method == "last_n":
        main = splits.with_last_rows_held_out(main, sizes, user=_user_column(config, features), time=time, group=group)
    else:
        main = main.withColumn(PART, column(str(split.column)))

    names = list(dict.fromkeys(need.name for need in needs_of(config, features, main=False)))
    parts = [main, *(frame.withColumn(PART, F.lit(role)) for role, frame in frames.items())]
    frame = reduce(lambda left, right: left.unionByName(right), _alike(parts, [*names, PART, ROW_HASH]))
    # A list that a column or a second source puts in two splits is one list in each.
    return Rows(frame, features, cutoffs, F.xxhash64(splits.list_hash(group), F.col(PART)) if group else None)


def _alike(frames: list[DataFrame], names: list[str]) -> list[DataFrame]:
    """The named columns, as text where the frames' types differ. A union would read the id `007` as a number."""
    differs = {name for name in names if len({frame.schema[name].dataType.simpleString() for frame in frames}) > 1}

    def as_text(frame: DataFrame, name: str) -> Column:
        kind, value = frame.schema[name].dataType.typeName(), column(name)
        if kind in ("float", "double"):
            return F.coalesce(
                F.when(value == F.rint(value), value.try_cast("long")).cast("string"),
                F.nanvl(value, F.lit(None)).cast("string"),
            )
        return value.cast("array<string>" if kind == "array" else "string")

    return [
        frame.select(*((as_text(frame, name) if name in differs else column(name)).alias(name) for name in names))
        for frame in frames
    ]


def _user_column(config: Config, features: Features) -> str:
    user = config.split.by or next((entry.name for entry in features.categorical), None)
    if user is None or user == config.label.group:
        raise RecSparkError("split.by must name the user's column, and one user must have several rows or lists.")
    return user


def label_column(config: Config, threshold: float | None) -> Column:
    label = column(config.label.column)
    return label if threshold is None else (label >= threshold).cast("double")
