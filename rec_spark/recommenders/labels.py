"""The training split's labels and weights: the threshold, the scale of the weights, and whether they can teach."""

import math

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.moments import Moments
from rec_spark.lake.columns import column
from rec_spark.lake.splits import SPLIT
from rec_spark.recommenders.catalogue import SHARE
from rec_spark.terminal import warn

# The gain of NDCG is 2**label - 1.
_TOP_GRADE = 100
# A label is frequent if this share of the rows has it.
_FREQUENT_SHARE = 0.02


def label_column(config: RecommenderConfig, threshold: float | None) -> Column:
    label = column(config.label.column or SHARE)
    return label if threshold is None else (label >= threshold).cast("double")


def threshold_of(config: RecommenderConfig, training: DataFrame, labels: Moments) -> float | None:
    """Return the value at which the label is binarized, if it is."""
    name, binarize = config.label.column, config.label.binarize
    if labels.least == labels.most:
        raise RecSparkError(f"Every training row has {name} {labels.least:g}, so there is nothing to learn.")
    threshold = _exact_mean(training, str(name), labels) if binarize == "mean" else binarize
    if threshold is not None and not labels.least < threshold <= labels.most:
        raise RecSparkError(
            f"label.binarize is {threshold:g}, but {name} runs from {labels.least:g} to {labels.most:g}, "
            "so every row would get the same label."
        )
    if threshold is None and labels.most > _TOP_GRADE:
        raise RecSparkError(
            f"{name} goes up to {labels.most:g}, and a grade may be {_TOP_GRADE} at most. Scale it down."
        )
    return threshold


def least_relevant(config: RecommenderConfig, labels: Moments) -> float:
    if config.label.relevant is not None:
        return config.label.relevant
    return labels.mean if labels.least > 0 else float(np.finfo(np.float32).tiny)


def weighted_label_mean(config: RecommenderConfig, training: DataFrame, label: Column, weight: Column) -> float:
    """Return the labels' weighted mean, and refuse weights that leave only one label."""
    counted = training.where(weight > 0)
    mean, least, most = counted.agg(F.sum(weight * label) / F.sum(weight), F.min(label), F.max(label)).collect()[0]
    if least == most:
        raise RecSparkError(
            f"Every training row whose {config.label.weight} is above 0 has the label {least:g}, "
            "so there is nothing to learn."
        )
    return mean


def mean_list_length(config: RecommenderConfig, rows: SplitRows, label: Column, weight: Column) -> float | None:
    """Return the mean length of the training lists, and refuse lists that are too long or have no order to learn."""
    if not config.label.group:
        return None
    lists = rows.frame.groupBy(column(config.label.group).alias("list"), SPLIT).agg(
        F.count("*").alias("length"), ((F.min(label) < F.max(label)) & (F.sum(weight) > 0)).alias("has_order")
    )
    in_training = F.col(SPLIT) == "train"
    mean, longest, name, ordered = lists.agg(
        F.avg(F.when(in_training, F.col("length"))),
        F.max("length"),
        F.max_by("list", "length"),
        F.count_if(in_training & F.col("has_order")),
    ).collect()[0]
    if longest > config.max_list_length:
        raise RecSparkError(
            f"The list with {config.label.group} {name} has {longest:,} rows, and label.max_list_length is "
            f"{config.max_list_length:,}. Raise that, or group by a finer column."
        )
    if not ordered and config.task.learns_only_order:
        cause = "has one row" if mean == 1 else "has equal labels, or no weight"
        raise RecSparkError(
            f"Every training list of {config.label.group} {cause}, so the {config.model.loss} loss has no order to "
            "learn. Group by another column, or use `loss: bce`."
        )
    return mean


def _exact_mean(training: DataFrame, name: str, labels: Moments) -> float:
    """Return the mean, with a warning if another night's rows could move it past a frequent label."""
    standard_error = labels.deviation / math.sqrt(labels.rows)
    margin = max(4 * standard_error, 0.005 * (labels.most - labels.least))
    nearby = training.select(column(name).alias("label")).where(F.abs(F.col("label") - labels.mean) <= margin)
    for label, count in nearby.groupBy("label").count().orderBy(F.desc("count"), "label").limit(1).collect():
        if count >= max(_FREQUENT_SHARE * labels.rows, 2):
            warn(
                f"The mean {name} is {labels.mean:.6g}, next to {label:g}, which {count / labels.rows:.0%} of the rows "
                "have. Other rows could flip all their labels, so set label.binarize to a number."
            )
        # Adding up floats can leave a mean that equals a label just above it.
        if math.isclose(label, labels.mean, rel_tol=1e-12):
            return label
    return labels.mean
