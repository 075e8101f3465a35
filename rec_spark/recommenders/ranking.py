"""A ranker, which scores the rows that it is given. The other kinds of recommender add lists to this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import names_of
from rec_spark.config.features import History
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import (
    EVENT_TIME,
    earliest_event_time,
    inference_input,
    side_table_histories,
    with_event_time,
)
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.recommenders.evaluation.held_out import HeldOut, Models
from rec_spark.recommenders.evaluation.lists import ListTask
from rec_spark.recommenders.evaluation.scores import measure_scores
from rec_spark.recommenders.fitting.count_settings import refuse_taken_names
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.preparation import fit_rows, with_histories, write_prepared
from rec_spark.recommenders.scoring import with_scores
from rec_spark.recommenders.signature import score_names
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.sources.reader import Source
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
)

NO_LISTS = (
    "Only a retriever, such as a two-tower model, can rank a catalogue. Each of its sides must start with a "
    "categorical id, and they must share no column. `linear` and `lightgbm` only score rows: for lists, choose `auto` "
    "or `two_tower`, or let them rank `candidates`."
)


@dataclass(frozen=True)
class Ranking:
    context: Context
    config: RecommenderConfig

    def initial_split(self, ingested: IngestManifest) -> SplitParameters:
        return SplitParameters()

    def earlier_models(self, ingested: IngestManifest, split: SplitParameters) -> list[Context]:
        return []

    def prepare(self, fitting: Fitting, rows: SplitRows) -> PreparedData:
        fitted = with_histories(fitting, fit_rows(fitting, rows))
        return write_prepared(fitting, fitted, max_rows=fitting.ingested.max_total_rows)

    def write_items(
        self, prepared: PrepareManifest, model: StoredRecommender, folder: str, validation_metrics: Mapping[str, float]
    ) -> bool:
        return False

    def revalidated(self, held_out: HeldOut, model: StoredRecommender) -> dict[str, float]:
        """Return those of a trained network's validation figures that a replay replaces."""
        return {}

    def measure(self, held_out: HeldOut, models: Models, models_kind: "Ranking") -> EvaluationResults:
        """Measure models as this kind is measured. A champion may be of another kind."""
        return models_kind.measure_scores(held_out, models)

    def measure_scores(self, held_out: HeldOut, models: Models) -> EvaluationResults:
        return measure_scores(held_out, models)

    def measure_lists(self, held_out: HeldOut, models: Models, task: ListTask) -> EvaluationResults:
        raise RecSparkError("it cannot rank a catalogue")

    def with_past(self, model: StoredRecommender, folder: str) -> tuple[StoredRecommender, list[SideTable]]:
        """Return the model with its files as of now, which go in `folder`, and the tables of the past."""
        return model, self._known_tables(model, self.past(model)) if model.history or model.features.counts else []

    def with_current_items(self, model: StoredRecommender, folder: str) -> StoredRecommender:
        return model

    def score(self, model: StoredRecommender, source: Source, runtime: Runtime, *, name: str) -> DataFrame:
        features, history = model.features, model.history
        if features.history or features.computed_numbers or any(join.time for join in self.config.data.joins):
            source = with_event_time(self.context, source)
        refuse_taken_names(score_names(features, name)[:-1], source.frame.columns)
        known = None
        if history or features.computed_numbers:
            known = partial(self.tables_to_score, model, source, runtime)
        rows = inference_input(
            self.context, source, model.required([*features.columns, *features.count_keys]), known=known
        )
        inputs: Mapping[str, Column | str] = rows.values
        if history and not history.is_applied_by_model and History.NAME not in rows.source_columns:
            # As in training, a row's own item is left out of its history.
            item = as_text(rows.frame, history.item)
            inputs = {**inputs, History.NAME: F.filter(column(History.NAME), lambda earlier: ~earlier.eqNullSafe(item))}
        return with_scores(
            rows.frame, inputs, model, runtime, keep=rows.source_columns, name=name, skip=rows.unreadable
        )

    def tables_to_score(self, model: StoredRecommender, source: Source, runtime: Runtime) -> list[SideTable]:
        """Return the tables that complete a source's rows, each of which sees only what came before its time."""
        features, history, rows, past = model.features, model.history, source.frame, self.past(model)
        earliest = earliest_event_time(rows)
        if earliest is None or earliest > past.end:
            return self._known_tables(model, past)
        keys = model.required([*features.count_keys, *([history.user] if history else [])])
        names = names_of(keys)
        if not set(names) <= set(rows.columns):
            side_tables = side_table_histories(self.context, keys)
            rows = with_side_tables(rows, [replace(table, event_time=EVENT_TIME) for table in side_tables], names)
        require(rows, keys, source=source.name)
        return past.before_each(past.respelled(rows, names), features.counts, history)

    def past(self, model: StoredRecommender) -> PointInTime:
        """Return all the ingested events, with the columns from which the model's history and counts are computed."""
        history, columns = model.history, model.event_columns
        if not self.config.time_column:
            raise RecSparkError("The model reads earlier events, so the config needs data.time.")
        if not model.features.computed_numbers:
            columns = [each for each in columns if history and each.name in (history.item, *history.attributes)]
        user, item = (history.user, history.item) if history else ("", "")
        return PointInTime.now(self.context, user, item, [*columns, *model.conditions])

    def recommend(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        raise RecSparkError(NO_LISTS)

    def similar(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        raise RecSparkError(NO_LISTS)

    def vectors(
        self, model: StoredRecommender, side: str, rows: "str | DataFrame | None", runtime: Runtime
    ) -> DataFrame:
        raise RecSparkError(NO_LISTS)

    def _known_tables(self, model: StoredRecommender, past: PointInTime) -> list[SideTable]:
        histories = [past.profiles([], model.history, with_seen=False)] if model.history else []
        return histories + past.counts(model.features.counts)
