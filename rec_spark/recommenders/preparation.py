"""Split the rows, fit the features on the training split, and write the encoded table."""

import numpy as np
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.datasets.weights import normalized_weight
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake import encoded_table, tables
from rec_spark.recommenders.catalogue import SHARE, catalogue_of, with_item_shares
from rec_spark.recommenders.encoding import encode, split_totals
from rec_spark.recommenders.fitting import fit_features
from rec_spark.recommenders.history import with_history
from rec_spark.recommenders.labels import (
    label_column,
    least_relevant,
    mean_list_length,
    threshold_of,
    weighted_label_mean,
)
from rec_spark.tasks.task import LABEL, WEIGHT, LabelStatistics
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FeatureReport, PreparedData

_ONE = "_rec_spark_one"


def prepare(
    context: Context, config: RecommenderConfig, rows: SplitRows, *, count: int, folder: str, earlier: str | None
) -> PreparedData:
    """`count` is about how many rows there are. The features in `earlier` are only added to."""
    declared, training = config.features_among(rows.columns), rows.in_split("train")
    weight = normalized_weight(config.label, training)
    with context.scratch() as scratch:
        features, labels = fit_features(
            training.withColumn(_ONE, F.lit(1.0)),
            declared,
            label=config.label.column or _ONE,
            min_count=config.model.MIN_COUNT,
            folder=folder,
            scratch=scratch,
            earlier=earlier,
        )
    threshold = threshold_of(config, training, labels) if config.task.has_label else None
    label = label_column(config, threshold)
    list_length = mean_list_length(config, rows, label, weight)
    label_mean = None
    if config.label.weight and config.task.has_label:
        label_mean = weighted_label_mean(config, training, label, weight)

    frame, catalogue = rows.frame, None
    if declared.history:
        frame = with_history(frame, declared.history, time=str(config.time_column))
    sides = config.model.retrieval_sides()
    if sides and config.retrieves(declared):
        columns = features.columns_of(sides.candidate)
        items = catalogue_of(training, columns, time=config.time_column, share=weight / labels.rows)
        catalogue = tables.overwrite(items, context.table_to_write("catalogue"))
        if not config.task.has_label:
            items = catalogue.read(context.spark)
            if items.where(F.col(SHARE) > 0).limit(2).count() < 2:
                raise RecSparkError(f"The training rows have only one {columns[0]}, so there is no choice to learn.")
            frame = with_item_shares(frame, items, columns, rarest=1 / labels.rows)

    targets = {LABEL: label}
    if config.label.weight:
        targets[WEIGHT] = weight
    encoded = encode(frame, features, folder=folder, targets=targets, list_key=rows.list_key, seed=config.split.seed)
    # A history is the one bag whose size is known.
    bag_size = max(declared.history.length if declared.history else 0, encoded_table.USUAL_BAG_SIZE)
    table = encoded_table.write_encoded(
        encoded, context.table_to_write("encoded"), rows=count, list_length=list_length, packed=bag_size
    )
    ids = [layout.ids_column(position) for position in range(len(features.ids))]
    sums = split_totals(table.read(context.spark), unknown_in=ids)

    graded = threshold is None and config.task.has_lists
    facts = LabelStatistics(
        threshold=threshold,
        mean=sums["train"][1] / sums["train"][0] if label_mean is None else label_mean,
        top=max(labels.most, 1.0) if graded else 1.0,
        relevant=least_relevant(config, labels) if graded else 1.0,
        weighted=bool(config.label.weight),
        list_length=list_length,
    )
    _show(config, facts, features)
    return PreparedData(
        table=table,
        label=facts,
        rows={split_name: int(sums[split_name][0]) for split_name in SPLITS},
        split=rows.facts,
        catalogue=catalogue,
        report=_report(features, sums["validation"][2:].reshape(-1, 2)),
    )


def _report(features: FittedFeatures, unknown: np.ndarray) -> tuple[FeatureReport, ...]:
    ids = [
        FeatureReport(
            name=feature.name,
            kind=feature.kind,
            cardinality=feature.rows - FIRST_INDEX,
            null_share=feature.null_share,
            unknown_share=missed / seen if seen else None,
        )
        for feature, (seen, missed) in zip(features.ids, unknown, strict=True)
    ]
    numeric = [
        FeatureReport(
            name=feature.name,
            kind="numeric, log" if feature.log else "numeric",
            null_share=feature.null_share,
        )
        for feature in features.numeric
    ]
    return (*ids, *numeric)


def _show(config: RecommenderConfig, label: LabelStatistics, features: FittedFeatures) -> None:
    # The networks say which tables they need, at the price of importing torch.
    from rec_spark.models.network import build_network, tables_with_weights

    if label.threshold is not None:
        say(
            f"The label is 1 where {config.label.column} is at least {label.threshold:.10g}, "
            f"as in {label.mean:.1%} of training."
        )
    needed = tables_with_weights(build_network(config.model.model_dump(), features).tables).values()
    size = sum(config.train.table_bytes(table.rows, table.width) for table in needed)
    say(f"The tables and their optimizer will need {size / 1e6:,.1f} MB, shared among the ranks.")
