"""A two-stage model's first stage on Spark: what its sources know at a cut-off, and the rows that they then propose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DataType, DoubleType, LongType, StringType, StructField, StructType

from rec_spark import storage
from rec_spark.bundle.manifest import FirstStage
from rec_spark.config.candidates import FITTED_TYPES
from rec_spark.config.features import History
from rec_spark.config.recommender import PROPOSAL_SCORE
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, IdFeature
from rec_spark.features.fitted_candidates import (
    IS_FILLER,
    PROPOSALS_FILE,
    TAKEN,
    TAKEN_WEIGHTS,
    FittedCandidates,
    FittedSource,
    Proposals,
)
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.keys import id_text
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import flat_values
from rec_spark.lake.arrow import repartition_evenly
from rec_spark.lake.clock import newest_micros
from rec_spark.lake.columns import as_text, column, is_internal
from rec_spark.lake.ids import canonical
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH, ROW_HASH
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns
from rec_spark.lake.xxhash import xxhash64
from rec_spark.past import proposals
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.lists.catalogue import write_items
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.retrieval.catalogue import with_trend_as_of
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.fitted_sources import write_fitted_sources
from rec_spark.serving.rules import Rules, is_query_column
from rec_spark.serving.runtime import SEEN, Runtime

PROPOSER = "rec_spark.serving.proposer:Proposer"
# The half-lives of a query's own items and of the trend, in horizons.
_REPEATS_HALF_LIFE = 3
_TREND_HALF_LIFE = 1 / 4
_MOST_TRENDING = 20_000
# A fitted source reads this many of a query's items.
_MOST_SEEDS = 200
_PAIRS_PER_CHUNK = 100_000
GRADE = "_rec_spark_grade"
"""Whether a candidate was taken later. It is null throughout a list of which nothing was."""
# ListNet's target is the softmax of the grades. At 1, the hundreds of items that were not taken would have most of it.
TAKEN_GRADE = 10.0
_LATER_ITEMS = "_rec_spark_later_items"


@dataclass(frozen=True)
class CandidateGenerator:
    """The sources of candidates at one cut-off, with the tables that give their pairs the ranker's features."""

    candidates: FittedCandidates
    stage: FirstStage
    profile_columns: list[str]
    side_tables: Sequence[SideTable]
    known_tables: Sequence[SideTable]
    cutoff: int

    def proposed(
        self, queries: DataFrame, wanted: Sequence[str], runtime: Runtime, *, rules: Rules | None = None, top: int = 0
    ) -> DataFrame:
        """Return a row for each query and proposed item, with the `wanted` features. The item is text."""
        pairs, schema = self.pairs(queries, wanted, runtime, rules=rules, top=top)
        return self.with_features(pairs.frame(schema), wanted)

    def with_features(self, rows: DataFrame, wanted: Sequence[str]) -> DataFrame:
        return with_side_tables(rows, [*self.side_tables, *self.known_tables], wanted)

    def pairs(
        self, queries: DataFrame, wanted: Sequence[str], runtime: Runtime, *, rules: Rules | None = None, top: int = 0
    ) -> tuple[ArrowRows, StructType]:
        """Return the pairs with only the queries' features. Those of `with_later_items` get grades and hashes."""
        candidates, cutoff = self.candidates, self.cutoff
        profiles = self.with_features(queries, [*wanted, *self.profile_columns]).drop(column(candidates.item))
        names = profiles.columns
        kept = [
            name
            for name in names
            if name in (NEW_EVENTS, EVENT_KINDS) or is_query_column(name) or (name != SEEN and not is_internal(name))
        ]
        added: dict[str, DataType] = {candidates.item: StringType(), IS_FILLER: BooleanType()}
        added |= dict.fromkeys(candidates.columns, DoubleType())
        if _LATER_ITEMS in names:
            added |= {GRADE: DoubleType(), LIST_HASH: LongType(), ROW_HASH: LongType()}
        types = {name: profiles.schema[name].dataType for name in kept} | added
        proposer = WorkerModel(PROPOSER, self.stage, runtime)
        chunk_size = max(_PAIRS_PER_CHUNK // sum(source.top + top for source in candidates.sources), 1)

        def propose(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for start in range(0, batch.num_rows, chunk_size):
                    columns = named_columns(batch.slice(start, chunk_size))
                    indices, pairs = proposer().propose(columns, rules=rules, top=top)
                    if _LATER_ITEMS in columns:
                        pairs |= _grades(columns, candidates.query, indices, pairs[candidates.item], cutoff)
                    yield batch_of(
                        {name: pairs[name] if name in added else columns[name].take(indices) for name in types}
                    )

        spread = ArrowRows.of_frame(repartition_evenly(profiles))
        return proposer.workers(spread.spark).apply(spread, propose), StructType(
            [StructField(*each) for each in types.items()]
        )


def with_later_items(queries: DataFrame, later: Events) -> DataFrame:
    """Give each query the items of its `later` events, by which its candidates are then graded."""
    items = later.targets.frame.groupBy(later.user_text.alias(later.user)).agg(
        F.collect_set(later.item_text).alias(_LATER_ITEMS)
    )
    return SideTable("the events", items, [later.user]).joined_to(queries, [_LATER_ITEMS])


def _grades(queries: Columns, query: str, indices: np.ndarray, items: pa.Array, cutoff: int) -> dict[str, pa.Array]:
    list_hashes = xxhash64(id_text(queries[query], query).fill_null(""), cutoff)
    row_hashes = xxhash64(list_hashes[indices], items)
    later_indices, later_items = flat_values(queries[_LATER_ITEMS], pa.string())
    is_taken = np.isin(row_hashes, xxhash64(list_hashes[later_indices], later_items))
    has_taken = np.bincount(indices, is_taken)[indices] > 0
    grades = pa.array(TAKEN_GRADE * is_taken, mask=~has_taken)
    return {GRADE: grades, LIST_HASH: pa.array(list_hashes[indices]), ROW_HASH: pa.array(row_hashes)}


@dataclass(frozen=True)
class Stages:
    """What the two stages read, whatever the cut-off."""

    candidates: FittedCandidates
    retrievers: Sequence[StoredRecommender]
    counts: Sequence[FittedCount] = ()
    history: HistoryView | None = None
    id_features: Sequence[IdFeature] = ()

    @classmethod
    def of(cls, model: StoredRecommender) -> "Stages":
        features = model.features
        assert features.candidates is not None
        return cls(features.candidates, model.retrievers, features.counts, model.history, features.ids)

    def generator(self, past: PointInTime, folder: str, *, with_seen: bool) -> CandidateGenerator:
        """Work out what the sources know at a point in time, and store the items' part in `folder`."""
        candidates, stage_folder = self.candidates, storage.join(folder, "proposals")
        tables = [past.profiles(candidates.query_columns, self.history, with_seen=with_seen)]
        profile_columns = [candidates.query, SEEN] if with_seen else [candidates.query]
        self._write_trending(past, folder)
        if candidates.of_kind(*FITTED_TYPES):
            half_life, scratch = _REPEATS_HALF_LIFE * candidates.horizon, f"{folder}/state-with-users"
            write_fitted_sources(
                candidates, self.id_features, past, half_life=half_life, folder=stage_folder, scratch=scratch
            )
        if candidates.from_own_items:
            tables.append(self._taken_items(past, folder))
            profile_columns += [TAKEN, TAKEN_WEIGHTS]
        for source in candidates.of_kind("table"):
            tables.append(_own_lists(past, source))
            profile_columns += [source.own("items"), source.own("scores")]
        retrievers = []
        newest = newest_micros(past.events.frame, str(past.events.time)) if self.retrievers else 0
        for source, retriever in zip(candidates.of_kind("retriever"), self.retrievers, strict=True):
            own_columns = retriever.features.history_columns
            profile_columns += [source.own(name) if name in own_columns else name for name in retriever.query_columns]
            if history := HistoryView.of(retriever.features, History(column=candidates.item, by=candidates.query)):
                tables.append(past.profiles([], history, with_seen=False).with_prefix(source.own("")))
            # A time in seconds may have lost its last microsecond.
            if retriever.trend and abs(newest - (retriever.trend.newest or 0)) > 1:
                retriever = with_trend_as_of(retriever, past.events, scratch=f"{folder}/{source.name}-trend")
            retrievers.append(retriever.bundle)
        if candidates.item_columns:
            tables.append(past.latest_of(candidates.item, candidates.item_columns))

        names = list(dict.fromkeys(profile_columns))
        Proposals(candidates=candidates, profile_columns=tuple(names)).write(f"{stage_folder}/{PROPOSALS_FILE}")
        stage = FirstStage(proposals=stage_folder, retrievers=tuple(retrievers))
        tables += past.counts(self.counts)
        return CandidateGenerator(candidates, stage, names, past.current_side_tables(), tables, past.end)

    def _write_trending(self, past: PointInTime, folder: str) -> None:
        item = self.candidates.item
        shares = item_shares(
            past.events.weighted_by(self.candidates.kinds), half_life=_TREND_HALF_LIFE * self.candidates.horizon
        )
        best = shares.orderBy(F.desc(SHARE), F.xxhash64(as_text(shares, item))).limit(_MOST_TRENDING)
        trending = materialized(best, f"{folder}/shares")
        write_items(trending, [item], lambda columns: np.zeros((len(columns[item]), 1)), f"{folder}/proposals/trending")

    def _taken_items(self, past: PointInTime, folder: str) -> SideTable:
        """Return each query's own items, and store the items' neighbours if a source proposes those."""
        candidates, query, item = self.candidates, self.candidates.query, self.candidates.item
        top = max(_MOST_SEEDS if each.kind in FITTED_TYPES else each.top for each in candidates.from_own_items)
        taken = proposals.taken_items(
            replace(past.events, weight=F.lit(1.0)).weighted_by(candidates.kinds),
            end=past.end,
            half_life=_REPEATS_HALF_LIFE * candidates.horizon,
            top=max(top, proposals.ITEMS_PAIRED),
            event_count=past.ingested.max_total_rows,
        )
        if candidates.of_kind("neighbours"):
            taken = materialized(taken, f"{folder}/taken")
            lists = proposals.neighbours(taken, f"{folder}/paired").toDF(item, "neighbours", "similarities")
            table = past.table(lists, [item], {"neighbours": item})
            write_keyed_store([table], f"{folder}/proposals/neighbours", scratch=folder)
        lists = taken.select("key", F.slice("items", 1, top), F.slice("scores", 1, top))
        return past.table(lists.toDF(query, TAKEN, TAKEN_WEIGHTS), [query], {TAKEN: item})


def _own_lists(past: PointInTime, source: FittedSource) -> SideTable:
    """Return each query's best items in a table of the user's own. Where it has times, the latest list counts."""
    if source.name not in past.candidate_tables:
        raise RecSparkError(f"The model has a table of candidates named {source.name}, and candidates.from has not.")
    own, before = past.candidate_tables[source.name], past.tables_before
    query, item, table = past.events.user, past.events.item, own.frame
    ids = [
        canonical(as_text(table, name)) if past.ingested.any_spelling([name]) else as_text(table, name)
        for name in (query, item)
    ]
    score = (
        F.coalesce(F.nanvl(column(PROPOSAL_SCORE), F.lit(0.0)), F.lit(0.0))
        if PROPOSAL_SCORE in table.columns
        else F.lit(0.0)
    )
    micros = F.unix_micros(column(own.time)) if own.time else F.lit(-(2**62))
    rows = table.select(*ids, score, micros).toDF("user", "item", "score", "time")
    if before is not None:
        rows = rows.where(F.col("time") < before)
    rows = rows.withColumn("latest", F.max("time").over(Window.partitionBy("user"))).where(
        F.col("time") == F.col("latest")
    )
    pairs = rows.groupBy("user", "item").agg(F.max("score").alias("score"))
    rank = F.row_number().over(Window.partitionBy("user").orderBy(F.desc("score"), F.xxhash64("item")))
    best = F.sort_array(F.collect_list(F.struct("rank", "item", "score")))
    ranked = pairs.withColumn("rank", rank).where(F.col("rank") <= 2 * source.top)
    lists = ranked.groupBy("user").agg(best.getField("item"), best.getField("score"))
    return past.table(
        lists.toDF(query, source.own("items"), source.own("scores")), [query], {source.own("items"): item}
    )
