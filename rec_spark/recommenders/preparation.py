"""The `prepare` stage of a recommender: fit the features on the training split, and write the encoded table."""

from dataclasses import replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.data import SPLITS
from rec_spark.config.features import Features
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.datasets.weights import normalized_weight
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake import encoded_table, tables
from rec_spark.lake.arrow import ArrowMap
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH, SPLIT
from rec_spark.past.counts import with_counts
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.candidate_lists import GRADE, TAKEN_GRADE, candidate_lists
from rec_spark.recommenders.encoding import SplitTotals, encode, split_totals
from rec_spark.recommenders.implicit_rows import implicit_rows
from rec_spark.recommenders.labels import (
    encoded_labels,
    label_column,
    least_relevant,
    mean_list_length,
    threshold_of,
    weighted_label_mean,
)
from rec_spark.recommenders.model_inputs import Fitting, history_rule
from rec_spark.recommenders.recency import settle_recency
from rec_spark.tasks.task import LABEL, WEIGHT, LabelStatistics
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FeatureReport, IngestManifest, PreparedData, PrepareManifest


def prepare(
    context: Context,
    config: RecommenderConfig,
    rows: SplitRows,
    *,
    ingested: IngestManifest,
    folder: str,
    parent_folder: str | None,
    refit_of: PrepareManifest | None = None,
) -> PreparedData:
    """Fit the features into `folder` and encode the rows. A warm start extends the features in `parent_folder`."""
    with context.scratch() as scratch:
        job = Fitting(context, config, ingested, folder, scratch, parent_folder, refit_of)
        return _prepare_candidates(job, rows) if config.candidates else _prepare_rows(job, rows)


def _prepare_candidates(job: Fitting, events: SplitRows) -> PreparedData:
    context, config = job.context, job.config
    declared = config.features_among(events.columns)
    counts = job.counts(events, ())
    rule = history_rule(config, None)
    history = HistoryView.declared(declared.history, rule) if declared.history and rule else None
    rows, candidates, retrievers = candidate_lists(
        context, config, events, job.ingested, counts=counts, history=history, scratch=job.scratch
    )
    row_counts = dict.fromkeys(SPLITS, 0) | dict(map(tuple, events.frame.groupBy(SPLIT).count().collect()))
    lists = rows.in_split("train").agg(F.count("*"), F.count_distinct(LIST_HASH), F.avg(GRADE)).collect()[0]
    row_counts["train"], list_count, mean_grade = lists
    features, _ = job.features(rows, declared, counts=counts, candidates=candidates, max_rows=2 * row_counts["train"])
    if declared.history and rule:
        features = features.with_history(declared.history, rule)
    features.write(storage.join(job.folder, FILE_NAME))
    encoded = encode(
        rows.frame,
        features,
        folder=job.folder,
        targets={LABEL: F.col(GRADE)},
        list_key=rows.list_key,
        seed=config.split.seed,
    )
    label = LabelStatistics(mean=mean_grade, top=TAKEN_GRADE, list_length=row_counts["train"] / list_count)
    table, totals = _write(
        job, encoded, features, declared, rows=2 * row_counts["train"], list_length=label.list_length
    )
    _print_summary(config, label, features)
    return PreparedData(
        table=table,
        label=label,
        rows=row_counts,
        split=rows.parameters,
        retrievers=retrievers,
        report=_feature_reports(features, totals["validation"]),
        turnover=job.turnover(features),
    )


