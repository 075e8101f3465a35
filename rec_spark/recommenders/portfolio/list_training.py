"""Trying the members that make lists, on a replay of the validation events, and storing those that are chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.data import seconds
from rec_spark.config.model import AUTO, LIST_MEMBERS
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import listing
from rec_spark.features.event_kinds import ONE_KIND
from rec_spark.features.fitted import IdFeature, count_rows
from rec_spark.lake.columns import column
from rec_spark.lake.splits import SPLIT
from rec_spark.members import content, ease
from rec_spark.members.activity import Activity
from rec_spark.members.choosing import Measured, Validation
from rec_spark.members.counted import Trending, score_name
from rec_spark.members.member import ItemColumns, Member, MemberSettings
from rec_spark.members.portfolio import (
    NETWORK,
    PORTFOLIO_FILE,
    PortfolioManifest,
    Ranker,
    default_settings,
    member_folder,
)
from rec_spark.past.events import Events
from rec_spark.past.state_building import build_state, state_settings
from rec_spark.past.trend import time_span
from rec_spark.past.weights import training_mean_weight
from rec_spark.recommenders.evaluation.baskets import basket_queries
from rec_spark.recommenders.evaluation.held_out import HeldOut
from rec_spark.recommenders.evaluation.problem import ListProblem
from rec_spark.recommenders.fitting.members import MemberFitter, als_may_fail
from rec_spark.recommenders.lists.states import write_item_features
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.state.counting import HALF_LIVES, StateSettings
from rec_spark.state.state import State
from rec_spark.terminal import say
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.manifests import new_id

# A user's taste, and which items go together, change more slowly than what is popular.
_TASTE_HALF_LIVES = 16
_MOST_EVENTS_FOR_PAIRS = 200_000_000
_LEAST_SHARE_FOR_EASE = 0.5
# A member that is this far behind the best is not tuned further.
_HOPELESS = 0.7


@dataclass(frozen=True, eq=False)
class ListTraining:
    held_out: HeldOut
    model: StoredRecommender
    """It says which columns are the user's and the item's."""
    folder: str

    def blend(self, contest: Contest, earlier: PortfolioManifest | None) -> Blended:
        """With the `earlier` model of a warm start, only its members are fitted, with its settings."""
        portfolio, validation = self._config.portfolio, self._validation
        assert portfolio is not None
        fitter, metric = self._fitter(validation.state, self.model), f"ndcg_at_{validation.cutoff}"
        kept = {each.type: each for each in earlier.lists.members} if earlier and earlier.lists else {}
        named = [NETWORK if name == portfolio.NETWORK else name for name in portfolio.named_members]
        trending = validation.measure(Trending(self._settings_of("trending"), ""), None).member
        measured: dict[str, Measured] = {}

        def attempt(name: str) -> tuple[float, float]:
            if name == NETWORK:
                from rec_spark.serving.network_member import NetworkMember

                measured[name] = validation.measure(NetworkMember(contest.train_network(), Runtime()), trending)
            else:
                settings = self._settings_of(name)
                settings = settings.model_copy(update={"penalty": kept[name].penalty}) if name in kept else settings
                rivals = [each.merit for each in measured.values()]
                measured[name] = self._tuned(
                    validation, fitter, settings, trending, math.inf if name in kept else max(rivals, default=0)
                )
            return measured[name].ndcg, measured[name].seconds_per_query

        for name in (*LIST_MEMBERS, NETWORK):
            if name in named or (not named and self._applies(name) and (name in kept or not kept)):
                unsuited = (
                    None
                    if portfolio.type != AUTO and name != "content"
                    else self._unsuited(name, fitter, is_named=name in named)
                )
                contest.attempt(
                    portfolio.NETWORK if name == NETWORK else name, partial(attempt, name), metric, unsuited=unsuited
                )
        contest.require_any()
        only = next(iter(measured)) if len(named) == 1 else None
        if not count_rows(validation.queries) and only is None:
            only = next(name for name in (NETWORK, "ease", "neighbours", *measured) if name in measured)
        choice = validation.choose(measured, trending, only=only)
        self._keep(choice.ranker, measured, of_baskets=False)
        users, every = self._sampled_users(validation.state), seconds(self._config.serving.every)
        self.write(choice.ranker, Activity.fit(validation.state, users, every=every))
        shares = {portfolio.NETWORK if name == NETWORK else name: share for name, share in choice.shares.items()}
        return Blended(
            contest.leaderboard(metric, shares, choice.blend_ndcg),
            any(each.type == NETWORK for each in choice.ranker.members),
        )

    def write(self, lists: Ranker | None = None, activity: Activity | None = None) -> None:
        """Write the manifest, after training what completes baskets if the events have any."""
        settings = self._settings
        if not (lists and any(each.type == "neighbours" for each in lists.members)):
            settings = settings.model_copy(update={"has_pairs": False})
        manifest = PortfolioManifest(
            state=settings,
            item_type=self._events.frame.schema[self.model.item].dataType.simpleString(),
            lists=lists,
            baskets=self._basket_ranker() if self._config.data.basket else None,
            activity=activity or Activity(),
        )
        manifest.write(storage.join(self.folder, PORTFOLIO_FILE))

    def refit(self, manifest: PortfolioManifest) -> None:
        """Fit the chosen members again, on all the events. The blends stay as they are."""
        events, folder = self._events, f"{self.held_out.scratch}/all"
        if manifest.lists:
            build_state(events, manifest.state.model_copy(update={"has_pairs": False}), folder)
            write_item_features(self.model.item_columns, events, folder)
            fitter = self._fitter(State.open(folder), self.model)
            for each in (each for each in manifest.lists.members if each.type != NETWORK):
                fitter.fit(each, member_folder(self.folder, each.type))
        if manifest.baskets:
            fitter = self._basket_fitter(events)
            for each in manifest.baskets.members:
                fitter.fit(each, member_folder(self.folder, each.type, of_baskets=True))
        manifest.write(storage.join(self.folder, PORTFOLIO_FILE))

    def _basket_ranker(self) -> Ranker:
        problem = self._problem
        validation = problem.validation(problem.state(self._settings), basket_queries(problem))
        fitter = self._basket_fitter(problem.earlier)
        trending = validation.measure(Trending(self._settings_of("trending"), ""), None)
        measured = {"trending": trending}
        for name in ("bought_together", "ease", *(["repeats"] if self._config.data.repeats else [])):
            best = max(each.merit for each in measured.values())
            measured[name] = self._tuned(validation, fitter, self._settings_of(name), trending.member, best)
        choice = validation.choose(
            measured,
            trending.member,
            only=None if count_rows(validation.queries) else "bought_together",
            for_similar=False,
        )
        say(
            f"Baskets are completed by {listing(choice.shares)}, "
            f"with a validation ndcg_at_{validation.cutoff} of {choice.ndcg:.4f}."
        )
        self._keep(choice.ranker, measured, of_baskets=True)
        return choice.ranker

    def _basket_fitter(self, events: Events) -> MemberFitter:
        """Each basket counts as a user."""
        name, folder = str(self._config.data.basket), f"{self.held_out.scratch}/{new_id()}"
        baskets = replace(events.targets.where(column(name).isNotNull()), user=name, kind=None)
        changes = {
            "user": name,
            "kinds": ONE_KIND,
            "has_pairs": True,
            "half_lives": tuple(filter(None, [self._taste_half_life])),
        }
        build_state(baskets, self._settings.model_copy(update=changes), folder)
        return self._fitter(State.open(folder), None)

    def _tuned(
        self, validation: Validation, fitter: MemberFitter, settings: MemberSettings, trending: Member, rival: float
    ) -> Measured:
        """Fit and measure a member. EASE's penalty then moves by factors of four while that helps."""

        def measure(penalty: float) -> Measured:
            member = fitter.fit(settings.model_copy(update={"penalty": penalty}), f"{self.held_out.scratch}/{new_id()}")
            return validation.measure(member, trending)

        best = measure(settings.penalty)
        for factor in (0.25, 4) if settings.type == "ease" and best.merit > _HOPELESS * rival else ():
            for _ in range(3):
                if (other := measure(best.member.settings.penalty * factor)).merit <= best.merit:
                    break
                best = other
            if best.member.settings.penalty != settings.penalty:
                break
        return best

    def _keep(self, ranker: Ranker, measured: Mapping[str, Measured], *, of_baskets: bool) -> None:
        for name in (each.type for each in ranker.members if each.type in measured and each.type != NETWORK):
            if (fitted := measured[name].member.folder) and storage.exists(fitted):
                storage.copy_folder(fitted, member_folder(self.folder, name, of_baskets=of_baskets))

    def _applies(self, name: str) -> bool:
        data = self._config.data
        return {"repeats": bool(data.repeats or data.events), "content": bool(_content_features(self.model))}.get(
            name, True
        )

    def _unsuited(self, name: str, fitter: MemberFitter, *, is_named: bool) -> str | None:
        """Return why a member does not suit the data's size or the platform, if it does not."""
        state = fitter.state
        if name == "neighbours" and not state.settings.has_pairs:
            return f"it counts the pairs of up to {_MOST_EVENTS_FOR_PAIRS:,} events"
        if name == "content" and len(state.items) > content.MAX_ITEMS:
            return f"it compares up to {content.MAX_ITEMS:,} items, and there are {len(state.items):,}"
        if name == "ease" and (share := fitter.frequent_items(self._taste_half_life)[1]) < _LEAST_SHARE_FOR_EASE:
            return f"the {ease.MAX_ITEMS:,} items that it can hold have only {share:.0%} of the events"
        if name == "als" and not is_named and als_may_fail(self.held_out.context):
            return "Spark ML may not work here. To try it, name it in model.members"
        return None

    def _settings_of(self, name: str) -> MemberSettings:
        trend, oldest, newest = self._trend, *self._span
        if name not in ("trending", "repeats"):
            return default_settings(name, self._taste_half_life)
        if trend is None or self._config.recency != "auto":
            return MemberSettings(type=name, half_life=trend, signal=score_name(trend), is_fixed=name == "trending")
        half_lives = tuple(each for each in HALF_LIVES if (newest - oldest) / 4000 < each < newest - oldest)
        return MemberSettings(
            type=name,
            half_life=trend,
            half_lives=half_lives if name == "trending" else half_lives[-4:],
            signal=score_name(trend),
        )

    def _fitter(self, state: State, model: StoredRecommender | None) -> MemberFitter:
        item_columns = ItemColumns(self.model.item, [state.segments[0].item_features])
        return MemberFitter(
            self.held_out.context.spark,
            state,
            self.held_out.scratch,
            item_columns,
            _content_features(model) if model else (),
        )

    def _sampled_users(self, state: State) -> pa.Array:
        """A shard's users are in the order of their hashes."""
        users = next(state.segments[0].all_events())["user"].combine_chunks().unique()
        return users.filter(pc.invert(pc.starts_with(users, "_rec_spark_")))[:20_000]

    @property
    def _config(self) -> RecommenderConfig:
        return self.held_out.config

    @property
    def _trend(self) -> int | None:
        trend = self.held_out.prepared.trend
        return trend.half_life if trend and trend.is_used else None

    @property
    def _taste_half_life(self) -> int | None:
        return self._trend and _TASTE_HALF_LIVES * self._trend

    @cached_property
    def _span(self) -> tuple[float, float]:
        return time_span(self._events) if self._trend else (0, 0)

    @cached_property
    def _events(self) -> Events:
        return Events.of(self.held_out.all_rows(self.model).frame, self._config, self.model.user, self.model.item)

    @cached_property
    def _problem(self) -> ListProblem:
        return ListProblem.of(self.held_out, self.model)

    @cached_property
    def _validation(self) -> Validation:
        return self._problem.validation(self._problem.state(self._settings, self.model))

    @cached_property
    def _settings(self) -> StateSettings:
        config, ingested, portfolio = self._config, self.held_out.ingested, self._config.portfolio
        named = portfolio.named_members if portfolio else ("none",)
        return state_settings(
            self._events,
            ingested.id_forms,
            repeats=config.data.repeats,
            mean_weight=training_mean_weight(config.label, self._events.frame.where(F.col(SPLIT) == "train")),
            half_lives=tuple(sorted({*HALF_LIVES, *filter(None, [self._trend, self._taste_half_life])}))
            if self._events.time
            else (),
            kinds=self.model.features.kinds or ONE_KIND,
            has_pairs="neighbours" in named or (not named and ingested.rows <= _MOST_EVENTS_FOR_PAIRS),
            pair_half_life=self._taste_half_life,
        )


def _content_features(model: StoredRecommender) -> list[IdFeature]:
    return content.content_features(model.features.ids, model.item_columns[1:])
