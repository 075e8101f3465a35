"""Measuring models by their top-k lists of the whole catalogue, as of the start of the held-out split."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.features import History
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.lake.columns import as_text
from rec_spark.lake.parquet import materialized
from rec_spark.lake.session import is_connect
from rec_spark.lake.splits import SPLIT
from rec_spark.past.events import Events
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.past.weights import effective_rows, normalized_weight
from rec_spark.recommenders.evaluation import list_baselines
from rec_spark.recommenders.evaluation.breakdowns import Breakdown
from rec_spark.recommenders.evaluation.examples import example_lists
from rec_spark.recommenders.evaluation.held_out import BREAKDOWNS, HeldOut, Models
from rec_spark.recommenders.evaluation.list_metrics import measure_lists, measure_variety
from rec_spark.recommenders.evaluation.targets import (
    USER_WEIGHT,
    WANTED,
    earlier_events,
    end_of,
    users_with_targets,
    with_first_events_given,
)
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.tasks.next_item import NextItem
from rec_spark.terminal import say, warn
from rec_spark.workspace.manifests import EvaluationResults, Example

# By default, ALS is trained only on up to this many rows.
_MAX_ALS_ROWS = 2_000_000
MAX_ALS_WIDTH = 64
"""The time that ALS takes grows with the cube of its width."""

Baselines = dict[str, Callable[[], DataFrame]]
"""A function for each baseline that makes its lists, so that each can fail alone."""


@dataclass(frozen=True)
class ListTask:
    """What the config's kind of recommender asks of lists, whichever model makes them."""

    training_events: int
    als_width: int = MAX_ALS_WIDTH
    horizon: int | None = None
    """Only the events within this many seconds of the cut-off are targets."""


@dataclass(frozen=True)
class ListProblem:
    """The users to make lists for, and the events."""

    held_out: HeldOut
    events: Events
    users: DataFrame
    own_past: Events
    """The earlier events, and those of new users that their queries are given."""

    @property
    def earlier(self) -> Events:
        return earlier_events(self.events, self.held_out.split_name)

    @property
    def top(self) -> int:
        return max(self.held_out.config.evaluate.cutoffs)

    @property
    def tables(self) -> IngestedTables:
        return IngestedTables(self.held_out.context, self.held_out.ingested)

    @property
    def targets(self) -> DataFrame:
        """A row for each `user` and wanted `item`, with the user's `weight`."""
        user = as_text(self.users, self.events.user).alias("user")
        return self.users.select(user, F.col(USER_WEIGHT).alias("weight"), F.explode(WANTED).alias("item"))


@dataclass(frozen=True)
class ModelLists:
    """The lists of the models that are measured."""

    lists: dict[str, DataFrame]
    """By model, the columns `user`, `item` and `rank`."""
    item_count: int | None = None
    """The number of items that could be listed. With None, all those of the earlier events could."""

    def baselines(self) -> Baselines:
        """Return the baselines that only this kind of model has."""
        return {}

    def explained(self, results: EvaluationResults) -> EvaluationResults:
        """Add what only this kind of model can tell of its results."""
        return results


def measure_top_k(
    held_out: HeldOut, models: Models, task: ListTask, make_lists: Callable[[ListProblem, Models], ModelLists]
) -> EvaluationResults:
    omissions, scratch, cutoffs = held_out.omissions, held_out.scratch, held_out.config.evaluate.cutoffs
    first_name, model = next(iter(models.items()))
    rows = held_out.all_rows(model)
    problem = _problem(held_out, model, rows, task)
    if problem.users.isEmpty():
        warn(
            f"No {held_out.split_name} row is a target: each repeats an item that its user has had, or has no weight. "
            "If users may want an item again, set `data.repeats: true`."
        )
        return EvaluationResults(methods={name: {} for name in [*models, "baseline"]})

    popularity = materialized(item_shares(problem.earlier), f"{scratch}/popularity")
    made = make_lists(problem, models)
    lists = {name: materialized(frame, f"{scratch}/lists-{name}") for name, frame in made.lists.items()}
    baselines = {} if held_out.is_brief else made.baselines() | _baselines(problem, task, popularity)
    for name, recommend in baselines.items():
        with omissions.optional(f"the baseline {name}"):
            lists[name] = materialized(recommend(), f"{scratch}/lists-{name}")

    def measure(parts: Collection[str]) -> EvaluationResults:
        targets, breakdowns = _sliced_targets(problem, rows) if parts else (problem.targets, [])
        return measure_lists(targets, lists, cutoffs=cutoffs, breakdowns=breakdowns)

    results = omissions.with_working_parts([] if held_out.is_brief else [BREAKDOWNS], measure)
    could_be_luck = NextItem().could_be_luck(
        results.methods[first_name],
        top=cutoffs[0],
        items=made.item_count or popularity.count(),
        users=effective_rows(problem.users, F.col(USER_WEIGHT)),
    )
    examples: tuple[Example, ...] = ()
    with omissions.optional("coverage and novelty"):
        shares = popularity.select(as_text(popularity, model.item).alias("item"), F.col(SHARE).alias("share"))
        results = results.with_metrics(measure_variety(lists, shares, cutoff=cutoffs[0]))
    if held_out.context.verbose and not held_out.is_brief:
        with omissions.optional("the examples"):
            examples = example_lists(problem.tables, problem.users, problem.own_past, lists[first_name])
    return made.explained(results.model_copy(update={"could_be_luck": could_be_luck, "examples": examples}))


