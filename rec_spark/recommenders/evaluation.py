"""Measuring recommenders on a held-out split: rankers by their scores, and retrievers by their top-k lists."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import seconds
from rec_spark.config.features import History
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.datasets.weights import effective_rows, normalized_weight, row_weight
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, Columns, FittedFeatures
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.encoded_table import partition_row_groups
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.parquet import materialized
from rec_spark.lake.session import is_connect
from rec_spark.lake.splits import SPLIT
from rec_spark.past.counts import with_counts
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView, with_history
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders import top_baselines
from rec_spark.recommenders.breakdowns import Breakdown, with_breakdowns
from rec_spark.recommenders.catalogue import with_trend_as_of
from rec_spark.recommenders.cutoffs import end_of
from rec_spark.recommenders.examples import example_lists
from rec_spark.recommenders.importance import permutation_importance
from rec_spark.recommenders.labels import encoded_labels
from rec_spark.recommenders.linear_baseline import LinearModel, fit_linear_model
from rec_spark.recommenders.proposed_lists import ProposedLists
from rec_spark.recommenders.row_metrics import Measured, measure_rows
from rec_spark.recommenders.stored_model import (
    conditions_of,
    features_of,
    history_of,
    required_of_events,
    side_columns,
    trend_of,
)
from rec_spark.recommenders.targets import USER_WEIGHT, WANTED, earlier_events, users_with_targets
from rec_spark.recommenders.top_k import RECOMMENDER, read_catalogue, top_k_frame
from rec_spark.recommenders.top_metrics import measure_lists, measure_variety
from rec_spark.serving.items import SearchResults
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.tasks import task_for
from rec_spark.tasks.next_item import NextItem
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.tasks.task import ScoringTask
from rec_spark.terminal import say, warn
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluationResults, Example, IngestManifest, PrepareManifest
from rec_spark.workspace.omissions import Omissions

# By default, ALS is trained only on up to this many rows.
_MAX_ALS_ROWS = 2_000_000
# Its time grows with the cube of the width.
_MAX_ALS_WIDTH = 64
_BREAKDOWNS, _CHARTS, _IMPORTANCES, _LINEAR = "the breakdowns", "the charts", "the importances", "the baseline linear"


@dataclass(frozen=True)
class Evaluation:
    context: Context
    config: RecommenderConfig
    ingested: IngestManifest
    prepared: PrepareManifest
    split_name: str
    is_brief: bool = False
    """Whether only the models' own metrics are wanted, as in the gate."""
    omissions: Omissions = field(default_factory=Omissions)

    def measure(self, bundles: Mapping[str, Bundle], history_section: History | None) -> EvaluationResults:
        """Evaluate bundles that all read the same columns. A champion's may be ones that this config does not name."""
        first_bundle = next(iter(bundles.values()))
        history = history_of(first_bundle, history_section, label=self.config.label.column)
        rows = self.rows_for(first_bundle, history)
        task = self.config.task
        is_two_stage = features_of(first_bundle).candidates is not None
        with self.context.scratch() as scratch:
            if isinstance(task, ScoringTask) and not self.config.candidates:
                if is_two_stage:
                    raise RecSparkError("it has two stages, and this model scores single rows")
                results = self._measure_scores(rows, bundles, history, scratch)
            elif first_bundle.items or is_two_stage:
                results = self._measure_top_k(rows, bundles, history, scratch)
            else:
                raise RecSparkError("it cannot rank a catalogue")
        return results.model_copy(update={"omitted": self.omissions.reasons})

    @property
    def _breakdown_columns(self) -> list[RequiredColumn]:
        return [] if self.is_brief else [RequiredColumn(name, "id", "evaluate.by") for name in self.config.evaluate.by]

    def rows_for(self, bundle: Bundle, history: HistoryView | None) -> SplitRows:
        columns = required_of_events(bundle)
        if (history or features_of(bundle).counts) and not self.config.time_column:
            raise RecSparkError("its history or its counts need data.time")
        if history:
            columns.append(RequiredColumn(history.user, "id", "features.history.by"))
        also = columns + self._breakdown_columns + conditions_of(bundle)
        rows = split_rows(self.context, self.config, self.ingested, self.prepared.split, also=also)
        require(rows.frame, columns, source="the data")
        return rows

    def held_out(self, rows: SplitRows, bundle: Bundle, history: HistoryView | None) -> DataFrame:
        """Return the held-out rows with their histories and counts, to which they themselves never add."""
        time = str(self.config.time_column)
        earlier = rows.in_split(*{"train", "validation"} - {self.split_name})
        if history:
            rows = replace(rows, frame=with_history(rows.frame, history, time=time))
        counts = features_of(bundle).counts
        return (
            with_counts(rows.in_split(self.split_name), earlier, counts, time=time)
            if counts
            else rows.in_split(self.split_name)
        )

    def _measure_scores(
        self, rows: SplitRows, bundles: Mapping[str, Bundle], history: HistoryView | None, scratch: str
    ) -> EvaluationResults:
        config = self.config
        first_bundle = next(iter(bundles.values()))
        weight = row_weight(config.label)
        row_count: float = self.prepared.rows[self.split_name]
        if config.label.weight:
            row_count = effective_rows(rows.in_split(self.split_name), weight)
        user, item = config.user_and_item(rows.columns)
        features = features_of(first_bundle)
        labels = FittedFeatures.read(self.context.path(self.prepared.features, FILE_NAME)).labels
        if _label_kinds(features.labels) != _label_kinds(labels):
            raise RecSparkError("it predicts other labels")
        task = task_for(config.model.loss, has_lists=config.task.has_lists, labels=labels)
        assert isinstance(task, ScoringTask)
        held_out = self.held_out(rows, first_bundle, history)
        if (history or features.counts) and not self.is_brief:
            held_out = materialized(held_out, f"{scratch}/held-out")
        measured = Measured(
            encoded_labels(config, labels, self.prepared.label.threshold),
            weight,
            task,
            self.prepared.label,
            rows.list_key,
        )
        parts = [] if self.is_brief else [_BREAKDOWNS, _CHARTS]
        linear = None
        if not self.is_brief and not task.has_lists:
            with self.omissions.optional(_LINEAR):
                linear = self._linear_model(first_bundle)
                parts.append(_LINEAR)

        def measure(parts: Collection[str]) -> EvaluationResults:
            sliced, breakdowns = (
                self._with_breakdowns(held_out, rows, user, item) if _BREAKDOWNS in parts else (held_out, [])
            )
            return measure_rows(
                sliced,
                features.columns,
                bundles,
                measured,
                effective_row_count=row_count,
                breakdowns=breakdowns,
                linear=linear if _LINEAR in parts else None,
                with_charts=_CHARTS in parts,
            )

        results = self.omissions.with_working_parts(parts, measure)
        importances = {}
        if not self.is_brief:
            with self.omissions.optional(_IMPORTANCES):
                importances = permutation_importance(
                    held_out, first_bundle, measured, row_count=self.prepared.rows[self.split_name]
                )
        return results.model_copy(update={"importances": importances})

    def _linear_model(self, bundle: Bundle) -> LinearModel | None:
        row_groups = partition_row_groups(self.context.spark, self.context.resolved(self.prepared.table))
        training, validation = row_groups.get("train", ()), row_groups.get("validation", ())
        return fit_linear_model(features_of(bundle), training, validation, weighted=self.prepared.label.weighted)

    def _measure_top_k(
        self, rows: SplitRows, bundles: Mapping[str, Bundle], history: HistoryView | None, scratch: str
    ) -> EvaluationResults:
        """Rank the whole catalogue for each user, as of the start of the held-out split."""
        config, cutoffs = self.config, self.config.evaluate.cutoffs
        first_name, first_bundle = next(iter(bundles.items()))
        candidates = features_of(first_bundle).candidates
        query_columns = [candidates.query] if candidates else side_columns(first_bundle, "query")
        item = candidates.item if candidates else side_columns(first_bundle, "candidate")[0]
        time = config.time_column if config.time_column in rows.frame.columns else None
        frame = materialized(rows.frame, f"{scratch}/events") if candidates else rows.frame
        events = Events(frame, query_columns[0], item, time, row_weight(config.label))
        cutoff = 0
        if candidates or config.candidates:
            cutoff = end_of(
                earlier_events(events, self.split_name).frame, str(time), self.prepared.split, self.split_name
            )
        if config.candidates:
            horizon_end = cutoff + seconds(config.candidates.horizon) * 10**6
            events = events.where(F.unix_micros(column(str(time))) <= horizon_end)
        earlier = earlier_events(events, self.split_name)
        tables = IngestedTables(self.context, self.ingested)
        static = tables.side_columns([events.user])
        users = users_with_targets(
            events,
            self.split_name,
            query_columns,
            history=None if candidates else history,
            static=static,
            repeats=config.data.repeats,
        )
        users = materialized(users, f"{scratch}/users")
        if users.isEmpty():
            warn(
                f"No {self.split_name} row is a target: each repeats an item that its user has had, or has no weight. "
                "If users may want an item again, set `data.repeats: true`."
            )
            return EvaluationResults(methods={name: {} for name in [*bundles, "baseline"]})

        popularity = materialized(item_shares(earlier), f"{scratch}/popularity")
        proposed = None
        if candidates:
            proposed = ProposedLists.of(
                tables, first_bundle, earlier, users, cutoff=cutoff, history=history, scratch=scratch
            )
            lists = proposed.lists(bundles, top=max(cutoffs))
        else:
            lists = {
                name: self._lists_of(bundle, users, events, f"{scratch}/{name}") for name, bundle in bundles.items()
            }
        lists = {name: materialized(frame, f"{scratch}/lists-{name}") for name, frame in lists.items()}
        baselines = {}
        if not self.is_brief:
            baselines = proposed.baselines(top=max(cutoffs)) if proposed else {}
            baselines |= self._baselines(users, earlier, popularity, scratch)
        for name, recommend in baselines.items():
            with self.omissions.optional(f"the baseline {name}"):
                lists[name] = materialized(recommend(), f"{scratch}/lists-{name}")
        targets = users.select(
            as_text(users, events.user).alias("user"),
            F.col(USER_WEIGHT).alias("weight"),
            F.explode(WANTED).alias("item"),
        )

        def measure(parts: Collection[str]) -> EvaluationResults:
            sliced, breakdowns = self._sliced_targets(targets, events, rows) if parts else (targets, [])
            return measure_lists(sliced, lists, cutoffs=cutoffs, breakdowns=breakdowns)

        results = self.omissions.with_working_parts([] if self.is_brief else [_BREAKDOWNS], measure)
        could_be_luck = NextItem().could_be_luck(
            results.methods[first_name],
            top=cutoffs[0],
            items=popularity.count() if candidates else read_catalogue(str(first_bundle.items)).size,
            users=effective_rows(users, F.col(USER_WEIGHT)),
        )
        variety, recalls, importances = {}, {}, {}
        examples: tuple[Example, ...] = ()
        with self.omissions.optional("coverage and novelty"):
            shares = popularity.select(as_text(popularity, item).alias("item"), F.col(SHARE).alias("share"))
            variety = measure_variety(lists, shares, cutoff=cutoffs[0])
        if proposed:
            with self.omissions.optional("the candidates' recall"):
                recalls = proposed.recalls(targets, bundles)
        if proposed and not self.is_brief:
            with self.omissions.optional(_IMPORTANCES):
                later = events.where(F.col(SPLIT) == self.split_name)
                importances = proposed.importances(later, config.task, self.prepared.label)
        if self.context.verbose and not self.is_brief:
            with self.omissions.optional("the examples"):
                examples = example_lists(tables, users, earlier, lists[first_name])
        details = {
            "importances": importances,
            "methods": {
                name: metrics | variety.get(name, {}) | recalls.get(name, {})
                for name, metrics in results.methods.items()
            },
            "could_be_luck": could_be_luck,
            "examples": examples,
        }
        return results.model_copy(update=details)

    def _lists_of(self, bundle: Bundle, users: DataFrame, events: Events, scratch: str) -> DataFrame:
        earlier = earlier_events(events, self.split_name)
        if trend := trend_of(bundle):
            if earlier.time is None:
                raise RecSparkError("its trend needs data.time")
            # The stored trend includes the held-out rows.
            bundle = with_trend_as_of(bundle, earlier, trend, scratch=scratch, runtime=Runtime(), later=events)
        top = max(self.config.evaluate.cutoffs)
        search = partial(_search, WorkerModel(RECOMMENDER, bundle, Runtime()), top)
        results = top_k_frame(users, search, read_catalogue(str(bundle.items)), top=top, keep=[earlier.user])
        return top_baselines.as_lists(results, earlier.user, earlier.item)

    def _baselines(
        self, users: DataFrame, earlier: Events, popularity: DataFrame, scratch: str
    ) -> dict[str, Callable[[], DataFrame]]:
        """Return a function for each baseline that makes its lists, so that each can fail alone."""
        config, recency = self.config, self.prepared.recency
        top = max(config.evaluate.cutoffs)

        def shares() -> DataFrame:
            if recency:
                return item_shares(earlier, half_life=recency.half_life)
            if config.candidates and config.data.repeats:
                return item_shares(earlier, half_life=seconds(config.candidates.horizon) / 4)
            return popularity

        def als() -> DataFrame:
            training = earlier.where(F.col(SPLIT) == "train")
            training = replace(training, weight=normalized_weight(config.label, training.frame))
            width = _MAX_ALS_WIDTH if config.candidates else min(config.model.dim, _MAX_ALS_WIDTH)
            return top_baselines.als(users, training, top=top, width=width, scratch=scratch)

        baselines = {"baseline": lambda: top_baselines.most_shared(users, earlier.user, popularity, top=top)}
        if recency:
            baselines["trending"] = lambda: top_baselines.most_shared(users, earlier.user, shares(), top=top)
        if config.data.repeats:
            baselines["buy_it_again"] = lambda: top_baselines.buy_it_again(users, earlier, shares(), top=top)
        if config.model.IS_SEQUENTIAL:
            baselines["after_last_item"] = lambda: top_baselines.after_last_item(users, earlier, shares(), top=top)
        if self._wants_als():
            baselines["als"] = als
        return baselines

    def _wants_als(self) -> bool:
        if "als" in self.config.evaluate.model_fields_set:
            return self.config.evaluate.als
        # Not every Spark Connect server has Spark ML, and not every Databricks runtime can checkpoint into a volume.
        may_fail = is_connect(self.context.spark) or self.context.workspace.startswith("/Volumes/")
        row_count = self.ingested.rows if self.config.candidates else self.prepared.rows["train"]
        if row_count > _MAX_ALS_ROWS or may_fail:
            say("ALS is not among the baselines here. To add it, set `evaluate.als: true`.")
            return False
        return True

    def _sliced_targets(self, targets: DataFrame, events: Events, rows: SplitRows) -> tuple[DataFrame, list[Breakdown]]:
        """Give each user and wanted item the slices of the first held-out row that has the two."""
        held_out, breakdowns = self._with_breakdowns(rows.in_split(self.split_name), rows, events.user, events.item)
        slices = held_out.groupBy(events.user_text.alias("user"), events.item_text.alias("item")).agg(
            *(F.min(breakdown.column).alias(breakdown.column) for breakdown in breakdowns)
        )
        return targets.join(slices, ["user", "item"], "inner"), breakdowns

    def _with_breakdowns(
        self, held_out: DataFrame, rows: SplitRows, user: str | None, item: str | None
    ) -> tuple[DataFrame, list[Breakdown]]:
        require(held_out, self._breakdown_columns, source="the data")
        return with_breakdowns(held_out, rows.in_split("train"), user=user, item=item, by=self.config.evaluate.by)


def _search(model: WorkerModel, top: int, columns: Columns) -> SearchResults:
    return model().best_items(columns, top)


def _label_kinds(labels: Sequence[FittedLabel]) -> list[tuple[str, str]]:
    """One binary label gives the same scores whether `label` or `labels` names it."""
    return [(label.column, label.kind) for label in labels if len(labels) > 1 or label.kind != "binary"]
