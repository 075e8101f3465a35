"""`score`: every row of a source, with what the model says of it."""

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
    # Several models' scores can stand in one table, each beside its version.
    added = (name, VERSION if name == "score" else f"{name}_{VERSION}", *[RANK] * bool(group))
    if group:
        require(source.frame, [RequiredColumn(group, "id", "--group")], source=source.name)
        renamed = [f"retrieval_{own}" if normalized_name(own) in added else own for own in source.frame.columns]
        source = replace(source, frame=source.frame.toDF(*renamed))
    if taken := [own for own in source.frame.columns if normalized_name(own) in map(normalized_name, added)]:
        raise RecSparkError(
            f"{source.name} has a column named {normalized_name(taken[0])!r} already. Name the new one with --column."
        )

    scored = family.score(source, bundle, runtime, name=name)
    if group:
        tie_break = F.xxhash64(*(column(own).cast("string") for own in scored.columns))
        order = Window.partitionBy(column(group)).orderBy(column(name).desc_nulls_last(), tie_break)
        scored = scored.withColumn(RANK, F.row_number().over(order))
        scored = scored.where(F.col(RANK) <= top) if top else scored
    return with_version(scored, version, name=added[1])
