"""Measuring models by their top-k lists of the whole catalogue, beside the simple models that they should beat."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.lake.columns import as_text
from rec_spark.lake.parquet import materialized
from rec_spark.members.counted import score_name
from rec_spark.members.member import ItemColumns, MemberSettings
from rec_spark.members.portfolio import (
    PORTFOLIO_FILE,
    PortfolioManifest,
    Ranker,
    blend_of_one,
    default_settings,
    member_folder,
)
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.past.weights import effective_rows
from rec_spark.recommenders.evaluation.audiences import measure_audiences
from rec_spark.recommenders.evaluation.baskets import measure_baskets
from rec_spark.recommenders.evaluation.breakdowns import Breakdown
from rec_spark.recommenders.evaluation.examples import example_lists
from rec_spark.recommenders.evaluation.held_out import BREAKDOWNS, HeldOut, Models
from rec_spark.recommenders.evaluation.list_metrics import measure_lists, measure_variety, user_of
from rec_spark.recommenders.evaluation.problem import ListProblem
from rec_spark.recommenders.evaluation.targets import (
    USER_WEIGHT,
)
from rec_spark.recommenders.fitting.members import MemberFitter, als_may_fail
from rec_spark.recommenders.lists.states import settings_for
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.state.counting import StateSettings
from rec_spark.state.state import State
from rec_spark.tasks.next_item import NextItem
from rec_spark.terminal import readable_duration, say, warn
from rec_spark.workspace.manifests import EvaluationResults, Example, new_id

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
    problem = ListProblem.of(held_out, model, horizon=task.horizon)
    if problem.users.isEmpty():
        warn(
            f"No {held_out.split_name} row is a target: each repeats an item that its user has had, has no user or no "
            "weight, or is not of the target kind. If users may want an item again, set `data.repeats: true`."
        )
        return _with_baskets(EvaluationResults(methods={name: {} for name in [*models, "baseline"]}), problem, models)

    if problem.steps.count > 1 and not held_out.is_brief:
        length = readable_duration(problem.steps.length // 10**6)
        say(f"The {held_out.split_name} events are replayed in {problem.steps.count} steps of {length}.")
    popularity = materialized(item_shares(problem.earlier), f"{scratch}/popularity")
    made = make_lists(problem, models)
    lists = {name: materialized(frame, f"{scratch}/lists-{name}") for name, frame in made.lists.items()}
    baselines = {} if held_out.is_brief else made.baselines() | _baselines(problem, task, model)
    for name, recommend in baselines.items():
        with omissions.optional(f"the baseline {name}"):
            lists[name] = materialized(recommend(), f"{scratch}/lists-{name}")

    def measure(parts: Collection[str]) -> EvaluationResults:
        targets, breakdowns = _sliced_targets(problem) if parts else (problem.targets, [])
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
    results = _with_baskets(results, problem, models)
    if model.kind == "portfolio" and not held_out.is_brief:
        with omissions.optional("the audiences"):
            results = results.with_metrics(measure_audiences(problem, model, first_name))
    return made.explained(results.model_copy(update={"could_be_luck": could_be_luck, "examples": examples}))


def _with_baskets(results: EvaluationResults, problem: ListProblem, models: Models) -> EvaluationResults:
    name, model = next(iter(models.items()))
    if model.portfolio and model.portfolio.baskets and not problem.held_out.is_brief:
        with problem.held_out.omissions.optional("the baskets"):
            return results.with_metrics(measure_baskets(problem, model, name))
    return results


def _baselines(problem: ListProblem, task: ListTask, model: StoredRecommender) -> Baselines:
    held_out, config, trend = problem.held_out, problem.held_out.config, problem.held_out.prepared.trend
    half_life = trend.half_life if trend else task.horizon // 4 if task.horizon else None
    trending = MemberSettings(type="trending", half_life=half_life, signal=score_name(half_life))

    @cache
    def settings() -> StateSettings:
        own = settings_for(model, problem.events, config, held_out.ingested)
        return own if half_life in (None, *own.half_lives) else own.model_copy(update={"half_lives": (half_life,)})

    def lists_of(member: MemberSettings) -> DataFrame:
        state, folder = problem.state(settings()), f"{held_out.scratch}/{new_id()}"
        fitter = MemberFitter(
            held_out.context.spark, State.open(state), folder, ItemColumns(model.item, []), als_width=task.als_width
        )
        fitter.fit(member, member_folder(folder, member.type))
        ranker = Ranker(members=(trending, member), blend=blend_of_one(member, trending))
        PortfolioManifest(state=settings(), item_type="string", lists=ranker).write(
            storage.join(folder, PORTFOLIO_FILE)
        )
        # It reads none of the model's own files, and so must not count their size against a worker's memory.
        return problem.replayed_lists(
            StoredRecommender(Bundle(features=folder, weights=folder, selection=folder, state=state))
        )

    members = {"baseline": MemberSettings(type="trending")}
    if trend:
        members["trending"] = trending
    if config.data.repeats:
        members["buy_it_again"] = MemberSettings(type="repeats")
    if config.model.IS_SEQUENTIAL:
        members["after_last_item"] = MemberSettings(type="after_last_item")
    if _wants_als(held_out, task):
        members["als"] = default_settings("als")
    return {name: partial(lists_of, member) for name, member in members.items()}


def _wants_als(held_out: HeldOut, task: ListTask) -> bool:
    context, settings = held_out.context, held_out.config.evaluate
    if "als" in settings.model_fields_set and settings.als is not None:
        return bool(settings.als)
    if held_out.config.portfolio:
        # The leaderboard has it, if it is a member.
        return False
    if task.training_events > _MAX_ALS_ROWS or als_may_fail(context):
        say("ALS is not among the baselines here. To add it, set `evaluate.als: true`.")
        return False
    return True


def _sliced_targets(problem: ListProblem) -> tuple[DataFrame, list[Breakdown]]:
    """Give each user and wanted item the slices of the first held-out row that has the two."""
    held_out, events, rows = problem.held_out, problem.events, problem.rows
    sliced, breakdowns = held_out.with_breakdowns(rows.in_split(held_out.split_name), rows, events.user, events.item)
    slices = sliced.groupBy(events.user_text.alias("id"), events.item_text.alias("item")).agg(
        *(F.min(breakdown.column).alias(breakdown.column) for breakdown in breakdowns)
    )
    return problem.targets.withColumn("id", user_of("user")).join(slices, ["id", "item"], "inner"), breakdowns
