"""Fitting the list members that have weights, from the users of a state."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType
from scipy import sparse

from rec_spark import storage
from rec_spark.features.fitted import IdFeature
from rec_spark.features.keyed_store import vector_column
from rec_spark.lake.arrow import task_count
from rec_spark.lake.parquet import materialized
from rec_spark.lake.session import checkpoints_in, is_connect
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.lake.tasks import ArrowRows, batch_of
from rec_spark.members import als, content, ease
from rec_spark.members.member import ItemColumns, Member, MemberSettings, write_item_table
from rec_spark.members.portfolio import MEMBER_CLASSES
from rec_spark.members.queries import Queries, damped, events_in_state
from rec_spark.members.successors import write_successors
from rec_spark.state.counting import decay
from rec_spark.state.segments import write_without_users
from rec_spark.state.state import State
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import new_id

# EASE and the successors add up their users' events on the driver, a shard at a time, and stop after this many.
_MOST_EVENTS = 30_000_000
_ALS_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class MemberFitter:
    """It reads only the events that the state knows, and none of a replay's later steps."""

    spark: SparkSession
    state: State
    scratch: str
    item_columns: ItemColumns
    content_features: Sequence[IdFeature] = ()
    als_width: int = als.WIDTH

    def fit(self, settings: MemberSettings, folder: str) -> Member:
        state = self.state
        if settings.type == "ease":
            ids, gram = self._gram(settings.half_life)
            ease.write_ease(folder, state.settings, ids, gram, settings.penalty)
        elif settings.type == "als":
            self._write_als(settings, folder)
        elif settings.type == "content":
            names = [name for feature in self.content_features for name in feature.columns]
            content.write_content(folder, self.content_features, self.item_columns.of(state.items.ids, names))
        elif settings.type == "after_last_item":
            write_successors(folder, state, (each.past for each in self._sampled_users()))
        elif settings.type == "bought_together":
            write_without_users(state.segments[0], folder)
        return MEMBER_CLASSES[settings.type](settings, folder)

    def frequent_items(self, half_life: int | None) -> tuple[np.ndarray, float]:
        """Return the positions of the items that EASE takes, and their share of the events."""
        counts = self.state.settings.kinds.worths @ self.state.counts(half_life)
        order = np.lexsort((self.state.items.hashes, -counts))[: min(ease.MAX_ITEMS, self.state.is_known.sum())]
        return order, counts[order].sum() / max(counts.sum(), 1e-300)

    @lru_cache(maxsize=1)  # noqa: B019
    def _gram(self, half_life: int | None) -> tuple[pa.Array, np.ndarray]:
        positions, _ = self.frequent_items(half_life)
        gram = ease.gram_matrix(_ratings(users, half_life)[:, positions] for users in self._sampled_users())
        return self.state.items.ids.take(positions), gram

    def _sampled_users(self) -> Iterator[Queries]:
        segment = self.state.segments[0]
        share = min(_MOST_EVENTS / max(segment.manifest.events, 1), 1)
        return (
            _users_of(self.state, part) for part in segment.user_parts[: math.ceil(share * len(segment.user_parts))]
        )

    def _write_als(self, settings: MemberSettings, folder: str) -> None:
        from pyspark.ml.recommendation import ALS

        segment = self.state.segments[0]
        size = storage.size(segment.folder) // len(segment.user_parts)
        pieces = [
            (partial(_rating_rows, segment.folder, part, settings.half_life), size) for part in segment.user_parts
        ]
        schema = StructType().add("user", "integer").add("item", "integer").add("rating", "float")
        ratings = materialized(ArrowRows.of_pieces(self.spark, pieces).frame(schema), f"{self.scratch}/{new_id()}")
        estimator = ALS(
            rank=self.als_width,
            maxIter=_ALS_ITERATIONS,
            implicitPrefs=True,
            regParam=settings.penalty,
            alpha=als.CONFIDENCE,
            seed=0,
            checkpointInterval=3,
        )
        with checkpoints_in(self.spark, f"{self.scratch}/checkpoints"):
            factors = to_arrow_table(estimator.setNumBlocks(task_count(ratings)).fit(ratings).itemFactors)
        vectors = factors["features"].combine_chunks().flatten().to_numpy().reshape(factors.num_rows, -1)
        ids = self.state.items.ids.take(factors["id"].combine_chunks())
        write_item_table(folder, self.state.settings, ids, {"vector": vector_column(vectors)})


def als_may_fail(context: Context) -> bool:
    """Not every Spark Connect server has Spark ML, and not every Databricks runtime can checkpoint into a volume."""
    return is_connect(context.spark) or context.workspace.startswith("/Volumes/")


def _users_of(state: State, part: int) -> Queries:
    events = next(state.segments[0].all_events([part]))
    events = events.filter(events["step"].to_numpy() <= state.step)
    users, kinds = events["user"].combine_chunks().dictionary_encode(), state.settings.kinds
    return Queries(state, kinds, len(users.dictionary), events_in_state(state, kinds, users.indices.to_numpy(), events))


def _ratings(users: Queries, half_life: int | None) -> sparse.csr_matrix:
    """Return [users, M], on the scale of `Queries.seed_matrix`."""
    return damped(users.matrix(users.past, decay(users.state.clock - users.past.times, half_life)))


def _rating_rows(folder: str, part: int, half_life: int | None) -> Iterator[pa.RecordBatch]:
    state = State.open(folder)
    ratings, parts = _ratings(_users_of(state, part), half_life).tocoo(), state.segments[0].user_parts
    # ALS takes only 32-bit ids.
    users = (ratings.row.astype(np.int64) * len(parts) + parts.index(part)) % 2**31
    yield batch_of({"user": users.astype(np.int32), "item": ratings.col.astype(np.int32), "rating": ratings.data})
