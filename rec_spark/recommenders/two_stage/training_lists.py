"""A two-stage ranker's training lists: what was proposed at past cut-offs, and what was then taken."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructType, TimestampType

from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import IdFeature
from rec_spark.features.fitted_candidates import FittedCandidates, FittedSource
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.columns import column, distinct_ids
from rec_spark.lake.data_files import DataFile, frame_of_files, write_files
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.spark_versions import nullable
from rec_spark.lake.splits import LIST_HASH, ROW_HASH, SPLIT
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns
from rec_spark.members.content import content_features
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.past.period_counts import with_count_fields, write_counted_at
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import GRADE, Stages, with_later_items
from rec_spark.recommenders.two_stage.cutoffs import as_day, choose_cutoffs, retriever_contexts
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import say, warn
from rec_spark.workspace.manifests import TrainManifest

_EVENTS_PER_FILE = 500_000


def training_lists(
    fitting: Fitting,
    rows: SplitRows,
    *,
    counts: Sequence[FittedCount],
    history: HistoryView | None,
    kinds: EventKinds | None,
) -> tuple[SplitRows, Stages]:
    """Return the training and validation lists, and the stages with the retrievers of the last cut-off."""
    context, config, ingested = fitting.context, fitting.config, fitting.ingested
    assert config.candidates is not None
    query, item, time = config.candidates.query, config.candidates.item, str(config.time_column)
    event_files = write_files(
        rows.in_tasks(rows.frame.columns), f"{fitting.scratch}/events", most_rows=_EVENTS_PER_FILE
    )
    rows = rows.in_files(event_files, nullable(rows.frame.schema))
    cutoffs = choose_cutoffs(config, rows)

    def retrievers_at(cutoff: int) -> list[StoredRecommender]:
        parts = retriever_contexts(context, config, ingested, cutoff)
        return [StoredRecommender(part.bundle(part.result_of(TrainManifest))) for part in parts]

    training = Events.of(rows.in_split("train"), config, query, item)
    past = PointInTime.as_ingested(IngestedTables(context, ingested), training, config.required_columns(rows.columns))
    declared = config.features_among(rows.columns)
    columns = [name for entry in declared.entries for name in entry.sources]
    columns += [name for count in counts for name in count.by]
    retrievers = retrievers_at(cutoffs.last)
    candidates = _fitted(config, training.frame, past.side_tables, columns, retrievers)
    id_features = [IdFeature.declared_by(entry) for entry in declared.id_entries]
    if candidates.of_kind("content"):
        candidates = _with_content_columns(candidates, id_features, training.frame, past.side_tables)
    stages = Stages(candidates.model_copy(update={"kinds": kinds}), retrievers, counts, history, id_features)

    files: list[DataFile] = []
    for cutoff, split_name in [*((cutoff, "train") for cutoff in cutoffs.training), (cutoffs.last, "validation")]:
        micros, folder = F.unix_micros(column(time)), f"{fitting.scratch}/{cutoff}"
        is_later = micros.between(cutoff + 1, cutoff + stages.candidates.horizon * 10**6)
        later = replace(training, frame=rows.in_split(split_name).where(is_later))
        if not later.frame.isEmpty():
            stages_then = replace(stages, retrievers=retrievers_at(cutoff))
            lists, schema = _graded_lists(stages_then, past.at(cutoff), later, columns, split_name, folder)
            written = write_counted_at(lists, counts, folder, events=event_files, time=time, newest=cutoff)
            hashes = frame_of_files(context.spark, written, StructType([schema[LIST_HASH]]))
            list_count, row_count = hashes.distinct().count(), sum(file.rows for file in written)
            say(f"At {as_day(cutoff)}, {list_count:,} queries went on to take one of their {row_count:,} candidates.")
            files += written
        if not files and cutoff == cutoffs.training[-1]:
            raise RecSparkError(
                "No query took any of its candidates within the horizon, so the ranker has nothing to learn. "
                "Lengthen candidates.horizon, or add sources to candidates.from."
            )
    return replace(rows.in_files(files, with_count_fields(schema, counts)), list_key=LIST_HASH), stages


def _graded_lists(
    stages: Stages, past: PointInTime, later: Events, columns: Sequence[str], split_name: str, folder: str
) -> tuple[ArrowRows, StructType]:
    """Return the lists of one cut-off that have an item which was then taken. They have no counts yet."""
    candidates, time, cutoff = stages.candidates, str(later.time), past.end
    history = stages.history.columns if stages.history else []
    wanted = [candidates.query, candidates.item, *columns, *candidates.columns, *history, GRADE, LIST_HASH, ROW_HASH]
    wanted = [name for name in dict.fromkeys(wanted) if name != time]
    generator = replace(stages, counts=()).generator(past, folder, with_seen=not candidates.repeats)
    queries = with_later_items(distinct_ids(later.frame, candidates.query), later)
    pairs, schema = generator.pairs(queries, wanted, Runtime())
    pairs = pairs.each(lambda batch: batch.filter(batch[GRADE].is_valid()))
    if not set(wanted) <= set(schema.names):
        joined = generator.with_features(pairs.frame(schema), wanted).select(*map(column, wanted))
        joined = past.respelled(
            joined, [name for count in stages.counts for name in count.by if name not in schema.names]
        )
        pairs, schema = ArrowRows.of_frame(joined), joined.schema

    def with_constants(batch: pa.RecordBatch) -> pa.RecordBatch:
        constants = {time: pa.scalar(cutoff, pa.timestamp("us", "UTC")), SPLIT: split_name}
        repeated = {name: pa.repeat(value, batch.num_rows) for name, value in constants.items()}
        return batch_of(named_columns(batch.select(wanted)) | repeated)

    return pairs.each(with_constants), StructType([schema[name] for name in wanted]).add(time, TimestampType()).add(
        SPLIT, StringType()
    )


def _fitted(
    config: RecommenderConfig,
    training: DataFrame,
    side_tables: Sequence[SideTable],
    columns: Sequence[str],
    retrievers: Sequence[StoredRecommender],
) -> FittedCandidates:
    assert config.candidates is not None
    query, item = config.candidates.query, config.candidates.item
    of_retrievers = [
        name for each in retrievers for name in each.query_columns if name not in each.features.history_columns
    ]
    joinable = with_side_tables(
        training.select(column(query), column(item)), side_tables, [*columns, *of_retrievers]
    ).columns
    query_columns = [name for name in dict.fromkeys(of_retrievers) if name not in joinable]
    item_columns: list[str] = []
    for name in dict.fromkeys(columns):
        if name not in joinable and name not in query_columns:
            (query_columns if _describes_query(training, name, query, item) else item_columns).append(name)
    sources = [
        FittedSource.model_validate(
            {"name": source.label, "kind": "retriever" if source.is_retriever else source.type, "top": source.top}
        )
        for source in config.candidates.sources
    ]
    return FittedCandidates(
        query=query,
        item=item,
        item_type=training.schema[item].dataType.simpleString(),
        horizon=seconds(config.candidates.horizon),
        repeats=config.data.repeats,
        sources=tuple(sources),
        query_columns=tuple(query_columns),
        item_columns=tuple(item_columns),
    )


def _with_content_columns(
    candidates: FittedCandidates, features: Sequence[IdFeature], training: DataFrame, side_tables: Sequence[SideTable]
) -> FittedCandidates:
    names = [name for feature in features for name in feature.columns]
    joined = with_side_tables(training.select(column(candidates.item)), side_tables, names).columns
    of_items = {*joined, *candidates.item_columns} - {candidates.item}
    columns = {name: None for each in content_features(features, of_items) for name in each.columns}
    if not columns:
        raise RecSparkError(
            "The source `content` compares the items' words and attributes, and no feature is one. "
            "Name some in features.text, features.categorical or features.multi_hot."
        )
    return candidates.model_copy(update={"content_columns": tuple(columns)})


def _describes_query(events: DataFrame, name: str, query: str, item: str) -> bool:
    """A pair that never met has no event, so a column of the events must belong to one of the two."""
    value = F.xxhash64(column(name))

    def share_that_differs(key: str) -> float:
        sizes = events.groupBy(column(key).alias("key"), value).count().groupBy("key")
        totals = sizes.agg((F.sum("count") - F.max("count")).alias("others"), (F.sum("count") - 1).alias("repeated"))
        return totals.agg(F.try_divide(F.sum("others"), F.sum("repeated"))).collect()[0][0] or 0.0

    shares = {key: share_that_differs(key) for key in (item, query)}
    side = min(shares, key=lambda key: shares[key])
    message = f"{name} is taken from the latest event of each {side}."
    if shares[side] > 0.5:
        warn(f"{message} It changes from event to event, so it may say little about either.")
    else:
        say(message)
    return side == query
