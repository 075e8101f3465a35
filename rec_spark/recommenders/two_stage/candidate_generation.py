"""A two-stage model's first stage on Spark: what its sources know at a cut-off, and the rows that they then propose."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DataType, DoubleType, StringType, StructField, StructType

from rec_spark import storage
from rec_spark.bundle.manifest import FirstStage
from rec_spark.config.features import History
from rec_spark.config.recommender import PROPOSAL_SCORE
from rec_spark.errors import RecSparkError
from rec_spark.features.encoder import columns_of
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
from rec_spark.lake.arrow import in_at_most, map_batches, repartition_evenly, with_positional_names
from rec_spark.lake.clock import newest_micros
from rec_spark.lake.columns import as_text, column, is_internal
from rec_spark.lake.ids import canonical
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.parquet import materialized
from rec_spark.past import proposals
from rec_spark.past.history import HistoryView
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.lists.catalogue import write_items
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.retrieval.catalogue import with_trend_as_of
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import NEW_EVENTS, SEEN, Runtime

PROPOSER = "rec_spark.serving.proposer:Proposer"
# The half-lives of a query's own items and of the trend, in horizons.
_REPEATS_HALF_LIFE = 3
_TREND_HALF_LIFE = 1 / 4
_MOST_TRENDING = 20_000
_PAIRS_PER_CHUNK = 100_000


@dataclass(frozen=True)
class CandidateGenerator:
    """The sources of candidates at one cut-off, with the tables that give their pairs the ranker's features."""

    candidates: FittedCandidates
    stage: FirstStage
    profile_columns: list[str]
    side_tables: Sequence[SideTable]
    known_tables: Sequence[SideTable]

    def proposed(
        self, queries: DataFrame, wanted: Sequence[str], runtime: Runtime, *, rules: Rules | None = None, top: int = 0
    ) -> DataFrame:
        """Return a row for each query and proposed item, with the `wanted` features. The item is text."""
        candidates, tables = self.candidates, [*self.side_tables, *self.known_tables]
        profiles = with_side_tables(queries, tables, [*wanted, *self.profile_columns]).drop(column(candidates.item))
        names = profiles.columns
        kept = [name for name in names if name == NEW_EVENTS or (name != SEEN and not is_internal(name))]
        added: dict[str, DataType] = {candidates.item: StringType(), IS_FILLER: BooleanType()}
        added |= dict.fromkeys(candidates.columns, DoubleType())
        types = [*(profiles.schema[name].dataType for name in kept), *added.values()]
        schema = StructType([StructField(f"r{index}", data_type) for index, data_type in enumerate(types)])
        result_names = schema.names
        proposer = WorkerModel(PROPOSER, self.stage, runtime)
        chunk_size = max(_PAIRS_PER_CHUNK // sum(source.top + top for source in candidates.sources), 1)

        def propose(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for start in range(0, batch.num_rows, chunk_size):
                    columns = columns_of(batch.slice(start, chunk_size), names)
                    indices, pairs = proposer().propose(columns, rules=rules, top=top)
                    yield pa.record_batch(
                        [*(columns[name].take(indices) for name in kept), *(pairs[name] for name in added)],
                        result_names,
                    )

        spread = in_at_most(proposer.max_tasks(profiles), repartition_evenly(with_positional_names(profiles, names)))
        return with_side_tables(map_batches(spread, propose, schema).toDF(*kept, *added), tables, wanted)


@dataclass(frozen=True)
class Stages:
    """What the two stages read, whatever the cut-off."""

    candidates: FittedCandidates
    retrievers: Sequence[StoredRecommender]
    counts: Sequence[FittedCount] = ()
    history: HistoryView | None = None

    @classmethod
    def of(cls, model: StoredRecommender) -> "Stages":
        assert model.features.candidates is not None
        return cls(model.features.candidates, model.retrievers, model.features.counts, model.history)

    def generator(self, past: PointInTime, folder: str, *, with_seen: bool) -> CandidateGenerator:
        """Work out what the sources know at a point in time, and store the items' part in `folder`."""
        candidates, stage_folder = self.candidates, storage.join(folder, "proposals")
        tables = [past.profiles(candidates.query_columns, self.history, with_seen=with_seen)]
        profile_columns = [candidates.query, SEEN] if with_seen else [candidates.query]
        self._write_trending(past, folder)
        if candidates.of_kind("repeats", "neighbours"):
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
        return CandidateGenerator(candidates, stage, names, past.current_side_tables(), tables)

    def _write_trending(self, past: PointInTime, folder: str) -> None:
        item = self.candidates.item
        shares = item_shares(past.events, half_life=_TREND_HALF_LIFE * self.candidates.horizon)
        best = shares.orderBy(F.desc(SHARE), F.xxhash64(as_text(shares, item))).limit(_MOST_TRENDING)
        trending = materialized(best, f"{folder}/shares")
        write_items(trending, [item], lambda columns: np.zeros((len(columns[item]), 1)), f"{folder}/proposals/trending")

    def _taken_items(self, past: PointInTime, folder: str) -> SideTable:
        """Return each query's own items, and store the items' neighbours if a source proposes those."""
        candidates, query, item = self.candidates, self.candidates.query, self.candidates.item
        taken = proposals.taken_items(past.events, end=past.end, half_life=_REPEATS_HALF_LIFE * candidates.horizon)
        if candidates.of_kind("neighbours"):
            taken = materialized(taken, f"{folder}/taken")
            pairs = proposals.neighbours(taken)
            lists = proposals.as_lists(pairs, "item", ["neighbour", "similarity"], top=_MOST_TRENDING)
            table = past.table(lists.toDF(item, "neighbours", "similarities"), [item], {"neighbours": item})
            write_keyed_store([table], f"{folder}/proposals/neighbours", scratch=folder)
        top = max(source.top for source in candidates.of_kind("repeats", "neighbours"))
        lists = proposals.as_lists(taken, "user", ["item", "weight"], top=top)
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
    lists = proposals.as_lists(
        proposals.with_rank(pairs, "user", "item", F.col("score")), "user", ["item", "score"], top=2 * source.top
    )
    return past.table(
        lists.toDF(query, source.own("items"), source.own("scores")), [query], {source.own("items"): item}
    )
