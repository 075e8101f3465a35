"""Find the current held-out rows that an earlier model trained on.

A registered model's lineage pins the table versions that it read and says how they were split, so its training rows
can be computed again. Where those tables are gone, only rows later than the last that it saw are known to be new to it.
"""

from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import SPLITS
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.ingested import HELD_OUT_SPLITS, IngestedTables
from rec_spark.datasets.splitting import split_rows
from rec_spark.errors import RecSparkError
from rec_spark.lake import parquet
from rec_spark.lake.columns import column
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.splits import ROW_ID, SPLIT
from rec_spark.sources.identity import KeyColumn, present_in, values_hash
from rec_spark.sources.periods import Period
from rec_spark.sources.values import ValueFormat
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestedSource, IngestManifest, PrepareManifest, SplitParameters
from rec_spark.workspace.model_copies import RegisteredModel

_VALUES_HASH = "_rec_spark_values"


class UnknownTrainingRows(RecSparkError):
    """Raised when there is no way to tell which rows a model trained on."""


def rows_as_ingested_for(context: Context, model: RegisteredModel) -> IngestedTables:
    """Return the tables that a model read, to be opened with the config that it had."""
    earlier = context.with_config(context.config.as_stored(model.settings))
    config = earlier.config
    lineage = model.lineage
    sources = {
        role: IngestedSource(table=table, rows=0, rejected=0)
        for role, table in lineage.delta_versions.items()
        if role != "encoded"
    }
    ingested = IngestManifest(
        settings="",
        inputs="",
        reading="",
        rows=0,
        sources=sources,
        row_key=lineage.row_key,
        time_forms=lineage.time_forms,
    )
    period = lineage.period
    if period is None and config.time_column:
        stored = IngestedTables(earlier, ingested)
        period = stored.timeline(stored.table("train")).period()
    return IngestedTables(earlier, ingested.model_copy(update={"period": period or Period()}))


def write_overlap(
    context: Context,
    config: LabelledConfig,
    ingested: IngestManifest,
    parameters: SplitParameters,
    model: RegisteredModel,
    *,
    folder: str,
) -> dict[str, int]:
    """Store the `ROW_ID` and `SPLIT` of each held-out row that `model` trained on, and count them by split."""
    if _has_same_random_split(config, ingested, model):
        return {}
    try:
        with short_spark_errors(f"reading the rows of version {model.version}"):
            return _write_and_count(_matching_rows(context, config, ingested, parameters, model), folder)
    except RecSparkError as error:
        lineage = model.lineage
        last_seen = lineage.newest
        # After a warm start, a model may know rows past its own training cutoff.
        if lineage.split.cutoffs and not lineage.started_from and not lineage.split.trains_on_all:
            last_seen, _ = lineage.split.cutoffs
        rows = split_rows(context, config, ingested, parameters).in_split(*HELD_OUT_SPLITS)
        if last_seen is None or config.time_column not in rows.columns:
            raise UnknownTrainingRows(
                f"it is not known which rows version {model.version} trained on. {error}"
            ) from error
        return _write_and_count(rows.where(F.unix_micros(column(str(config.time_column))) <= last_seen), folder)


def split_without_overlap(
    context: Context,
    config: LabelledConfig,
    ingested: IngestManifest,
    prepared: PrepareManifest,
    model: RegisteredModel,
    *,
    folder: str,
) -> PrepareManifest:
    """Return `prepared` as if the held-out rows that `model` trained on were training rows."""
    overlap_counts = write_overlap(context, config, ingested, prepared.split, model, folder=folder)
    if not overlap_counts:
        return prepared
    split = prepared.split.model_copy(update={"moved_to_training": (*prepared.split.moved_to_training, folder)})
    row_counts = {split_name: count - overlap_counts.get(split_name, 0) for split_name, count in prepared.rows.items()}
    return prepared.model_copy(update={"split": split, "rows": row_counts})


def _has_same_random_split(config: LabelledConfig, ingested: IngestManifest, model: RegisteredModel) -> bool:
    """Whether every row goes to the same split as it did for the model, so that no table need be read."""
    earlier = config.as_stored(model.settings)
    lineage = model.lineage
    if ingested.row_key is None or lineage.row_key != ingested.row_key or lineage.split != SplitParameters():
        return False
    if any(role in HELD_OUT_SPLITS for role in (*ingested.sources, *lineage.delta_versions)):
        return False
    same_lists = (earlier.group, earlier.splits_within_lists) == (config.group, config.splits_within_lists)
    return config.split.method == "random" and earlier.split == config.split and same_lists


def _matching_rows(
    context: Context,
    config: LabelledConfig,
    ingested: IngestManifest,
    parameters: SplitParameters,
    model: RegisteredModel,
) -> DataFrame:
    """Return the held-out rows that match a training row of `model`, by identity or else by key values."""
    earlier = rows_as_ingested_for(context, model)
    shared_columns = _shared_key_columns(IngestedTables(context, ingested), earlier)
    also = [RequiredColumn(key_column.name, "id", "split.key") for key_column in shared_columns]

    def with_values_hash(frame: DataFrame, frame_config: LabelledConfig) -> DataFrame:
        value_format = ValueFormat.declared_in(frame_config.data)
        return frame.withColumn(_VALUES_HASH, values_hash(frame, shared_columns, value_format))

    earlier_config = config.as_stored(model.settings)
    earlier_rows = split_rows(earlier.context, earlier_config, earlier.ingested, model.lineage.split, also=also)
    trained = with_values_hash(earlier_rows.in_split("train"), earlier_config)

    rows = split_rows(context, config, ingested, parameters, also=also)
    separate_splits = [split_name for split_name in HELD_OUT_SPLITS if split_name in ingested.sources]
    from_main = rows.frame.where(~F.col(SPLIT).isin(*separate_splits)) if separate_splits else rows.frame
    held_out = from_main.where(F.col(SPLIT) != "train")
    if earlier.ingested.row_key == ingested.row_key:
        matches = held_out.join(trained.select(ROW_ID), ROW_ID, "left_semi")
    else:
        matches = with_values_hash(held_out, config).join(trained.select(_VALUES_HASH), _VALUES_HASH, "left_semi")
    if not separate_splits:
        return matches

    # A row of a held-out source that the main source still has too is a duplicate, and not a row that has moved.
    still_in_main = with_values_hash(from_main, config).select(_VALUES_HASH)
    moved = trained.select(_VALUES_HASH).join(still_in_main, _VALUES_HASH, "left_anti")
    separate_matches = with_values_hash(rows.in_split(*separate_splits), config).join(moved, _VALUES_HASH, "left_semi")
    return matches.select(ROW_ID, SPLIT).unionByName(separate_matches.select(ROW_ID, SPLIT))


def _shared_key_columns(current: IngestedTables, earlier: IngestedTables) -> Sequence[KeyColumn]:
    """Return columns by which rows can be matched: those of either key that every source of both models has."""
    tables = [stored.table(role) for stored in (current, earlier) for role in SPLITS if role in stored.ingested.sources]
    for key in (current.ingested.row_key, earlier.ingested.row_key):
        columns: Sequence[KeyColumn] = key.columns if key else ()
        for table in tables:
            columns = present_in(table, columns)
        if columns:
            return columns
    raise RecSparkError("Its rows and today's have no identifying column in common.")


def _write_and_count(rows: DataFrame, folder: str) -> dict[str, int]:
    counted = rows.groupBy(ROW_ID, SPLIT).count()
    stored = parquet.stored(counted, folder)
    return dict(map(tuple, stored.groupBy(SPLIT).agg(F.sum("count")).collect()))
