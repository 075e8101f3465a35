"""Split the rows, fit the features on the training split, and write the encoded table."""

import math

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import PARTS
from rec_spark.config.model import TwoTowerOptions
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.moments import Moments
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake import encoding, tables
from rec_spark.lake.columns import column
from rec_spark.lake.fitting import fit_features
from rec_spark.lake.splits import PART
from rec_spark.recommenders.catalogue import SHARE, catalogue_of, with_item_shares
from rec_spark.recommenders.history import with_history
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import FeatureReport, Preparation
from rec_spark.stages.rows import Rows, example_of
from rec_spark.terminal import say
from rec_spark.training.job import LabelFacts

# The gain of NDCG is 2**label - 1.
_TOP_GRADE = 100
_ONE = "_rec_spark_one"


def prepare(
    context: Context, config: RecommenderConfig, rows: Rows, *, count: int, folder: str, earlier: str | None
) -> Preparation:
    """`count` is about how many rows there are. The features in `earlier` are only added to."""
    declared, list_length = config.features_among(rows.columns), _mean_list_length(config, rows)
    with context.scratch() as scratch:
        features, labels = fit_features(
            rows.part("train").withColumn(_ONE, F.lit(1.0)),
            declared,
            label=config.label.column or _ONE,
            min_count=config.model.MIN_COUNT,
            folder=folder,
            scratch=scratch,
            earlier=earlier,
        )
    threshold = None if config.is_implicit else _threshold(config, labels)
    frame, catalogue = with_features(config, rows.frame), None
    if isinstance(config.model, TwoTowerOptions) and config.retrieves(declared):
        columns = features.columns_of(config.model.candidate)
        items = catalogue_of(rows.part("train"), columns, time=config.time_column, total=labels.rows)
        catalogue = tables.overwrite(items, context.path("tables/catalogue"))
        if config.is_implicit:
            frame = with_item_shares(frame, catalogue.read(context.spark), columns, rarest=1 / labels.rows)

    targets = {layout.LABEL: label_column(config, threshold)}
    if config.label.weight:
        targets[layout.WEIGHT] = F.coalesce(column(config.label.weight), F.lit(0))
    encoded = encoding.encode(
        frame, features, folder=folder, targets=targets, list_key=rows.list_key, seed=config.split.seed
    )
    table = encoding.write_encoded(encoded, context.path("tables/encoded"), rows=count, list_length=list_length)
    ids = [layout.ids_column(position) for position in range(len(features.ids))]
    sums = encoding.sums(table.read(context.spark), unknown_in=ids)

    graded = threshold is None and bool(config.label.group)
    facts = LabelFacts(
        threshold=threshold,
        mean=sums["train"][1] / sums["train"][0],
        top=max(labels.most, 1.0) if graded else 1.0,
        relevant=_relevant(config, labels) if graded else 1.0,
        weighted=bool(config.label.weight),
        list_length=list_length,
    )
    _show(config, facts, features)
    return Preparation(
        table=table,
        label=facts,
        rows={part: int(sums[part][0]) for part in PARTS},
        cutoffs=rows.cutoffs,
        catalogue=catalogue,
        report=_report(features, sums["validation"][2:].reshape(-1, 2)),
        example=example_of(rows.frame, [name for name in features.columns if name in rows.frame.columns]),
    )


def with_features(config: RecommenderConfig, frame: DataFrame) -> DataFrame:
    """Split rows, with the features that depend on other rows."""
    history = config.features.history
    return with_history(frame, history, time=str(config.time_column)) if history else frame


def label_column(config: RecommenderConfig, threshold: float | None) -> Column:
    label = column(config.label.column or SHARE)
    return label if threshold is None else (label >= threshold).cast("double")


def _mean_list_length(config: RecommenderConfig, rows: Rows) -> float | None:
    if not config.label.group:
        return None
    lists = rows.frame.groupBy(column(config.label.group).alias("list"), PART).count()
    in_training = F.when(F.col(PART) == "train", F.col("count"))
    mean, longest, name = lists.agg(F.avg(in_training), F.max("count"), F.max_by("list", "count")).collect()[0]
    if (longest or 0) > config.max_list_length:
        raise RecSparkError(
            f"The list with {config.label.group} {name} has {longest:,} rows, and label.max_list_length is "
            f"{config.max_list_length:,}. Raise that, or group by a finer column."
        )
    return mean


def _threshold(config: RecommenderConfig, labels: Moments) -> float | None:
    name, binarize = config.label.column, config.label.binarize
    if labels.least == labels.most:
        raise RecSparkError(f"Every training row has {name} {labels.least:g}, so there is nothing to learn.")
    threshold = _rounded_mean(labels) if binarize == "mean" else binarize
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


def _rounded_mean(labels: Moments) -> float:
    """To about a thousandth of the range. Later digits are the split's noise, and should not make each 3.5 a 0."""
    rounded = round(labels.mean, 3 - math.floor(math.log10(labels.most - labels.least)))
    return rounded if labels.least < rounded <= labels.most else labels.mean


def _relevant(config: RecommenderConfig, labels: Moments) -> float:
    if config.label.relevant is not None:
        return config.label.relevant
    return labels.mean if labels.least > 0 else float(np.finfo(np.float32).tiny)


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


def _show(config: RecommenderConfig, label: LabelFacts, features: FittedFeatures) -> None:
    # The networks say which tables they need, at the price of importing torch.
    from rec_spark.models.network import build_network, stored

    if label.threshold is not None:
        say(
            f"The label is 1 where {config.label.column} is at least {label.threshold:.10g}, "
            f"as in {label.mean:.1%} of training."
        )
    needed = stored(build_network(config.model.model_dump(), features).tables).values()
    size = sum(config.train.table_bytes(table.rows, table.width) for table in needed)
    say(f"The tables and their optimizer will need {size / 1e6:,.1f} MB, shared among the ranks.")
