"""`score`: add the model's score to every row of a source."""

from dataclasses import replace

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.inference_inputs import VERSION, open_input, with_version
from rec_spark.errors import RecSparkError
from rec_spark.family import CanScore
from rec_spark.lake.columns import column, normalized_name
from rec_spark.serving.runtime import Runtime, check_top
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context

RANK = "rank"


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
    # One table can hold the scores of several models, so each score column has its own version column.
    version_column = VERSION if name == "score" else f"{name}_{VERSION}"
    new_columns = [name, version_column]
    if group:
        new_columns.append(RANK)
        require(source.frame, [RequiredColumn(group, "id", "--group")], source=source.name)
        # The input may be the output of `recommend`, whose score, rank and version are kept under a prefix.
        renamed = [
            f"retrieval_{column_name}" if normalized_name(column_name) in new_columns else column_name
            for column_name in source.frame.columns
        ]
        source = replace(source, frame=source.frame.toDF(*renamed))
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
