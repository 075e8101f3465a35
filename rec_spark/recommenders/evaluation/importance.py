"""Which features matter: how much worse a ranker gets on held-out rows when each feature is shuffled among them."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns, FittedFeatures
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.shards import map_groups
from rec_spark.lake.splits import ROW_HASH, uniform_draw
from rec_spark.recommenders.evaluation.row_metrics import GroundTruth
from rec_spark.recommenders.stored import StoredRecommender

# One task holds the sample. A list counts as one observation, so lists need more rows.
_SAMPLE_ROWS = 20_000
_SAMPLE_ROWS_IN_LISTS = 100_000


def feature_groups(features: FittedFeatures) -> dict[str, list[str]]:
    """Return the columns that are shuffled together. One count would otherwise hide behind the others of its key."""
    groups = {
        f"counts by {' and '.join(count.by)}{f', of {count.kind[1]}' if count.kind else ''}": count.columns
        for count in features.counts
    }
    if features.history:
        groups[features.history.name] = features.history_columns
    for source in features.candidates.sources if features.candidates else ():
        groups[f"rank and score in {source.name}"] = source.columns
    grouped = {name for names in groups.values() for name in names}
    return {name: [name] for name in features.columns if name not in grouped} | groups


def permutation_importance(
    held_out: DataFrame,
    stored: StoredRecommender,
    truth: GroundTruth,
    *,
    row_count: int,
) -> dict[str, float]:
    """Return how much each feature's shuffling costs in the task's first metric, with the greatest cost first."""
    task, statistics, list_key = truth.task, truth.statistics, truth.list_key
    features = stored.features
    groups = feature_groups(features)
    # With fewer than three features, importances say nothing.
    if len(groups) < 3:
        return {}
    key = F.col(list_key or ROW_HASH)
    size = _SAMPLE_ROWS if list_key is None else _SAMPLE_ROWS_IN_LISTS
    names, has_lists = list(dict.fromkeys([*features.columns, *truth.columns])), list_key is not None
    sampled = held_out.where(uniform_draw(key, "importance") < size / row_count)
    sample = with_positional_names(sampled, [*names, key, F.col(ROW_HASH), F.lit(0)])
    *_, key_column, order_column, _constant_column = sample.columns
    model = stored.on_workers()
    metrics, metric = task.metric_accumulator(statistics), task.validation_metrics[0]

    def measure(rows: pa.Table) -> pa.Table:
        batch = rows.sort_by([(key_column, "ascending"), (order_column, "ascending")]).combine_chunks().to_batches()[0]
        columns = columns_of(batch, names)
        lengths = np.unique(batch[key_column].to_numpy(), return_counts=True)[1] if has_lists else None

        def merit(changed: Columns) -> float:
            totals = np.zeros(metrics.size)
            logits = model().logits({**columns, **changed})
            metrics.add(totals, logits, truth.labels_of(columns), lengths, truth.weights_of(columns))
            return metric.merit(metrics.summarize(totals).get(metric.name, 0.0))

        order = np.random.default_rng(0).permutation(batch.num_rows)
        intact = merit({})
        costs = [intact - merit({name: columns[name].take(order) for name in group}) for group in groups.values()]
        return pa.table({"feature": list(groups), "cost": costs})

    costs = map_groups(
        sample, measure, "feature string, cost double", workers=model.workers(sample.sparkSession)
    ).collect()
    return dict(sorted(map(tuple, costs), key=lambda pair: -pair[1]))
