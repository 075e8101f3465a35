"""Applying both stages of a model to the ingested events, for `recommend`, `similar` and `score`."""

from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import PROPOSALS_ROLE
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.inference_inputs import (
    earliest_event_time,
    inference_input,
    open_input,
    production_rows,
    side_table_histories,
)
from rec_spark.datasets.opening import open_proposal_tables
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.lake.columns import column, distinct_ids, try_cast
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.joins import SideTable
from rec_spark.recommenders.lists.queries import KEEPS_SEEN, LISTS, read_queries
from rec_spark.recommenders.lists.rule_columns import with_rule_columns
from rec_spark.recommenders.lists.top_k import top_k_frame
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import PROPOSER, CandidateGenerator, Stages
from rec_spark.recommenders.two_stage.second_stage import ranked
from rec_spark.serving.inputs import require_source_of_similarity
from rec_spark.serving.items import Catalogue
from rec_spark.serving.list_requests import NOT_BY_STATE
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.sources.reader import Source
from rec_spark.workspace.context import Context


@dataclass(frozen=True)
class TwoStageInference:
    context: Context
    model: StoredRecommender

    def recommend(self, request: ListRequest) -> DataFrame:
        if request.index != "exact":
            raise RecSparkError(
                "A two-stage model's retrievers search exactly, as they did in training. Leave out --index."
            )
        if request.options.reasons:
            raise RecSparkError(f"A reason is found by taking away an earlier event. {NOT_BY_STATE}")
        request = _with_only_listed(request)
        model, top, rules, runtime = self.model, request.options.top, request.options.rules, request.runtime
        with_seen = not (request.options.keep_seen or self._stages.candidates.repeats)
        users, item_store = with_rule_columns(self.context, model, self._queries(request, with_seen=with_seen), request)
        generator = self.generator(self.context.new_scratch(), with_seen=with_seen)
        generator = replace(generator, stage=generator.stage.model_copy(update={"carried": item_store}))
        proposed = generator.proposed(users, model.features.columns, runtime, rules=rules, top=top)
        require(proposed, model.required(model.features.columns), source="the events and the side tables")
        return ranked(proposed, model, generator.stage, runtime, top=top, rules=rules)

    def neighbours(self, request: ListRequest) -> DataFrame:
        """Return the items that the source `neighbours` pairs with each item."""
        context, item, top = self.context, self.model.item, request.options.top
        require_source_of_similarity(self._stages.candidates)
        required = [RequiredColumn(item, "id", "The model")]
        if request.queries is None:
            rows = production_rows(context, required)
        else:
            rows = inference_input(context, open_input(context, request.queries, required), required).typed()
        request = _with_only_listed(request)
        rows, store = with_rule_columns(context, self.model, distinct_ids(rows, item), request, key=item)
        stage = self.generator(context.new_scratch(), with_seen=False).stage.model_copy(update={"carried": store})
        rules = request.options.rules
        proposer, name = WorkerModel(PROPOSER, stage, request.runtime), f"similar_{item}"
        nearest = top_k_frame(
            rows,
            lambda columns: proposer().similar_items(columns, top, rules),
            Catalogue(column=name, id_type="string", parts=(), size=0),
            top=top,
            keep=[item],
            workers=proposer.workers(context.spark),
        )
        return nearest.withColumn(name, try_cast(name, self._stages.candidates.item_type))

    def tables_to_score(self, source: Source, runtime: Runtime) -> list[SideTable]:
        """Return what the stages know before the source's earliest row, with the pairs that they would propose."""
        candidates, rows = self._stages.candidates, source.frame
        key = [candidates.query, candidates.item]
        require(rows, [RequiredColumn(name, "id", "candidates") for name in key], source=source.name)
        past = self._past.before(earliest_event_time(rows))
        generator = self._stages.generator(past, self.context.new_scratch(), with_seen=not candidates.repeats)
        proposed = generator.proposed(distinct_ids(past.respelled(rows, key), candidates.query), [], runtime)
        return [*generator.known_tables, past.table(proposed.select(*map(column, [*key, *candidates.columns])), key)]

    def generator(self, folder: str, *, with_seen: bool) -> CandidateGenerator:
        return self._stages.generator(self._past, folder, with_seen=with_seen)

    def _queries(self, request: ListRequest, *, with_seen: bool) -> DataFrame:
        """Return each query once, with those of the model's features and the lists of items that the request has."""
        model = self.model
        if request.queries is None:
            return distinct_ids(self._past.events.frame, model.user)
        inputs = model.required([model.user, *model.features.columns])
        source = open_input(self.context, request.queries, inputs, optional=LISTS)
        present = {model.user, *source.frame.columns} - {model.item}
        given = [each for each in inputs if each.name in present]
        reason = KEEPS_SEEN if request.options.keep_seen else None
        return read_queries(self.context, source, model, given, with_seen=with_seen, no_seen_because=reason)

    @cached_property
    def _stages(self) -> Stages:
        return Stages.of(self.model)

    @cached_property
    def _past(self) -> PointInTime:
        """All the ingested events, with the user's tables as their sources are now."""
        context, model = self.context, self.model
        past = PointInTime.now(context, model.user, model.item, [*model.event_columns, *model.conditions])
        if past.events.time is None:
            raise RecSparkError("The model reads earlier events, so the config needs data.time.")
        candidate_tables = {}
        for role, source in open_proposal_tables(context, past.ingested.time_forms).items():
            source.audit.require_at_most(context.config.data.max_rejected)
            table = replace(source.as_side_table(), frame=without_forgotten(context, source.readable))
            candidate_tables[role.removeprefix(PROPOSALS_ROLE)] = table
        side_tables = side_table_histories(context, model.event_columns)
        return replace(past, side_tables=side_tables, candidate_tables=candidate_tables)


def _with_only_listed(request: ListRequest) -> ListRequest:
    if request.items is None:
        return request
    rules = replace(request.options.rules or Rules(), only_listed=True)
    return replace(request, options=replace(request.options, rules=rules))
