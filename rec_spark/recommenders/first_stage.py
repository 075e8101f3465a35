"""A two-stage model's first stage on Spark: what its sources know at a cut-off, and the rows that they then propose."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DataType, DoubleType, StringType, StructField, StructType

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle, FirstStage
from rec_spark.config.features import History
from rec_spark.config.recommender import PROPOSAL_SCORE
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted_candidates import (
    IS_BACKFILL,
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
from rec_spark.recommenders.catalogue import with_trend_as_of, write_items
from rec_spark.recommenders.known import Known, with_prefix
from rec_spark.recommenders.stored_model import features_of, history_of, side_columns, trend_of
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import NEW_EVENTS, SEEN, Runtime

PROPOSER = "rec_spark.serving.proposer:Proposer"
# The half-lives of a query's own items and of the trend, in horizons.
_REPEATS_HALF_LIFE = 3
_TREND_HALF_LIFE = 1 / 4
_MOST_TRENDING = 20_000
_PAIRS_PER_CHUNK = 100_000


@dataclass(frozen=True)
class AtCutoff:
    """Everything that the two stages know at one cut-off."""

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
        added: dict[str, DataType] = {candidates.item: StringType(), IS_BACKFILL: BooleanType()}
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


def at_cutoff(
    known: Known,
    cutoff: int,
    candidates: FittedCandidates,
    retrievers: Sequence[Bundle],
    *,
    counts: Sequence[FittedCount],
    history: HistoryView | None,
    side_tables: Sequence[SideTable],
    own_tables: Mapping[str, SideTable],
    folder: str,
    with_seen: bool,
    tables_before: int | None,
) -> AtCutoff:
    """Work out what is known from the events up to the microsecond `cutoff`, and store the items' part in `folder`.

    The user's tables are read as they were before the microsecond `tables_before`, or with None as they are now.
    """
    events = known.events.where(F.unix_micros(column(str(known.events.time))) <= cutoff)
    known = replace(known, events=events)
    query, item = candidates.query, candidates.item
    stage_folder = storage.join(folder, "proposals")
    tables = [known.profiles(candidates.query_columns, history, with_seen=with_seen)]
    profile_columns = [query, SEEN] if with_seen else [query]

    shares = item_shares(events, half_life=_TREND_HALF_LIFE * candidates.horizon)
    trending = materialized(
        shares.orderBy(F.desc(SHARE), F.xxhash64(as_text(shares, item))).limit(_MOST_TRENDING), f"{folder}/shares"
    )
    write_items(trending, [item], lambda columns: np.zeros((len(columns[item]), 1)), f"{stage_folder}/trending")

    if counted := candidates.of_kind("repeats", "neighbours"):
        taken = proposals.taken_items(events, end=cutoff, half_life=_REPEATS_HALF_LIFE * candidates.horizon)
        if candidates.of_kind("neighbours"):
            taken = materialized(taken, f"{folder}/taken")
            lists = proposals.as_lists(
                proposals.neighbours(taken), "item", ["neighbour", "similarity"], top=_MOST_TRENDING
            )
            table = known.table(lists.toDF(item, "neighbours", "similarities"), [item], {"neighbours": item})
            write_keyed_store([table], f"{stage_folder}/neighbours", scratch=folder)
        lists = proposals.as_lists(taken, "user", ["item", "weight"], top=max(source.top for source in counted))
        tables.append(known.table(lists.toDF(query, TAKEN, TAKEN_WEIGHTS), [query], {TAKEN: item}))
        profile_columns += [TAKEN, TAKEN_WEIGHTS]

    for source in candidates.of_kind("table"):
        tables.append(_own_lists(known, source, own_tables[source.name], tables_before))
        profile_columns += [source.own("items"), source.own("scores")]

    current = []
    newest = newest_micros(events.frame, str(events.time)) if retrievers else 0
    for source, bundle in zip(candidates.of_kind("retriever"), retrievers, strict=True):
        history_columns = features_of(bundle).history_columns
        profile_columns += [
            source.own(name) if name in history_columns else name for name in side_columns(bundle, "query")
        ]
        if own_history := history_of(bundle, History(column=item, by=query), label=None):
            tables.append(with_prefix(known.profiles([], own_history, with_seen=False), source.own("")))
        # A time in seconds may have lost its last microsecond.
        if (trend := trend_of(bundle)) and abs(newest - (trend.newest or 0)) > 1:
            bundle = with_trend_as_of(bundle, events, trend, scratch=f"{folder}/{source.name}-trend", runtime=Runtime())
        current.append(bundle)

    if candidates.item_columns:
        tables.append(known.latest_of(item, candidates.item_columns))
    profile_columns = list(dict.fromkeys(profile_columns))
    Proposals(candidates=candidates, profile_columns=tuple(profile_columns)).write(f"{stage_folder}/{PROPOSALS_FILE}")
    stage = FirstStage(proposals=stage_folder, retrievers=tuple(current))
    side_tables = [table.before(tables_before) for table in side_tables]
    return AtCutoff(candidates, stage, profile_columns, side_tables, [*tables, *known.counts(counts, end=cutoff)])


def _own_lists(known: Known, source: FittedSource, own: SideTable, before: int | None) -> SideTable:
    """Return each query's best items in a table of the user's own. Where it has times, the latest list counts."""
    query, item, table = known.events.user, known.events.item, own.frame
    ids = [
        canonical(as_text(table, name)) if known.ingested.any_spelling([name]) else as_text(table, name)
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
    return known.table(
        lists.toDF(query, source.own("items"), source.own("scores")), [query], {source.own("items"): item}
    )