def _problem(held_out: HeldOut, model: StoredRecommender, rows: SplitRows, task: ListTask) -> ListProblem:
    config, split_name = held_out.config, held_out.split_name
    events = Events.of(rows.frame, config, model.user, model.item)
    if task.horizon:
        events = replace(events, frame=materialized(events.frame, f"{held_out.scratch}/events"))
        cutoff = end_of(earlier_events(events, split_name).frame, str(events.time), held_out.prepared.split, split_name)
        events = events.up_to(cutoff + task.horizon * 10**6)
    history = model.history
    with_given = with_first_events_given(events, split_name, config)
    users = users_with_targets(
        with_given,
        split_name,
        model.query_columns,
        history=history if History.NAME in model.query_columns else None,
        static=IngestedTables(held_out.context, held_out.ingested).side_columns([events.user]),
        repeats=config.data.repeats,
    )
    own_past = earlier_events(with_given, split_name, with_given=True)
    return ListProblem(held_out, events, materialized(users, f"{held_out.scratch}/users"), own_past)


def _baselines(problem: ListProblem, task: ListTask, popularity: DataFrame) -> Baselines:
    config, trend = problem.held_out.config, problem.held_out.prepared.trend
    users, earlier, top = problem.users, problem.earlier, problem.top

    @cache
    def shares() -> DataFrame:
        if trend:
            return item_shares(earlier, half_life=trend.half_life)
        return item_shares(earlier, half_life=task.horizon / 4) if task.horizon else popularity

    def als() -> DataFrame:
        training = earlier.where(F.col(SPLIT) == "train")
        training = replace(training, weight=normalized_weight(config.label, training.frame))
        return list_baselines.als(users, training, top=top, width=task.als_width, scratch=problem.held_out.scratch)

    baselines = {"baseline": lambda: list_baselines.most_shared(users, earlier.user, popularity, top=top)}
    if trend:
        baselines["trending"] = lambda: list_baselines.most_shared(users, earlier.user, shares(), top=top)
    if config.data.repeats:
        baselines["buy_it_again"] = lambda: list_baselines.buy_it_again(users, problem.own_past, shares(), top=top)
    if config.model.IS_SEQUENTIAL:
        baselines["after_last_item"] = lambda: list_baselines.after_last_item(users, earlier, shares(), top=top)
    if _wants_als(problem.held_out, task):
        baselines["als"] = als
    return baselines


def _wants_als(held_out: HeldOut, task: ListTask) -> bool:
    context, settings = held_out.context, held_out.config.evaluate
    if "als" in settings.model_fields_set and settings.als is not None:
        return bool(settings.als)
    # Not every Spark Connect server has Spark ML, and not every Databricks runtime can checkpoint into a volume.
    may_fail = is_connect(context.spark) or context.workspace.startswith("/Volumes/")
    if task.training_events > _MAX_ALS_ROWS or may_fail:
        say("ALS is not among the baselines here. To add it, set `evaluate.als: true`.")
        return False
    return True


def _sliced_targets(problem: ListProblem, rows: SplitRows) -> tuple[DataFrame, list[Breakdown]]:
    """Give each user and wanted item the slices of the first held-out row that has the two."""
    held_out, events = problem.held_out, problem.events
    sliced, breakdowns = held_out.with_breakdowns(rows.in_split(held_out.split_name), rows, events.user, events.item)
    slices = sliced.groupBy(events.user_text.alias("user"), events.item_text.alias("item")).agg(
        *(F.min(breakdown.column).alias(breakdown.column) for breakdown in breakdowns)
    )
    return problem.targets.join(slices, ["user", "item"], "inner"), breakdowns
