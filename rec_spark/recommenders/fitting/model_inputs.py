"""Fitting all that a recommender reads and predicts: its labels, its counts, and its ids, numbers and vectors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Features
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, HistoryRule, Positions, RequestContract, Turnover
from rec_spark.features.fitted_candidates import FittedCandidates
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.moments import Moments
from rec_spark.lake.arrow import SHORT_ROWS
from rec_spark.lake.columns import column
from rec_spark.lake.ids import verbatim_columns
from rec_spark.lake.settings import with_settings
from rec_spark.lake.splits import SPLIT
from rec_spark.past.events import Events
from rec_spark.recommenders.fitting.count_settings import refuse_taken_names, settle_counts
from rec_spark.recommenders.fitting.features import KEYS_PER_SHARD, fit_features
from rec_spark.recommenders.fitting.frozen_vectors import store_vectors
from rec_spark.recommenders.fitting.kinds import settle_kinds
from rec_spark.recommenders.fitting.labels import fit_labels
from rec_spark.recommenders.fitting.quantiles import with_quantiles
from rec_spark.recommenders.fitting.turnover import Churn
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest


@dataclass(frozen=True)
class Fitting:
    context: Context
    config: RecommenderConfig
    ingested: IngestManifest
    folder: str
    scratch: str
    parent_folder: str | None
    """For a warm start, the features whose indices and scaling must stay as they are."""
    refit_of: PrepareManifest | None

    def labels(self, training: DataFrame, weight: Column) -> tuple[FittedLabel, ...]:
        """Return the fitted labels, if the task or the counts need them."""
        config = self.config
        if not (config.declared_labels or (config.features.counts and config.label.column)):
            return ()
        # The mean of all the rows might give another label than the one that was measured.
        thresholds = (
            [label.threshold for label in self._chosen.labels] if self._chosen and self._chosen.labels else None
        )
        labels = fit_labels(config, training, weight, thresholds=thresholds)
        if self._parent and self._parent.labels:
            pairs = zip(labels, self._parent.labels, strict=True)
            return tuple(
                label.model_copy(update={"mean": earlier.mean, "deviation": earlier.deviation})
                if label.kind == "regression"
                else label
                for label, earlier in pairs
            )
        return labels

    def kinds(self, rows: SplitRows) -> EventKinds | None:
        if self._chosen or not self.config.data.events:
            return self._chosen.kinds if self._chosen else None
        user, item = self.config.user_and_item(rows.columns)
        return settle_kinds(
            self.config, Events.of(rows.frame, self.config, str(user), str(item)), f"{self.scratch}/kinds"
        )

    def positions(self, rows: SplitRows) -> Positions | None:
        if not (name := self.config.label.position):
            return None
        if earlier := self._parent and self._parent.positions:
            return earlier
        first, last = (
            int(each) for each in rows.in_split("train").agg(F.min(column(name)), F.max(column(name))).collect()[0]
        )
        return Positions(column=name, first=first, count=min(last - first + 1, Positions.MAX_COUNT))

    def counts(
        self, rows: SplitRows, labels: Sequence[FittedLabel], kinds: EventKinds | None = None
    ) -> tuple[FittedCount, ...]:
        if not self.config.features.counts:
            return ()
        earlier = self._parent or self._chosen
        counts = earlier.counts if earlier else settle_counts(self.config, rows, labels)
        if kinds and not earlier:
            counts = tuple(
                count.model_copy(update={"kind": (kinds.column, name)}) for count in counts for name in kinds.names
            )
        refuse_taken_names([name for count in counts for name in count.columns], rows.columns)
        return counts

    def features(
        self,
        rows: SplitRows,
        declared: Features,
        *,
        counts: tuple[FittedCount, ...],
        max_rows: int,
        candidates: FittedCandidates | None = None,
    ) -> tuple[FittedFeatures, Moments]:
        """Return the features, but for the history, and the label's moments."""
        config, training = self.config, rows.in_split("train")
        sources = candidates.sources if candidates else ()
        refuse_taken_names(candidates.columns if candidates else (), rows.columns)
        computed = [entry for count in counts for entry in count.numeric_entries()]
        computed += [entry for source in sources for entry in source.numeric_entries()]
        churn = self._churn(declared, training)
        first_folder = f"{self.scratch}/other-ids" if churn else self.folder
        with self.spark_settings(declared):
            features, label_moments = fit_features(
                training,
                declared.model_copy(update={"numeric": (*declared.numeric, *computed)}),
                label=None if config.declared_labels else config.label.column,
                in_tasks=lambda names: rows.in_tasks(names or [SPLIT], "train"),
                min_count=config.model.MIN_COUNT,
                max_rows=max_rows,
                folder=first_folder,
                scratch=f"{self.scratch}/ids",
                skipped=churn.entries if churn else (),
                parent_folder=self.parent_folder,
                verbatim=verbatim_columns(self.ingested.id_forms),
            )
            if churn:
                features = churn.renumber(training, features, first_folder, self.folder, keys_per_shard=KEYS_PER_SHARD)
            frozen = [
                store_vectors(rows.frame, entry, position, folder=self.folder, scratch=f"{self.scratch}/ids")
                for position, entry in enumerate(declared.frozen_entries, len(features.ids))
            ]
        if not self._parent:
            features = with_quantiles(features, rows, bins=config.numeric_bins, row_count=label_moments.rows)
        contract = RequestContract(needs_seen=not config.data.repeats)
        changes = {"ids": (*features.ids, *frozen), "counts": counts, "candidates": candidates, "contract": contract}
        return features.model_copy(update=changes), label_moments

    def history_rule(self, min_label: float | None = None) -> HistoryRule | None:
        config = self.config
        if not (history := config.features.history):
            return None
        is_sequential = config.model.IS_SEQUENTIAL
        return HistoryRule(
            length=history.length,
            min_label=min_label,
            keeps_own_item=config.data.repeats or config.model.ATTENDS_TO_HISTORY,
            user=history.by if is_sequential else None,
            counts_as_seen=is_sequential and not config.data.repeats,
            where=history.where,
            by=history.by,
            label=config.label.column,
        )

    def store(self, features: FittedFeatures, declared: Features, *, min_label: float | None = None) -> FittedFeatures:
        """Complete the features with any history, and write them."""
        if declared.history and (rule := self.history_rule(min_label)):
            features = features.with_history(declared.history, rule)
        features.write(storage.join(self.folder, FILE_NAME))
        return features

    def turnover(self, features: FittedFeatures) -> dict[str, Turnover]:
        """Return, for a warm start, how each vocabulary has changed."""
        if not self._parent:
            return {}
        return {
            feature.name: feature.turnover or Turnover(added=feature.rows - earlier.rows, retired=0)
            for feature, earlier in zip(features.ids, self._parent.ids, strict=False)
            if feature.has_own_table and not feature.hashed and feature.kind != "buckets"
        }

    def _churn(self, declared: Features, training: DataFrame) -> Churn | None:
        config = self.config
        entries = {
            position: entry
            for position, entry in enumerate(declared.id_entries)
            if entry.max_idle or (entry.max_size and config.train.init_from)
        }
        if config.time_column not in training.columns and any(entry.max_idle for entry in entries.values()):
            raise RecSparkError("`max_idle` needs data.time, in the main source and in any held-out source.")
        if not entries or config.time_column not in training.columns:
            return None
        return Churn(entries, config.model.MIN_COUNT, str(config.time_column), self.parent_folder, self.scratch)

    def spark_settings(self, declared: Features) -> AbstractContextManager[None]:
        has_lists = declared.multi_hot or declared.history or declared.content_names or not self.config.task.has_label
        return with_settings(self.context.spark, {} if has_lists else SHORT_ROWS, only_for_speed=True)

    @cached_property
    def _parent(self) -> FittedFeatures | None:
        return FittedFeatures.read(storage.join(self.parent_folder, FILE_NAME)) if self.parent_folder else None

    @cached_property
    def _chosen(self) -> FittedFeatures | None:
        """For a refit, the features of the model that validation chose."""
        return FittedFeatures.read(self.context.path(self.refit_of.features, FILE_NAME)) if self.refit_of else None
