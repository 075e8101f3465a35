"""A two-stage ranker's training lists: what was proposed at past cut-offs, and what was then taken."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted_candidates import FittedCandidates, FittedSource
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.columns import as_text, column, distinct_ids
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH, ROW_HASH, SPLIT
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.recommenders.cutoffs import as_day, choose_cutoffs, retriever_contexts
from rec_spark.recommenders.first_stage import at_cutoff
from rec_spark.recommenders.known import Known
from rec_spark.recommenders.stored_model import features_of, side_columns
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, TrainManifest

GRADE = "_rec_spark_grade"
# ListNet's target is the softmax of the grades. At 1, the hundreds of items that were not taken would have most of it.
TAKEN_GRADE = 10.0


def candidate_lists(
    context: Context,
    config: RecommenderConfig,
    rows: SplitRows,
    ingested: IngestManifest,
    *,
    counts: Sequence[FittedCount],
    history: HistoryView | None,
    scratch: str,
) -> tuple[SplitRows, FittedCandidates, tuple[Bundle, ...]]:
    """Return the training and validation lists, their sources, and the retrievers of the last cut-off."""
    assert config.candidates is not None
    query, item, time = config.candidates.query, config.candidates.item, str(config.time_column)
    rows = replace(rows, frame=materialized(rows.frame, f"{scratch}/events"))
    cutoffs = choose_cutoffs(config, rows)
    retrievers = {
        cutoff: tuple(
            part.bundle(part.result_of(TrainManifest)) for part in retriever_contexts(context, config, ingested, cutoff)
        )
        for cutoff in (*cutoffs.training, cutoffs.last)
    }
    tables = IngestedTables(context, ingested)
    side_tables = tables.typed_side_tables(config.required_columns(rows.columns))
    features = config.features_among(rows.columns)
    columns = [name for entry in features.entries for name in entry.sources] + [
        name for count in counts for name in count.by
    ]
    candidates = _fitted(config, rows.in_split("train"), side_tables, columns, retrievers[cutoffs.last])
    own_tables = tables.proposal_tables()

    training = Events(rows.in_split("train"), query, item, time, F.lit(1.0))
    wanted = list(
        dict.fromkeys(
            [
                query,
                item,
                *columns,
                *candidates.columns,
                *(name for count in counts for name in count.columns),
                *(history.columns if history else ()),
            ]
        )
    )
    frames = []
    for cutoff, split_name in [*((cutoff, "train") for cutoff in cutoffs.training), (cutoffs.last, "validation")]:
        later = events_within_horizon(replace(training, frame=rows.in_split(split_name)), cutoff, candidates)
        if later.frame.isEmpty():
            continue
        folder = f"{scratch}/{cutoff}"
        known = at_cutoff(
            Known(training, ingested),
            cutoff,
            candidates,
            retrievers[cutoff],
            counts=counts,
            history=history,
            side_tables=side_tables,
            own_tables=own_tables,
            folder=folder,
            with_seen=not candidates.repeats,
            tables_before=cutoff + 1,
        )
        proposed = known.proposed(distinct_ids(later.frame, query), wanted, Runtime())
        graded = with_grades(proposed.select(*map(column, wanted)), later, cutoff)
        graded = materialized(graded.withColumns({SPLIT: F.lit(split_name)}), f"{folder}/lists")
        row_count, list_count = graded.agg(F.count("*"), F.count_distinct(LIST_HASH)).collect()[0]
        say(f"At {as_day(cutoff)}, {list_count:,} queries went on to take one of their {row_count:,} candidates.")
        if row_count:
            frames.append((split_name, graded))
    if not any(split_name == "train" for split_name, _ in frames):
        raise RecSparkError(
            "No query took any of its candidates within the horizon, so the ranker has nothing to learn. "
            "Lengthen candidates.horizon, or add sources to candidates.from."
        )
    lists = reduce(lambda left, right: left.unionByName(right), (frame for _, frame in frames))
    return replace(rows, frame=lists, list_key=F.col(LIST_HASH)), candidates, retrievers[cutoffs.last]


def events_within_horizon(events: Events, cutoff: int, candidates: FittedCandidates) -> Events:
    micros = F.unix_micros(column(str(events.time)))
    return events.where((micros > cutoff) & (micros <= cutoff + candidates.horizon * 10**6))


def with_grades(proposed: DataFrame, later: Events, cutoff: int) -> DataFrame:
    """Add `GRADE`, the cut-off's time and the hashes, and keep the lists that have an item which was taken."""
    taken = later.frame.select(
        later.user_text.alias(later.user), later.item_text.alias(later.item), F.lit(TAKEN_GRADE).alias(GRADE)
    )
    graded = SideTable("the events", taken.distinct(), [later.user, later.item]).joined_to(proposed, [GRADE])
    list_hash = F.xxhash64(as_text(graded, later.user), F.lit(cutoff))
    graded = graded.withColumns(
        {
            GRADE: F.coalesce(F.col(GRADE), F.lit(0.0)),
            LIST_HASH: list_hash,
            ROW_HASH: F.xxhash64(list_hash, column(later.item)),
            str(later.time): F.timestamp_micros(F.lit(cutoff)),
        }
    )
    best = "_rec_spark_best_grade"
    return graded.withColumn(best, F.max(GRADE).over(Window.partitionBy(LIST_HASH))).where(F.col(best) > 0).drop(best)


def _fitted(
    config: RecommenderConfig,
    training: DataFrame,
    side_tables: Sequence[SideTable],
    columns: Sequence[str],
    retrievers: Sequence[Bundle],
) -> FittedCandidates:
    assert config.candidates is not None
    query, item = config.candidates.query, config.candidates.item
    of_retrievers = [
        name
        for bundle in retrievers
        for name in side_columns(bundle, "query")
        if name not in features_of(bundle).history_columns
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