def _prepare_rows(job: Fitting, rows: SplitRows) -> PreparedData:
    context, config, ingested, folder, refit_of = job.context, job.config, job.ingested, job.folder, job.refit_of
    declared = config.features_among(rows.columns)
    weight = normalized_weight(config.label, rows.in_split("train"))
    labels = job.labels(rows.in_split("train"), weight)
    if counts := job.counts(rows, labels):
        counted = with_counts(rows.frame, rows.in_split("train"), counts, time=str(config.time_column))
        rows = replace(rows, frame=materialized(counted, f"{job.scratch}/counted"))
    training = rows.in_split("train")
    features, label_moments = job.features(rows, declared, counts=counts, max_rows=ingested.max_total_rows)
    if config.declared_labels:
        features = features.model_copy(update={"labels": labels, "scores_each_label": bool(config.labels)})
    threshold = labels[0].threshold if labels else None
    if config.task.has_label and not labels:
        threshold = threshold_of(
            str(config.label.column), config.label.binarize, training, label_moments, is_grade=True
        )
    label = label_column(config, threshold)
    list_length = mean_list_length(config, rows, label, weight)
    label_mean = labels[0].mean if labels else None
    if config.label.weight and config.task.has_label and not labels:
        label_mean = weighted_label_mean(config, training, label, weight)

    is_graded = threshold is None and config.task.has_lists
    relevant = least_relevant(config, label_moments) if is_graded else 1.0

    frame = rows.frame
    history = None
    is_sequential = config.model.IS_SEQUENTIAL
    has_positives = config.task.has_label and not (labels and labels[0].kind == "regression")
    rule = history_rule(config, (relevant if threshold is None else threshold) if has_positives else None)
    if declared.history and rule:
        features = features.with_history(declared.history, rule)
        history = HistoryView.of(declared.history, features, label=config.label.column)
        if is_sequential:
            frame = frame.where(history.is_event | (F.col(SPLIT) != "train"))
        frame = with_history(frame, history, time=str(config.time_column), in_windows=is_sequential)
    features.write(storage.join(folder, FILE_NAME))

    targets = dict(zip(config.task.label_columns, encoded_labels(config, features.labels, threshold), strict=True))
    if config.label.weight:
        targets[WEIGHT] = weight
    key_lists: dict[str, Column] = {}
    catalogue = None
    recency = None
    sides = config.model.retrieval_sides()
    if sides and config.can_retrieve(declared):
        item, *item_features = features.columns_of(sides.candidate)
        time = config.time_column if config.time_column in rows.frame.columns else None
        query_columns = features.columns_of_side(sides.query)
        user = query_columns[0]
        events = Events(rows.frame, user, item, time, weight)
        items = item_shares(events.where(F.col(SPLIT) == "train"), features=item_features)
        catalogue = tables.overwrite(items, context.table_to_write("catalogue"))
        if not config.task.has_label:
            items = catalogue.read(context.spark)
            if items.where(F.col(SHARE) > 0).limit(2).count() < 2:
                raise RecSparkError(f"The training rows have only one {item}, so there is no choice to learn.")
            with context.scratch() as scratch:
                recency = refit_of.recency if refit_of else settle_recency(config, events, scratch=scratch)
            implicit = implicit_rows(
                config,
                events,
                frame,
                items,
                query_columns=query_columns,
                history=history,
                static=IngestedTables(context, ingested).side_columns([events.user]),
                recency=recency,
                default_share=1 / label_moments.rows,
            )
            frame, key_lists = implicit.frame, implicit.key_lists
            targets |= implicit.numbers

    encoded = encode(
        frame,
        features,
        folder=folder,
        targets=targets,
        key_lists=key_lists,
        list_key=rows.list_key,
        seed=config.split.seed,
    )
    most_rows = (
        ingested.max_total_rows // encoded_table.USUAL_BAG_SIZE + 1 if is_sequential else ingested.max_total_rows
    )
    table, totals = _write(job, encoded, features, declared, rows=most_rows, list_length=list_length)
    stored_rows = table.read(context.spark)
    row_counts = {split_name: totals[split_name].row_count for split_name in totals}
    window_length = None
    if is_sequential:
        window_length = _mean_window_length(stored_rows, features)
        row_counts = dict.fromkeys(row_counts, 0) | dict(map(tuple, rows.frame.groupBy(SPLIT).count().collect()))
    if label_mean is None:
        label_mean = totals["train"].label_sum / totals["train"].row_count

    has_queries = encoded_table.QUERIES in tables.partition_files(stored_rows, table.location, encoded_table.PARTITION)
    if not config.task.has_label and totals["validation"].row_count and not has_queries:
        warn(
            "No user with training rows has a validation row with an item that is new to them, so the checkpoint is "
            "chosen by the loss. If users may want an item again, set `data.repeats: true`."
        )

    label_statistics = LabelStatistics(
        threshold=threshold,
        mean=label_mean,
        top=max(label_moments.maximum, 1.0) if is_graded else 1.0,
        relevant=relevant,
        weighted=bool(config.label.weight),
        list_length=list_length,
        window_length=window_length,
    )
    _print_summary(config, label_statistics, features)
    return PreparedData(
        table=table,
        label=label_statistics,
        rows=row_counts,
        split=rows.parameters,
        catalogue=catalogue,
        recency=recency,
        has_validation_queries=has_queries,
        report=_feature_reports(features, totals["validation"]),
        turnover=job.turnover(features),
    )


def _write(
    job: Fitting,
    encoded: ArrowMap,
    features: FittedFeatures,
    declared: Features,
    *,
    rows: int,
    list_length: float | None,
) -> tuple[tables.Snapshot, dict[str, SplitTotals]]:
    # The history is the only multi-hot feature whose length is known in advance.
    bag_size = max(declared.history.length if declared.history else 0, encoded_table.USUAL_BAG_SIZE)
    with job.spark_settings(declared):
        location = job.context.table_to_write("encoded")
        table = encoded_table.write_encoded(
            encoded, location, rows=rows, list_length=list_length, values_per_cell=bag_size
        )
    id_columns = [layout.ids_column(position) for position in range(len(features.ids))]
    return table, split_totals(table.read(job.context.spark), id_columns=id_columns)


def _mean_window_length(encoded: DataFrame, features: FittedFeatures) -> float:
    lengths_column, *_ = layout.bag_columns(features).values()
    training = encoded.where(F.col(encoded_table.PARTITION) == "train")
    mean_length = training.agg(F.avg(lengths_column)).collect()[0][0]
    if mean_length is None:
        raise RecSparkError("No user has two training rows, so there is no order to learn. Check features.history.by.")
    return mean_length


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
    # Only the network knows which embedding tables it needs. It is imported late because it imports torch.
    from rec_spark.models.network import build_network, tables_with_weights

    for each in features.labels if features.scores_each_label else ():
        rule = "" if each.threshold is None else f" is 1 from {each.threshold:.10g} up, and"
        say(f"The label {each.column}{rule} has the mean {each.mean:.4g} in training.")
    if label.threshold is not None and not features.scores_each_label:
        say(
            f"The label is 1 where {config.label.column} is at least {label.threshold:.10g}, "
            f"as in {label.mean:.1%} of training."
        )
    embedding_tables = tables_with_weights(build_network(config.model.model_dump(), features).tables).values()
    total_bytes = sum(config.train.table_bytes(table.rows, table.width) for table in embedding_tables)
    say(f"The tables and their optimizer will need {total_bytes / 1e6:,.1f} MB, shared among the ranks.")
