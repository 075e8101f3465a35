"""The ingested rows, each with its split."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import SPLITS
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import IngestedTables, union
from rec_spark.errors import RecSparkError
from rec_spark.lake import splits
from rec_spark.lake.columns import column
from rec_spark.lake.splits import LIST_HASH, ROW_HASH, ROW_ID, SPLIT
from rec_spark.lake.tables import glob_escaped
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, SplitParameters

_MOVED = "_rec_spark_moved"


@dataclass(frozen=True)
class SplitRows:
    frame: DataFrame
    """The needed columns, `SPLIT`, `ROW_ID` and `ROW_HASH`."""
    columns: list[str]
    """All that the sources have."""
    facts: SplitParameters
    list_key: Column | None

    def in_split(self, *names: str) -> DataFrame:
        return self.frame.where(F.col(SPLIT).isin(*names))


def split_rows(
    context: Context,
    config: LabelledConfig,
    ingested: IngestManifest,
    facts: SplitParameters | None = None,
    *,
    also: Sequence[RequiredColumn] = (),
) -> SplitRows:
    """Every ingested row with its part. `facts` repeat an earlier split, and `also` names more columns."""
    stored, facts = IngestedTables(context, ingested), facts or SplitParameters()
    columns = stored.columns()
    frames = {role: stored.rows(role, also=also) for role in SPLITS if role in ingested.sources}
    main, split, time = frames.pop("train"), config.split, str(config.time_column)
    sizes, cutoffs = splits.held_out_sizes(split, frames), facts.cutoffs
    # Format 1 had no row key. It kept every list whole, and its splits must be repeated as they were.
    is_format_1 = ingested.row_key is None
    whole_lists = bool(config.group) and (is_format_1 or not config.splits_within_lists)
    if split.method == "random":
        main = splits.with_random_part(main, sizes, seed=split.seed, whole_lists=whole_lists)
    elif split.method == "time":
        cutoffs = cutoffs or splits.time_cutoffs(main, split, sizes, time=time, ignore_strays=not is_format_1)
        main = splits.with_part_by_time(main, cutoffs, time=time, whole_lists=whole_lists)
    elif split.method == "last_n":
        user = config.user_column(columns, is_format_1=is_format_1)
        if user is None or (user == config.group and whole_lists):
            raise RecSparkError("split.by must name the user's column, and one user must have several rows or lists.")
        main = splits.with_last_rows_held_out(main, sizes, user=user, time=time, whole_lists=whole_lists)
    else:
        main = main.withColumn(SPLIT, column(str(split.column)))

    parts = [main, *(frame.withColumn(SPLIT, F.lit(role)) for role, frame in frames.items())]
    names = {*names_of([*config.required_columns(columns), *also]), SPLIT, ROW_ID, ROW_HASH, LIST_HASH}
    frame = union([part.select(*(column(name) for name in part.columns if name in names)) for part in parts])
    for folder in facts.moved_to_training:
        moved = context.spark.read.parquet(glob_escaped(context.path(folder))).select(
            ROW_ID, SPLIT, F.lit(True).alias(_MOVED)
        )
        frame = frame.join(moved, [ROW_ID, SPLIT], "left")
        frame = frame.withColumn(SPLIT, F.when(F.col(_MOVED), "train").otherwise(F.col(SPLIT))).drop(_MOVED)
    # A list with rows in two splits is one list in each.
    list_key = F.xxhash64(F.col(LIST_HASH), F.col(SPLIT)) if config.group else None
    return SplitRows(frame, columns, facts.model_copy(update={"cutoffs": cutoffs}), list_key)
