"""A two-stage ranker's training lists: what was proposed at past cut-offs, and what was then taken."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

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
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import Stages
from rec_spark.recommenders.two_stage.cutoffs import as_day, choose_cutoffs, retriever_contexts
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import say, warn
from rec_spark.workspace.manifests import TrainManifest

GRADE = "_rec_spark_grade"
# ListNet's target is the softmax of the grades. At 1, the hundreds of items that were not taken would have most of it.
TAKEN_GRADE = 10.0


def training_lists(
    fitting: Fitting, rows: SplitRows, *, counts: Sequence[FittedCount], history: HistoryView | None
) -> tuple[SplitRows, Stages]:
    """Return the training and validation lists, and the stages with the retrievers of the last cut-off."""
    context, config, ingested = fitting.context, fitting.config, fitting.ingested
    assert config.candidates is not None
    query, item = config.candidates.query, config.candidates.item
    rows = rows.with_frame(materialized(rows.frame, f"{fitting.scratch}/events"))
    cutoffs = choose_cutoffs(config, rows)

    def retrievers_at(cutoff: int) -> list[StoredRecommender]:
        parts = retriever_contexts(context, config, ingested, cutoff)
        return [StoredRecommender(part.bundle(part.result_of(TrainManifest))) for part in parts]

    training = Events.of(rows.in_split("train"), config, query, item)
    past = PointInTime.as_ingested(IngestedTables(context, ingested), training, config.required_columns(rows.columns))
    columns = [name for entry in config.features_among(rows.columns).entries for name in entry.sources]
    columns += [name for count in counts for name in count.by]
    retrievers = retrievers_at(cutoffs.last)
    stages = Stages(_fitted(config, training.frame, past.side_tables, columns, retrievers), retrievers, counts, history)

    frames = []
    for cutoff, split_name in [*((cutoff, "train") for cutoff in cutoffs.training), (cutoffs.last, "validation")]:
        later = events_within_horizon(replace(training, frame=rows.in_split(split_name)), cutoff, stages.candidates)
        stages_then = replace(stages, retrievers=retrievers_at(cutoff))
        graded = _graded_lists(stages_then, past.at(cutoff), later, columns, f"{fitting.scratch}/{cutoff}")
        if graded is not None:
            frames.append(graded.withColumn(SPLIT, F.lit(split_name)))
        elif not frames and cutoff == cutoffs.training[-1]:
            raise RecSparkError(
                "No query took any of its candidates within the horizon, so the ranker has nothing to learn. "
                "Lengthen candidates.horizon, or add sources to candidates.from."
            )
    lists = reduce(lambda left, right: left.unionByName(right), frames)
    return replace(rows.with_frame(lists), list_key=F.col(LIST_HASH)), stages


def _graded_lists(
    stages: Stages, past: PointInTime, later: Events, columns: Sequence[str], folder: str
) -> DataFrame | None:
    """Return the lists of one cut-off that have an item which was then taken, or None if none has."""
    if later.frame.isEmpty():
        return None
    candidates, cutoff = stages.candidates, past.end
    computed = [*candidates.columns, *(name for count in stages.counts for name in count.columns)]
    history = stages.history.columns if stages.history else []
    wanted = list(dict.fromkeys([candidates.query, candidates.item, *columns, *computed, *history]))
    generator = stages.generator(past, folder, with_seen=not candidates.repeats)
    proposed = generator.proposed(distinct_ids(later.frame, candidates.query), wanted, Runtime())
    graded = materialized(with_grades(proposed.select(*map(column, wanted)), later, cutoff), f"{folder}/lists")
    row_count, list_count = graded.agg(F.count("*"), F.count_distinct(LIST_HASH)).collect()[0]
    say(f"At {as_day(cutoff)}, {list_count:,} queries went on to take one of their {row_count:,} candidates.")
    return graded if row_count else None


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
