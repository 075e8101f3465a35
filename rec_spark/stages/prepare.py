"""`prepare`: split the rows, fit the features on the training split, and write the encoded table."""

import json

import numpy as np
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.moments import Moments
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake import encoding
from rec_spark.lake.columns import column
from rec_spark.lake.fitting import fit_features
from rec_spark.lake.splits import PART
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import FeatureReport, Ingested, Prepared, new_id
from rec_spark.stages.rows import Rows, label_column, split_rows
from rec_spark.terminal import say, show_table, warn
from rec_spark.training.job import LabelFacts

# The gain of NDCG is 2**label - 1.
_TOP_GRADE = 100


def prepare(context: Context, *, force: bool = False) -> Prepared:
    config, ingested = context.config, context.result_of(Ingested)
    if last := context.unchanged(Prepared, ingested.id, force=force):
        return last
    rows = split_rows(context, ingested)
    list_length = _mean_list_length(config, rows)
    folder, scratch = f"features/{new_id()}", context.path("scratch", new_id())
    try:
        features, labels = fit_features(
            rows.part("train"),
            rows.features,
            label=config.label.column,
            min_count=config.model.MIN_COUNT,
            folder=context.path(folder),
            scratch=scratch,
        )
    finally:
        storage.remove(scratch)
    threshold = _threshold(config, labels)

    targets = {layout.LABEL: label_column(config, threshold)}
    if config.label.weight:
        targets[layout.WEIGHT] = column(config.label.weight)
    encoded = encoding.encode(
        rows.frame,
        features,
        folder=context.path(folder),
        targets=targets,
        list_key=rows.list_key,
        seed=config.split.seed,
    )
    most_rows = sum(source.rows for source in ingested.sources.values())
    table = encoding.write_encoded(encoded, context.path("tables/encoded"), rows=most_rows, list_length=list_length)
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
    prepared = Prepared(
        settings=Prepared.settings_of(config),
        inputs=ingested.id,
        table=context.relative(table),
        features=folder,
        label=facts,
        rows={part: int(own[0]) for part, own in sums.items()},
        cutoffs=rows.cutoffs,
        report=_report(features, sums["validation"][2:].reshape(-1, 2)),
        example=_example(rows, features),
    )
    _show(config, prepared, features)
    return context.record(prepared)


def _mean_list_length(config: Config, rows: Rows) -> float | None:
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


def _threshold(config: Config, labels: Moments) -> float | None:
    name, binarize = config.label.column, config.label.binarize
    threshold = labels.mean if binarize == "mean" else binarize
    if labels.least == labels.most:
        raise RecSparkError(f"Every training row has {name} {labels.least:g}, so there is nothing to learn.")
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


def _relevant(config: Config, labels: Moments) -> float:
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
            cardinality=None,
            null_share=feature.null_share,
            unknown_share=None,
        )
        for feature in features.numeric
    ]
    return (*ids, *numeric)


def _example(rows: Rows, features: FittedFeatures) -> dict[str, list[object]]:
    as_json = F.to_json(F.struct(*map(column, features.columns)))
    few = [json.loads(row[0]) for row in rows.frame.select(as_json).limit(2).collect()]
    return {name: [row.get(name) for row in few] for name in features.columns}


def _show(config: Config, prepared: Prepared, features: FittedFeatures) -> None:
    # The networks say which tables they need, at the price of importing torch.
    from rec_spark.models.network import build_network

    say(", ".join(f"{count:,} {part} rows" for part, count in prepared.rows.items()) + ".")
    if (threshold := prepared.label.threshold) is not None:
        share = f"{prepared.label.mean:.1%} of training"
        say(f"The label is 1 where {config.label.column} is at least {threshold:.4g}, as in {share}.")
    show_table(
        ("feature", "kind", "cardinality", "null share", "unknown on validation"),
        ((own.name, own.kind, own.cardinality, own.null_share, own.unknown_share) for own in prepared.report),
    )
    tables = build_network(config.model.model_dump(), features).tables.values()
    size = sum(config.train.table_bytes(table.rows, table.width) for table in tables)
    say(f"The tables and their optimizer will need {size / 1e6:,.1f} MB, shared among the ranks.")
    if not prepared.rows["validation"]:
        warn("There are no validation rows, so training cannot stop early, and will export its last step.")
