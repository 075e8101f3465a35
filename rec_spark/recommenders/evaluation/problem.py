"""The queries of a held-out split: each user in each step, with the items that their list should contain."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import History
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.parquet import materialized
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.lake.splits import ROW_HASH, SPLIT, uniform_draw
from rec_spark.members.choosing import Validation
from rec_spark.members.member import ItemColumns
from rec_spark.members.replay import GIVEN_ITEMS, STEP, WANTED
from rec_spark.past.events import Events
from rec_spark.past.state_building import build_state
from rec_spark.past.steps import Steps
from rec_spark.recommenders.evaluation.held_out import HeldOut
from rec_spark.recommenders.evaluation.list_metrics import KEY_SEPARATOR
from rec_spark.recommenders.evaluation.targets import (
    GIVEN,
    USER_WEIGHT,
    earlier_events,
    end_of,
    steps_of,
    users_with_targets,
    with_first_events_given,
)
from rec_spark.recommenders.lists.states import settings_for, write_item_features
from rec_spark.recommenders.lists.top_k import top_k_frame
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.items import Catalogue
from rec_spark.serving.runtime import SEEN
from rec_spark.state.counting import StateSettings
from rec_spark.state.segments import ITEM_FEATURES
from rec_spark.state.state import MAX_ITEMS, State
from rec_spark.terminal import say
from rec_spark.workspace.manifests import fingerprint

QUERY_KEY = "_rec_spark_query"
# The lists of every method are compared with all the items, so a larger problem is measured on a sample of its users.
_MOST_PAIRS = 2 * 10**10
_FEWEST_QUERIES = 20_000
# The driver chooses among members on so many queries, and on fewer of them if there are many items.
_VALIDATION_QUERIES = (1000, 8000)
_VALIDATION_PAIRS = 10**8


@dataclass(frozen=True)
class ListProblem:
    held_out: HeldOut
    rows: SplitRows
    events: Events
    with_given: Events
    """The same, with `GIVEN` as the split of those events of new users that their queries may read."""
    users: DataFrame
    """Each user who has a target, as of the start of the split."""
    steps: Steps
    _states: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, held_out: HeldOut, model: StoredRecommender, *, horizon: int | None = None) -> "ListProblem":
        """With a `horizon` in seconds, only the events within it are targets."""
        config, split_name, rows = held_out.config, held_out.split_name, held_out.all_rows(model)
        events = Events.of(rows.frame, config, model.user, model.item)
        if horizon:
            events = replace(events, frame=materialized(events.frame, f"{held_out.scratch}/events"))
            cutoff = end_of(
                earlier_events(events, split_name).frame, str(events.time), held_out.prepared.split, split_name
            )
            events = events.up_to(cutoff + horizon * 10**6)
        with_given = with_first_events_given(events, split_name, config)
        users = users_with_targets(
            with_given,
            split_name,
            model.query_columns,
            history=model.history if History.NAME in model.query_columns else None,
            static=IngestedTables(held_out.context, held_out.ingested).side_columns([events.user]),
            repeats=config.data.repeats,
        )
        sizes = {feature.name: feature.rows for feature in model.features.ids}
        most_users = max(_MOST_PAIRS // sizes.get(model.item, 1), _FEWEST_QUERIES)
        if (row_count := held_out.prepared.rows[split_name]) > most_users and (count := users.count()) > most_users:
            say(f"The {row_count:,} {split_name} rows have {count:,} users, of whom about {most_users:,} are measured.")
            users = users.where(uniform_draw(F.xxhash64(as_text(users, model.user)), "measured") < most_users / count)
        steps = (
            steps_of(config, events, split_name)
            if sizes.get(model.item, 0) <= MAX_ITEMS and not held_out.has_one_step
            else Steps()
        )
        return cls(held_out, rows, events, with_given, materialized(users, f"{held_out.scratch}/users"), steps)

    @property
    def earlier(self) -> Events:
        return earlier_events(self.events, self.held_out.split_name)

    @property
    def own_past(self) -> Events:
        return earlier_events(self.with_given, self.held_out.split_name, with_given=True)

    @property
    def top(self) -> int:
        return max(self.held_out.config.evaluate.cutoffs)

    @property
    def tables(self) -> IngestedTables:
        return IngestedTables(self.held_out.context, self.held_out.ingested)

    @cached_property
    def queries(self) -> DataFrame:
        """The users' columns with `STEP`, that step's `WANTED`, and a `QUERY_KEY`. A first query's is the user."""
        events, name = self.with_given, self.events.user
        user = as_text(self.users, name)
        users = self.users.drop(SEEN).withColumns({QUERY_KEY: user, STEP: F.lit(1)})
        if events is not self.events:
            given = events.frame.where(F.col(SPLIT) == GIVEN).groupBy(events.user_text.alias(QUERY_KEY))
            order = [column(str(events.time)).alias("time"), F.col(ROW_HASH), events.item_text.alias("item")]
            users = users.join(
                given.agg(F.sort_array(F.collect_list(F.struct(*order)))["item"].alias(GIVEN_ITEMS)), QUERY_KEY, "left"
            )
        if self.steps.count > 1:
            is_target = (F.col(SPLIT) == self.held_out.split_name) & events.is_target & (events.weight > 0)
            step = self.steps.of(events, F.lit(True)).alias(STEP)
            taken = events.frame.where(is_target).select(
                events.user_text.alias(QUERY_KEY), events.item_text.alias("item"), step
            )
            if not self.held_out.config.data.repeats:
                taken = taken.groupBy(QUERY_KEY, "item").agg(F.min(STEP).alias(STEP))
            by_step = taken.groupBy(QUERY_KEY, STEP).agg(F.collect_set("item").alias("_rec_spark_taken"))
            users = (
                users.drop(STEP)
                .join(by_step, QUERY_KEY)
                .withColumn(WANTED, F.array_intersect(WANTED, "_rec_spark_taken"))
            )
            is_first = F.col(STEP) == F.min(STEP).over(Window.partitionBy(QUERY_KEY))
            key = F.when(is_first, F.col(QUERY_KEY)).otherwise(F.concat_ws(KEY_SEPARATOR, QUERY_KEY, STEP))
            users = users.where(F.array_size(WANTED) > 0).withColumn(QUERY_KEY, key).drop("_rec_spark_taken")
        is_as_stored = events is self.events and self.steps.count == 1
        return users if is_as_stored else materialized(users, f"{self.held_out.scratch}/queries")

    @property
    def targets(self) -> DataFrame:
        """A row for each query, as `user`, and wanted `item`, with the user's `weight`."""
        return self.queries.select(
            F.col(QUERY_KEY).alias("user"), F.col(USER_WEIGHT).alias("weight"), F.explode(WANTED).alias("item")
        )

    def state(self, settings: StateSettings, model: StoredRecommender | None = None) -> str:
        """Return the folder of a state with the split's events in their steps, and the `model`'s items' features."""
        key, split_name = fingerprint(settings), self.held_out.split_name
        is_held_out = F.col(SPLIT).isin(split_name, GIVEN)
        events = self.with_given.where(F.col(SPLIT).isin("train", "validation") | is_held_out)
        if key not in self._states:
            # Only its own query may know whose a given event is.
            user = F.when(F.col(SPLIT) != GIVEN, column(events.user))
            unlinked = replace(events, frame=events.frame.withColumn(events.user, user))
            build_state(
                unlinked, settings, f"{self.held_out.scratch}/state-{key}", step=self.steps.of(events, is_held_out)
            )
        folder = self._states.setdefault(key, f"{self.held_out.scratch}/state-{key}")
        if model and not storage.exists(storage.join(folder, ITEM_FEATURES)):
            write_item_features(model.item_columns, events, folder, is_known=~is_held_out)
        return folder

    def with_state(self, model: StoredRecommender) -> StoredRecommender:
        settings = settings_for(model, self.events, self.held_out.config, self.held_out.ingested)
        if settings.is_timed and self.events.time is None:
            raise RecSparkError("it needs data.time")
        return model.with_folders(state=self.state(settings, model))

    def replayed_lists(self, model: StoredRecommender) -> DataFrame:
        """Return each query's list from a model that has one of this problem's states: `user`, `item` and `rank`."""
        maker, top = model.list_maker(), self.top
        results = top_k_frame(
            self.queries.drop(WANTED),
            lambda columns: maker().replayed(columns, top),
            Catalogue(column="item", id_type="string", parts=(), size=0),
            top=top,
            keep=[QUERY_KEY],
            workers=maker.workers(self.users.sparkSession),
        )
        return as_lists(results, QUERY_KEY, "item")

    def validation(self, folder: str, queries: DataFrame | None = None) -> Validation:
        """Bring a sample of the queries to the driver, with the state in a folder."""
        state = State.open(folder)
        size = int(np.clip(_VALIDATION_PAIRS // max(len(state.items), 1), *_VALIDATION_QUERIES))
        rows = self.queries if queries is None else queries
        sample = to_arrow_table(
            with_positional_names(rows.orderBy(F.xxhash64(QUERY_KEY, F.lit(1))).limit(size), rows.columns)
        )
        columns = {name: values.combine_chunks() for name, values in zip(rows.columns, sample.columns, strict=True)}
        item_columns = ItemColumns(self.events.item, [state.segments[0].item_features])
        return Validation(state, columns, item_columns, self.held_out.config.evaluate.cutoffs[0])


def as_lists(results: DataFrame, user: str, item: str) -> DataFrame:
    """Bring the results of `top_k_frame` to `user`, `item` and `rank`, with the ids as text."""
    return results.select(as_text(results, user).alias("user"), as_text(results, item).alias("item"), F.col("rank"))
