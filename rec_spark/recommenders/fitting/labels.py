"""The training split's labels: the binarization threshold, their mean, and checks that there is something to learn."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.moments import Moments
from rec_spark.lake.columns import column
from rec_spark.lake.splits import SPLIT
from rec_spark.past.counts import label_value
from rec_spark.past.trend import SHARE
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.tasks.task import LabelStatistics

# The gain in NDCG is 2**label - 1, so grades must stay small.
_MAX_GRADE = 100


def label_column(config: RecommenderConfig, threshold: float | None) -> Column:
    """Return the encoded table's label. With implicit feedback, that column holds the item's share instead."""
    label = column(config.label.column or SHARE)
    return label if threshold is None else (label >= threshold).cast("double")


def fit_labels(
    config: RecommenderConfig, training: DataFrame, weight: Column, *, thresholds: Sequence[float | None] | None = None
) -> tuple[FittedLabel, ...]:
    """Return each label with its threshold, and with its weighted mean and deviation once that is applied."""
    labels = config.declared_labels or (FittedLabel(column=str(config.label.column)),)
    declared = [entry.binarize for entry in config.labels] or [config.label.binarize]
    binarize = declared if thresholds is None else thresholds
    is_grade = config.task.has_lists
    labels = tuple(
        label.model_copy(
            update={"threshold": threshold_of(label.column, setting, training, moments, is_grade=is_grade)}
        )
        for label, setting, moments in zip(labels, binarize, _moments(training, labels, F.lit(1.0)), strict=True)
    )
    fitted = []
    for label, moments in zip(labels, _moments(training, labels, weight), strict=True):
        if not moments.deviation:
            raise RecSparkError(
                f"Every training row with any weight has the same {label.column}, so there is nothing to learn."
            )
        fitted.append(label.model_copy(update={"mean": moments.mean, "deviation": moments.deviation}))
    return tuple(fitted)


def _moments(training: DataFrame, labels: Sequence[FittedLabel], weight: Column) -> list[Moments]:
    aggregates = []
    for label in labels:
        value = F.when(weight > 0, label_value(label))
        mean = F.sum(value * weight) / F.sum(F.when(value.isNotNull(), weight))
        squares = F.var_pop(value) * F.count(value)
        aggregates.append(F.array(F.count(value), mean, squares, F.lit(0.0), F.min(value), F.max(value)))
    moments = [Moments(*fields) for fields in training.agg(*aggregates).collect()[0]]
    for label, each in zip(labels, moments, strict=True):
        if not each.rows:
            raise RecSparkError(f"No training row has a value of {label.column}. Check `split` and data.where.")
    return moments


def threshold_of(
    name: str, binarize: Literal["mean"] | float | None, training: DataFrame, labels: Moments, *, is_grade: bool
) -> float | None:
    """Return the value at which the label is binarized, if it is."""
    if labels.minimum == labels.maximum:
        raise RecSparkError(f"Every training row has {name} {labels.minimum:g}, so there is nothing to learn.")
    threshold = _exact_mean(training, name, labels) if binarize == "mean" else binarize
    if threshold is not None and not labels.minimum < threshold <= labels.maximum:
        raise RecSparkError(
            f"label.binarize is {threshold:g}, but {name} runs from {labels.minimum:g} to {labels.maximum:g}, "
            "so every row would get the same label."
        )
    if is_grade and threshold is None and labels.maximum > _MAX_GRADE:
        raise RecSparkError(
            f"{name} goes up to {labels.maximum:g}, and a grade may be {_MAX_GRADE} at most. Scale it down."
        )
    return threshold


def least_relevant(config: RecommenderConfig, labels: Moments) -> float:
    """Return the lowest label that the ranking metrics count as relevant."""
    if config.label.relevant is not None:
        return config.label.relevant
    if labels.minimum > 0:
        return labels.mean
    # The smallest positive number makes every label above 0 relevant.
    return float(np.finfo(np.float32).tiny)


def weighted_label_mean(config: RecommenderConfig, training: DataFrame, label: Column, weight: Column) -> float:
    """Return the labels' weighted mean, and refuse weights that leave only one label."""
    weighted = training.where(weight > 0)
    mean, lowest, highest = weighted.agg(F.sum(weight * label) / F.sum(weight), F.min(label), F.max(label)).collect()[0]
    if lowest == highest:
        raise RecSparkError(
            f"Every training row whose {config.label.weight} is above 0 has the label {lowest:g}, "
            "so there is nothing to learn."
        )
    return mean


def mean_list_length(config: RecommenderConfig, rows: SplitRows, label: Column, weight: Column) -> float | None:
    """Return the mean length of the training lists, and refuse lists that are too long or have no order to learn."""
    if not config.label.group:
        return None
    has_order = (F.min(label) < F.max(label)) & (F.sum(weight) > 0)
    lists = rows.frame.groupBy(column(config.label.group).alias("list"), SPLIT).agg(
        F.count("*").alias("length"), has_order.alias("has_order")
    )
    in_training = F.col(SPLIT) == "train"
    mean_length, max_length, longest_list, ordered_list_count = lists.agg(
        F.avg(F.when(in_training, F.col("length"))),
        F.max("length"),
        F.max_by("list", "length"),
        F.count_if(in_training & F.col("has_order")),
    ).collect()[0]
    if max_length > config.max_list_length:
        raise RecSparkError(
            f"The list with {config.label.group} {longest_list} has {max_length:,} rows, and label.max_list_length is "
            f"{config.max_list_length:,}. Raise that, or group by a finer column."
        )
    if not ordered_list_count and config.task.learns_only_order:
        cause = "has one row" if mean_length == 1 else "has equal labels, or no weight"
        raise RecSparkError(
            f"Every training list of {config.label.group} {cause}, so the {config.model.loss} loss has no order to "
            "learn. Group by another column, or use `loss: bce`."
        )
    return mean_length


def _exact_mean(training: DataFrame, name: str, labels: Moments) -> float:
    """If the true mean equals a label, rounding error could put the computed mean just above that label."""
    is_at_mean = F.abs(column(name) - labels.mean) <= 1e-12 * abs(labels.mean)
    (label,) = training.where(is_at_mean).agg(F.min(column(name))).collect()[0]
    return labels.mean if label is None else label


def label_statistics(
    config: RecommenderConfig, rows: SplitRows, labels: Sequence[FittedLabel], moments: Moments, weight: Column
) -> LabelStatistics:
    """Return what training needs to know of the label. Without fitted `labels` or weights, the mean is left open."""
    training = rows.in_split("train")
    threshold = labels[0].threshold if labels else None
    is_plain_label = config.task.has_label and not labels
    if is_plain_label:
        threshold = threshold_of(str(config.label.column), config.label.binarize, training, moments, is_grade=True)
    label = label_column(config, threshold)
    is_graded = threshold is None and config.task.has_lists
    statistics = LabelStatistics(
        threshold=threshold,
        top=max(moments.maximum, 1.0) if is_graded else 1.0,
        relevant=least_relevant(config, moments) if is_graded else 1.0,
        weighted=bool(config.label.weight),
        list_length=mean_list_length(config, rows, label, weight),
    )
    if is_plain_label and config.label.weight:
        return statistics.model_copy(update={"mean": weighted_label_mean(config, training, label, weight)})
    return statistics.model_copy(update={"mean": labels[0].mean}) if labels else statistics
