"""Row weights from `label.weight`. Only their ratios matter."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import Label
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column


def row_weight(label: Label) -> Column:
    return F.coalesce(column(label.weight), F.lit(0.0)) if label.weight else F.lit(1.0)


def training_mean_weight(label: Label, training: DataFrame) -> float:
    mean = training.agg(F.avg(row_weight(label))).collect()[0][0] if label.weight else 1.0
    if mean == 0:
        raise RecSparkError(
            f"label.weight is {label.weight}, which is 0 in every training row, so nothing can be learned."
        )
    return mean or 1.0


def normalized_weight(label: Label, training: DataFrame) -> Column:
    """Return the weights scaled to a mean of 1 in training, so that their unit does not act as a learning rate."""
    return row_weight(label) / training_mean_weight(label, training)


def effective_rows(frame: DataFrame, weight: Column) -> float:
    """Return Kish's effective sample size: how many equal rows would give a mean as certain as these weighted ones."""
    largest = frame.agg(F.max(weight)).collect()[0][0]
    if not largest:
        return 0.0
    relative = weight / largest
    return frame.agg(F.pow(F.sum(relative), 2) / F.sum(relative * relative)).collect()[0][0]
