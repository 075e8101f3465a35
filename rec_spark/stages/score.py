"""`score`: every row of a source, with the model's score."""

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake import inference
from rec_spark.lake.columns import FAULT, Need, column, parsed, require
from rec_spark.lake.rejects import audit
from rec_spark.lake.sniffing import fold
from rec_spark.lake.sources import SourceReader
from rec_spark.serving.runtime import Runtime
from rec_spark.stages.context import Context
from rec_spark.terminal import warn


def score(context: Context, rows: "str | DataFrame", bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
    """The input's columns as they came, and `name`. The few rows that cannot be read are kept, with a null score."""
    features = FittedFeatures.read(storage.join(bundle.features, FILE_NAME))
    numbers, lists = [feature.name for feature in features.numeric], features.list_columns
    needs = [
        Need(own, "number" if own in numbers else "ids" if own in lists else "id", "The model")
        for own in features.columns
    ]
    data = context.config.data.model_copy(update={"version": None})
    source = SourceReader(context.spark, data, context.cache, features.columns, numbers, trust_names=True).open(rows)
    require(source.frame, needs, source=source.name)
    keep = [own for own in source.frame.columns if own != FAULT]
    if fold(name) in map(fold, keep):
        raise RecSparkError(f"{source.name} has a column named {name!r} already. Name the new one with --column.")

    values, fault = parsed(source.frame, needs, source.spelling)
    types = dict(source.frame.dtypes)
    if FAULT in types or any(types[own] == "string" for own in numbers):
        found = audit(source.frame, fault, source=source.name)
        found.require_at_most(data.max_rejected)
        if found.rejected:
            warn(f"{found.rejected:,} rows cannot be read, and get no score. In one, {found.example}.")
    inputs = {own: values.get(own, column(own)) for own in features.columns}
    return inference.with_scores(source.frame, inputs, bundle, runtime, keep=keep, name=name, skip=fault.isNotNull())
