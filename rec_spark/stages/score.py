"""`score`: add the model's score to every row of a source."""

from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.event_rows import as_rows_to_score
from rec_spark.datasets.inference_inputs import VERSION, open_input, with_version
from rec_spark.errors import RecSparkError
from rec_spark.family import CanScore
from rec_spark.lake.columns import column, normalized_name
from rec_spark.lake.frames import is_in_memory, to_arrow, with_arrow_columns
from rec_spark.lake.session import would_start_local_session
from rec_spark.serving.runtime import Runtime, check_top
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

RANK = "rank"
# Up to here, one process is done before Spark would have started.
_MAX_ROWS_WITHOUT_SPARK = 100_000


def score(
    context: Context,
    family: CanScore,
    rows: "str | DataFrame",
    model: tuple[Bundle, str],
    runtime: Runtime,
    *,
    name: str,
    group: str | None,
    top: int | None,
) -> DataFrame:
    if top is not None:
        check_top(top)
        if not group:
            raise RecSparkError("--top keeps the best rows of each group, so it needs --group.")
    bundle, version = model
    source = open_input(context, rows, family.required_inputs(bundle), optional=(group,) if group else ())
    ingested = context.last_manifest(IngestManifest)
    if ingested and ingested.list_column and isinstance(context.config, RecommenderConfig):
        source = as_rows_to_score(source, context.config, ingested.list_column, group=group)
    version_column = _version_column(name)
    new_columns = [name, version_column]
    if group:
        new_columns.append(RANK)
        require(source.frame, [RequiredColumn(group, "id", "--group")], source=source.name)
        # The input may be the output of `recommend`, whose score, rank and version are kept under a prefix.
        renamed = [
            f"retrieval_{column_name}" if normalized_name(column_name) in new_columns else column_name
            for column_name in source.frame.columns
        ]
        source = source.with_frame(source.frame.toDF(*renamed))
    new_names = set(map(normalized_name, new_columns))
    for existing_name in map(normalized_name, source.frame.columns):
        if existing_name in new_names:
            raise RecSparkError(
                f"{source.name} has a column named {existing_name!r} already. Name the new one with --column."
            )

    scored = family.score(source, bundle, runtime, name=name)
    if group:
        tie_break = F.xxhash64(*(column(column_name).cast("string") for column_name in scored.columns))
        best_first = Window.partitionBy(column(group)).orderBy(column(name).desc_nulls_last(), tie_break)
        scored = scored.withColumn(RANK, F.row_number().over(best_first))
        if top:
            scored = scored.where(F.col(RANK) <= top)
    return with_version(scored, version, name=version_column)


def score_without_spark(family: CanScore, rows: Any, model: tuple[Bundle, str], runtime: Runtime, *, name: str) -> Any:
    """Score a small pandas or polars frame in this process, or return None if that takes a join or any parsing.

    Where Spark is running already it is used, since its driver may have no room for the model.
    """
    if not (is_in_memory(rows) and 0 < len(rows) <= _MAX_ROWS_WITHOUT_SPARK and would_start_local_session()):
        return None
    bundle, version = model
    existing_names = {normalized_name(str(label)) for label in rows.columns}
    required_columns = family.required_inputs(bundle)
    has_every_input = all(required.name in rows.columns for required in required_columns)
    if not has_every_input or len(existing_names) < len(rows.columns):
        return None
    columns = {required.name: to_arrow(rows, required.name) for required in required_columns}
    if not all(_needs_no_parsing(columns[required.name].type, required) for required in required_columns):
        return None
    added = family.score_here(columns, bundle, runtime, name=name)
    if added is None:
        return None
    added = {**added, _version_column(name): pa.repeat(version, len(rows))}
    # The other path has the message for a name that is taken.
    return None if existing_names & set(map(normalized_name, added)) else with_arrow_columns(rows, added)


def _needs_no_parsing(arrow_type: pa.DataType, required: RequiredColumn) -> bool:
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    if required.kind == "vector":
        return False
    if required.kind in NUMBER_KINDS:
        return is_number
    if required.kind == "ids" and (pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)):
        return True
    return is_number or arrow_type in (pa.string(), pa.large_string())


def _version_column(score_column: str) -> str:
    """One table can hold the scores of several models, so each score column has its own version column."""
    return VERSION if score_column == "score" else f"{score_column}_{VERSION}"
