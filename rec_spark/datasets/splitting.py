"""Assign each ingested row to its split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.data import SPLITS
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import HELD_OUT_SPLITS, IngestedTables, union
from rec_spark.datasets.split_files import ScratchFiles, SplitFiles
from rec_spark.errors import RecSparkError
from rec_spark.lake import splits
from rec_spark.lake.columns import column
from rec_spark.lake.data_files import DataFile, frame_of_files
from rec_spark.lake.parquet import read_parquet
from rec_spark.lake.splits import EVENT_ORDER, LIST_HASH, ROW_HASH, ROW_ID, SPLIT
from rec_spark.lake.tasks import ArrowRows
from rec_spark.sources.identity import SOURCE_ORDER
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, SplitParameters

_MOVED, _LIST_KEY = "_rec_spark_moved", "_rec_spark_list_key"


@dataclass(frozen=True)
class SplitRows:
    frame: DataFrame
    """The required columns, `SPLIT`, `ROW_ID` and `ROW_HASH`."""
    columns: list[str]
    """The names of all the columns that the sources have."""
    parameters: SplitParameters
    """The parameters with which `split_rows` repeats this split."""
    list_key: str | None
    """The column of a hash that the rows of one list share. None if the rows do not form lists."""

    files: SplitFiles | ScratchFiles | None = None
    """The same rows in files that tasks can read."""

    def with_frame(self, frame: DataFrame) -> "SplitRows":
        """Return other rows or columns, which only Spark can compute."""
        return replace(self, frame=frame, files=None)

    def in_files(self, files: Sequence[DataFile], schema: StructType) -> "SplitRows":
        spark = self.frame.sparkSession
        return replace(self, frame=frame_of_files(spark, files, schema), files=ScratchFiles(spark, files))

    def in_tasks(self, names: Sequence[str], only: str | None = None) -> ArrowRows:
        """Return some columns of one split or of all, straight from the files where that is possible."""
        names = list(dict.fromkeys(names))
        rows = self.files.rows(names, only) if self.files else None
        return rows or ArrowRows.of_frame(self.in_split(only) if only else self.frame, {name: name for name in names})

    def in_split(self, *names: str) -> DataFrame:
        return self.frame.where(F.col(SPLIT).isin(*names))

    def sizes(self) -> dict[str, int]:
        return dict.fromkeys(SPLITS, 0) | dict(map(tuple, self.frame.groupBy(SPLIT).count().collect()))


def split_rows(
    context: Context,
    config: LabelledConfig,
    ingested: IngestManifest,
    parameters: SplitParameters | None = None,
    *,
    also: Sequence[RequiredColumn] = (),
) -> SplitRows:
    """Return every ingested row with its split. `parameters` repeat an earlier split, and `also` names more columns."""
    parameters = parameters or SplitParameters()
    tables = IngestedTables(context, ingested)
    columns = tables.columns()
    main = tables.rows("train", also=also)
    held_out_sources = {role: tables.rows(role, also=also) for role in HELD_OUT_SPLITS if role in ingested.sources}

    split = config.split
    time = str(config.time_column)
    sizes = splits.held_out_sizes(split, held_out_sources)
    cutoffs = parameters.cutoffs
    whole_lists = bool(config.group) and (parameters.keeps_lists_whole or not config.splits_within_lists)
    if split.method == "random":
        main = splits.with_random_split(main, sizes, seed=split.seed, whole_lists=whole_lists)
    elif split.method == "time":
        cutoffs = cutoffs or splits.time_cutoffs(main, split, sizes, time=time, ignore_strays=parameters.ignores_strays)
        main = splits.with_time_split(main, cutoffs, time=time, whole_lists=whole_lists)
    elif split.method == "last_n":
        user = config.user_column(columns)
        if user is None or (user == config.group and whole_lists):
            raise RecSparkError("split.by must name the user's column, and one user must have several rows or lists.")
        ties = _last_of_ties_first(main, config, ingested)
        main = splits.with_last_rows_held_out(main, sizes, user=user, time=time, whole_lists=whole_lists, ties=ties)
    else:
        main = main.withColumn(SPLIT, column(str(split.column)))

    frames = [main, *(rows.withColumn(SPLIT, F.lit(role)) for role, rows in held_out_sources.items())]
    kept_names = {
        *names_of([*config.required_columns(columns), *config.conditions, *also]),
        SPLIT,
        ROW_ID,
        ROW_HASH,
        LIST_HASH,
        EVENT_ORDER,
        SOURCE_ORDER,
    }
    frame = union([rows.select(*(column(name) for name in rows.columns if name in kept_names)) for rows in frames])
    for folder in parameters.moved_to_training:
        frame = _with_rows_moved_to_training(frame, read_parquet(context.spark, context.path(folder)))
    if parameters.trains_on_all:
        frame = frame.withColumn(SPLIT, F.lit("train"))
    list_key = _LIST_KEY if config.group else None
    if list_key:
        # A list with rows in two splits counts as one list in each.
        frame = frame.withColumn(list_key, F.xxhash64(LIST_HASH, SPLIT))
    parameters = parameters.model_copy(update={"cutoffs": cutoffs})
    return SplitRows(frame, columns, parameters, list_key, SplitFiles(tables, config, parameters, frame.schema))


def _last_of_ties_first(rows: DataFrame, config: LabelledConfig, ingested: IngestManifest) -> Column:
    """Where rows of one instant follow each other, the last is the one that a history would end with."""
    if EVENT_ORDER in rows.columns:
        return F.desc(ROW_HASH)
    if SOURCE_ORDER in rows.columns and ingested.row_key and ingested.row_key.ties_in_source_order:
        return F.desc(SOURCE_ORDER)
    return F.desc(ROW_HASH) if config.keeps_source_order else F.asc(ROW_HASH)


def _with_rows_moved_to_training(frame: DataFrame, moved: DataFrame) -> DataFrame:
    """Set `SPLIT` to `train` in the rows whose `ROW_ID` and `SPLIT` are in `moved`."""
    flagged = frame.join(moved.select(ROW_ID, SPLIT, F.lit(True).alias(_MOVED)), [ROW_ID, SPLIT], "left")
    return flagged.withColumn(SPLIT, F.when(F.col(_MOVED), "train").otherwise(F.col(SPLIT))).drop(_MOVED)
