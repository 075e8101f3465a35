"""The quantile bins over which a ranker reads each number."""

import numpy as np
from pyspark.sql import types as T

from rec_spark.datasets.splitting import SplitRows
from rec_spark.features import layout
from rec_spark.features.encoder import encode_numbers
from rec_spark.features.fitted import FittedFeatures
from rec_spark.lake.splits import ROW_HASH, uniform_draws

_SAMPLE_ROWS = 50_000
# In standard deviations. A narrower bin would turn rounding into a signal.
_MIN_BIN_WIDTH = 1e-3


def with_quantiles(features: FittedFeatures, rows: SplitRows, *, bins: int, row_count: float) -> FittedFeatures:
    """Give each numeric feature the edges of its bins, from a sample of the training rows."""
    names = [feature.name for feature in features.numeric]
    if not bins or not names:
        return features
    share = _SAMPLE_ROWS / row_count
    sampled = rows.in_tasks([*names, ROW_HASH], "train").each(
        lambda batch: batch.filter(uniform_draws(batch[ROW_HASH].to_numpy(), "quantiles") < share).select(names)
    )
    sample = sampled.collected(T.StructType([rows.frame.schema[name] for name in names]), most_rows=2 * _SAMPLE_ROWS)
    encoded = encode_numbers(features, {name: sample[index].combine_chunks() for index, name in enumerate(names)})
    numeric = []
    for position, feature in enumerate(features.numeric):
        values = encoded[layout.number_column(position)]
        edges = np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest")
        edges = edges[np.diff(edges, prepend=-np.inf) > _MIN_BIN_WIDTH * values.std()]
        numeric.append(feature.model_copy(update={"quantiles": tuple(edges.tolist())}))
    return features.model_copy(update={"numeric": tuple(numeric)})
