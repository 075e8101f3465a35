"""What every kind does in `prepare`: fit the features on the training split, then write the encoded table."""

from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake import encoded_table
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.trend import SHARE
from rec_spark.past.weights import row_weight, training_mean_weight
from rec_spark.recommenders.encoding import SplitTotals, Target, encode, split_totals
from rec_spark.recommenders.fitting.labels import label_statistics
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.point_in_time import with_counts
from rec_spark.tasks.task import POSITION_COLUMN, WEIGHT, LabelStatistics
from rec_spark.terminal import say
from rec_spark.workspace.manifests import FeatureReport, PreparedData

_WORTH = "_rec_spark_worth"


@dataclass(frozen=True)
class FittedRows:
    """The rows to encode, with all that has been fitted on them."""

    rows: SplitRows
    features: FittedFeatures
    label: LabelStatistics
    targets: dict[str, Target]
    """The encoded table's columns of labels and weights."""
    training_count: float
    weight: Column
    """Each row's weight, scaled to a mean of 1 in training."""
    has_label_mean: bool = True
    """If not, the mean is taken from the encoded table."""
    key_lists: dict[str, str] = field(default_factory=dict)
    """The encoded table's columns of lists of integers, by the columns that they come from."""

    def with_frame(self, frame: DataFrame) -> "FittedRows":
        return replace(self, rows=self.rows.with_frame(frame))


def fit_rows(fitting: Fitting, rows: SplitRows) -> FittedRows:
    """Fit the labels and the features, and store the features. The rows gain their counts, but not their histories."""
    config = fitting.config
    declared = config.features_among(rows.columns)
    mean_weight = training_mean_weight(config.label, rows.in_split("train"))
    weight = row_weight(config.label) / mean_weight
    if kinds := fitting.kinds(rows):
        worth = Events.of(rows.frame, config, "", "").weighted_by(kinds).weight
        weight = worth / rows.in_split("train").agg(F.avg(worth)).collect()[0][0]
        rows = rows.with_frame(rows.frame.withColumn(_WORTH, weight))
    labels = fitting.labels(rows.in_split("train"), weight)
    if counts := fitting.counts(rows, labels):
        rows = with_counts(rows, counts, f"{fitting.scratch}/counts", time=str(config.time_column))
    features, moments = fitting.features(rows, declared, counts=counts, max_rows=fitting.ingested.max_total_rows)
    if config.declared_labels:
        features = features.model_copy(update={"labels": labels, "scores_each_label": bool(config.labels)})
    features = features.model_copy(update={"kinds": kinds, "positions": fitting.positions(rows)})
    label = label_statistics(config, rows, labels, moments, weight)

    has_positives = config.task.has_label and not (labels and labels[0].kind == "regression")
    least_positive = label.relevant if label.threshold is None else label.threshold
    features = fitting.store(features, declared, min_label=least_positive if has_positives else None)
    # With implicit feedback, the label's column holds the item's share.
    values = [Target(each.column, each.threshold) for each in features.labels]
    targets = dict(
        zip(config.task.label_columns, values or [Target(config.label.column or SHARE, label.threshold)], strict=True)
    )
    if config.label.weight:
        targets[WEIGHT] = Target(config.label.weight, missing=0.0, divisor=mean_weight)
    if kinds and not config.model.IS_SEQUENTIAL:
        targets[WEIGHT], label = Target(_WORTH), label.model_copy(update={"weighted": True})
    if features.positions:
        targets[POSITION_COLUMN] = Target(features.positions.column)
    has_mean = bool(labels or (config.label.weight and config.task.has_label))
    return FittedRows(rows, features, label, targets, moments.rows, weight, has_label_mean=has_mean)


def with_histories(fitting: Fitting, fitted: FittedRows) -> FittedRows:
    history, time = HistoryView.of(fitted.features), str(fitting.config.time_column)
    return fitted.with_frame(with_history(fitted.rows.frame, history, time=time)) if history else fitted


def write_prepared(fitting: Fitting, fitted: FittedRows, *, max_rows: int) -> PreparedData:
    """Encode the rows into the table that training reads. `max_rows` is a bound by which the work is divided."""
    context, config, features, rows = fitting.context, fitting.config, fitted.features, fitted.rows
    encoded, types = encode(
        rows,
        features,
        folder=fitting.folder,
        targets=fitted.targets,
        key_lists=fitted.key_lists,
        seed=config.split.seed,
    )
    declared = config.features_among(rows.columns)
    # The history is the only multi-hot feature whose length is known in advance.
    bag_size = max(declared.history.length if declared.history else 0, encoded_table.USUAL_BAG_SIZE)
    with fitting.spark_settings(declared):
        table = encoded_table.write_encoded(
            encoded,
            types,
            context.table_to_write("encoded"),
            rows=max_rows,
            list_length=fitted.label.list_length,
            values_per_cell=bag_size,
        )
    id_columns = [layout.ids_column(position) for position in range(len(features.ids))]
    totals = split_totals(context.spark, table, id_columns=id_columns)
    label = fitted.label
    if not fitted.has_label_mean and totals["train"].row_count:
        label = label.model_copy(update={"mean": totals["train"].label_sum / totals["train"].row_count})
    _print_summary(config, label, features)
    return PreparedData(
        table=table,
        label=label,
        rows={split_name: each.row_count for split_name, each in totals.items()},
        split=rows.parameters,
        report=_feature_reports(features, totals["validation"]),
        turnover=fitting.turnover(features),
    )


def _feature_reports(features: FittedFeatures, validation: SplitTotals) -> tuple[FeatureReport, ...]:
    ids = [
        FeatureReport(
            name=feature.name,
            kind="text" if feature.is_words or feature.pretrained else feature.kind,
            cardinality=feature.rows - FIRST_INDEX,
            null_share=feature.null_share,
            unknown_share=unknown_count / id_count if id_count else None,
        )
        for feature, id_count, unknown_count in zip(
            features.ids, validation.id_counts, validation.unknown_counts, strict=True
        )
        if not feature.is_times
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


def _print_summary(config: RecommenderConfig, label: LabelStatistics, features: FittedFeatures) -> None:
    for each in features.labels if features.scores_each_label else ():
        rule = "" if each.threshold is None else f" is 1 from {each.threshold:.10g} up, and"
        say(f"The label {each.column}{rule} has the mean {each.mean:.4g} in training.")
    if label.threshold is not None and not features.scores_each_label:
        say(
            f"The label is 1 where {config.label.column} is at least {label.threshold:.10g}, "
            f"as in {label.mean:.1%} of training."
        )
