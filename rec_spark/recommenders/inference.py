"""What a ranker knows when it is applied: the histories, counts and candidates as of the newest ingested row."""

from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import PROPOSALS_ROLE
from rec_spark.datasets.forgotten import without_forgotten
from rec_spark.datasets.inference_inputs import (
    EVENT_TIME,
    earliest_event_time,
    open_input,
    production_rows,
    side_table_histories,
)
from rec_spark.datasets.opening import open_proposal_tables
from rec_spark.errors import RecSparkError
from rec_spark.lake.clock import newest_micros
from rec_spark.lake.columns import column, distinct_ids
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.past.counts import counts_before
from rec_spark.past.events import Events, cutoff_before
from rec_spark.past.history import HistoryView, histories_before
from rec_spark.recommenders.first_stage import AtCutoff, at_cutoff
from rec_spark.recommenders.known import Known
from rec_spark.recommenders.query_lists import KEEPS_SEEN, LISTS, read_queries
from rec_spark.recommenders.rule_columns import with_rule_columns
from rec_spark.recommenders.second_stage import ranked
from rec_spark.recommenders.stored_model import (
    candidates_of,
    conditions_of,
    features_of,
    history_of,
    required_for,
    required_of_events,
)
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context


@dataclass
class Present:
    context: Context
    config: RecommenderConfig
    bundle: Bundle

    @property
    def history(self) -> HistoryView | None:
        return history_of(self.bundle, self.config.features.history, label=self.config.label.column)

    def known_tables(self) -> list[SideTable]:
        """Return a one-stage model's histories and counts."""
        counts = features_of(self.bundle).counts
        tables = [self._known.profiles([], self.history, with_seen=False)] if self.history else []
        return tables + (self._known.counts(counts, end=self._newest) if counts else [])

    def tables_to_score(self, rows: DataFrame, runtime: Runtime, *, source: str) -> list[SideTable]:
        """Return the tables that complete these rows, each of which sees only what came before its `EVENT_TIME`."""
        earliest = earliest_event_time(rows)
        if features_of(self.bundle).candidates:
            return self._tables_of_pairs(rows, runtime, earliest, source=source)
        if earliest is None or earliest > self._newest:
            return self.known_tables()
        features, history, known = features_of(self.bundle), self.history, self._known
        events, time = known.events.frame, str(known.events.time)
        names = list(dict.fromkeys([*features.count_keys, *([history.user] if history else [])]))
        if not set(names) <= set(rows.columns):
            side_tables = side_table_histories(self.context, required_for(features, names))
            rows = with_side_tables(rows, [replace(table, event_time=EVENT_TIME) for table in side_tables], names)
        require(rows, required_for(features, names), source=source)
        rows = self._respelled(rows, names)
        tables = [
            known.table(counts_before(rows, events, count, time=time, at=EVENT_TIME), [*count.by, EVENT_TIME])
            for count in features.counts
        ]
        if history:
            histories = histories_before(rows, events, history, time=time, at=EVENT_TIME)
            tables.append(known.table(histories, [history.user, EVENT_TIME]))
        return tables

    def _tables_of_pairs(
        self, rows: DataFrame, runtime: Runtime, earliest: int | None, *, source: str
    ) -> list[SideTable]:
        """Return what two stages know before the earliest row, with a table of the pairs that they would propose."""
        candidates = candidates_of(self.bundle)
        key = [candidates.query, candidates.item]
        require(rows, [RequiredColumn(name, "id", "candidates") for name in key], source=source)
        now = self.two_stages(self.context.new_scratch(), with_seen=not candidates.repeats, before=earliest)
        queries = distinct_ids(self._respelled(rows, key), candidates.query)
        proposed = now.proposed(queries, [], runtime).select(*map(column, [*key, *candidates.columns]))
        return [*now.known_tables, self._known.table(proposed, key)]

    def _respelled(self, rows: DataFrame, names: list[str]) -> DataFrame:
        return with_ids_respelled(rows, dict.fromkeys(self._known.ingested.any_spelling(names), "integer"))

    def two_stages(self, folder: str, *, with_seen: bool, before: int | None = None) -> AtCutoff:
        candidates = candidates_of(self.bundle)
        opened = open_proposal_tables(self.context, self._known.ingested.time_forms)
        for source in opened.values():
            source.audit.require_at_most(self.config.data.max_rejected)
        own_tables = {
            role.removeprefix(PROPOSALS_ROLE): replace(
                source.as_side_table(), frame=without_forgotten(self.context, source.readable)
            )
            for role, source in opened.items()
        }
        if missing := [source.name for source in candidates.of_kind("table") if source.name not in own_tables]:
            raise RecSparkError(f"The model has a table of candidates named {missing[0]}, and candidates.from has not.")
        side_tables = side_table_histories(self.context, required_of_events(self.bundle))
        for side_table in side_tables:
            side_table.require_unique_keys()
        return at_cutoff(
            self._known,
            self._newest if before is None else cutoff_before(self._known.events, before),
            candidates,
            self.bundle.retrievers,
            counts=features_of(self.bundle).counts,
            history=self.history,
            side_tables=side_tables,
            own_tables=own_tables,
            folder=folder,
            with_seen=with_seen,
            tables_before=before,
        )

    def recommend(
        self,
        runtime: Runtime,
        *,
        top: int,
        queries: "str | DataFrame | None",
        items: "str | DataFrame | None",
        keep_seen: bool,
        rules: Rules | None,
    ) -> DataFrame:
        """Run both stages of a two-stage model."""
        context, features, candidates = self.context, features_of(self.bundle), candidates_of(self.bundle)
        if items is not None:
            rules = replace(rules or Rules(), only_listed=True)
        with_seen = not (keep_seen or candidates.repeats)
        users = self._queries(queries, with_seen=with_seen, keep_seen=keep_seen)
        keys = (candidates.query, candidates.item)
        users, item_store = with_rule_columns(context, self.bundle, users, keys, rules, queries=queries, items=items)
        now = self.two_stages(context.new_scratch(), with_seen=with_seen)
        now = replace(now, stage=now.stage.model_copy(update={"carried": item_store}))
        proposed = now.proposed(users, features.columns, runtime, rules=rules, top=top)
        require(proposed, required_for(features, features.columns), source="the events and the side tables")
        return ranked(proposed, self.bundle, now.stage, runtime, top=top, rules=rules)

    def _queries(self, rows: "str | DataFrame | None", *, with_seen: bool, keep_seen: bool) -> DataFrame:
        """Return each query once, with those of the model's features and the lists of items that `rows` has."""
        features, candidates = features_of(self.bundle), candidates_of(self.bundle)
        if rows is None:
            return distinct_ids(self._known.events.frame, candidates.query)
        inputs = required_for(features, list(dict.fromkeys([candidates.query, *features.columns])))
        source = open_input(self.context, rows, inputs, optional=LISTS)
        given = [
            each
            for each in inputs
            if each.name == candidates.query or (each.name in source.frame.columns and each.name != candidates.item)
        ]
        reason = KEEPS_SEEN if keep_seen else None
        return read_queries(self.context, source, self.bundle, given, with_seen=with_seen, no_seen_because=reason)

    @cached_property
    def _known(self) -> Known:
        features, history = features_of(self.bundle), self.history
        required_columns = required_of_events(self.bundle)
        if not (features.counts or features.candidates):
            required_columns = [
                each for each in required_columns if history and each.name in (history.item, *history.attributes)
            ]
        rows = production_rows(self.context, [*required_columns, *conditions_of(self.bundle)])
        require(rows, required_columns, source="data.source")
        if not self.config.time_column:
            raise RecSparkError("The model reads earlier events, so the config needs data.time.")
        user, item = (history.user, history.item) if history else ("", "")
        if features.candidates:
            user, item = features.candidates.query, features.candidates.item
        return Known(
            Events(rows, user, item, self.config.time_column, F.lit(1.0)), self.context.ingested_for_inference()
        )

    @cached_property
    def _newest(self) -> int:
        return newest_micros(self._known.events.frame, str(self._known.events.time))
