"""The served recommender. It completes a request from what it carries, and then scores its rows or ranks items."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.bundle.manifest import Bundle, FirstStage
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import Columns
from rec_spark.features.fitted_candidates import TAKEN, TAKEN_WEIGHTS
from rec_spark.features.keys import bags, canonical, crossed, id_text
from rec_spark.serving.inputs import request_names
from rec_spark.serving.items import SearchResults
from rec_spark.serving.proposer import Proposer, best_of_lists
from rec_spark.serving.recent_events import as_id_lists, extended, extended_counts, extended_history
from rec_spark.serving.request import request_columns
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.rules import Rules, apply_rules, carried_columns, query_column
from rec_spark.serving.runtime import EVENTS, SEEN, Runtime, check_top
from rec_spark.serving.scorer import count_rows

MAX_RESULTS = 10_000_000
_INTEGER_TYPES = ("tinyint", "smallint", "int", "bigint")


class RecommenderPredictor(CatalogueScorer):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        self._runtime = runtime
        features = self.encoder.features
        self._candidates = features.candidates
        self._tables = self.carried.tables if self.carried else ()
        self._names = request_names(features, self._tables, ranks_items=bool(bundle.items or self._candidates))
        self._optional_columns = {*features.history_columns, *features.computed_numbers, SEEN}
        self._takes_events = bool(self._tables) and EVENTS not in features.columns
        self._list_columns = [*features.list_columns, SEEN, *([EVENTS] if self._takes_events else [])]

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> Any:
        top = params.get("top")
        rules = Rules.of(params.get("where"), params.get("max_per"))
        if not top:
            if rules or params.get("similar"):
                raise RecSparkError("`where`, `max_per` and `similar` are for a list of items, so they need `top`.")
            return self._scores_of(request)
        check_top(top)
        if params.get("similar"):
            if rules:
                raise RecSparkError("`similar` takes no `where` or `max_per`.")
            query_count, results = self._similar_to(request, top)
        else:
            query_count, results = self._recommend(request, top, rules)
        if results is None:
            return []
        offsets = np.searchsorted(results.queries, np.arange(query_count + 1)).astype(np.int32)
        items = pa.ListArray.from_arrays(offsets, results.ids).to_pylist()
        if not params.get("scores"):
            return items
        scores = pa.ListArray.from_arrays(offsets, pa.array(results.scores)).to_pylist()
        return [{"items": ids, "scores": values} for ids, values in zip(items, scores, strict=True)]

    def rank_candidates(self, queries: np.ndarray, pairs: Columns, top: int, rules: Rules | None) -> SearchResults:
        """The second stage: score the proposed pairs, which have all their features, and keep each query's best."""
        assert self._candidates is not None
        item = self._candidates.item
        applied = (
            apply_rules(Rules(max_per=rules.max_per), self.carried, item, pairs[item])
            if rules and rules.max_per
            else None
        )
        return best_of_lists(queries, pairs, item, self.scores(pairs), top, applied)

    def _scores_of(self, request: pd.DataFrame) -> list[float] | pd.DataFrame:
        features = self.encoder.features
        columns = self._completed(self._given(request, self._columns), self._columns)
        if self._candidates and self.bundle.proposals and count_rows(columns):
            columns = self._with_source_features(columns)
        scores = self.all_scores(self._with_events_counted(columns, columns.get(EVENTS)))
        return pd.DataFrame(scores) if features.scores_each_label else scores["score"].tolist()

    def _recommend(self, request: pd.DataFrame, top: int, rules: Rules | None) -> tuple[int, SearchResults | None]:
        needed = (
            [self._candidates.query] if self._candidates else self.encoder.features.columns_of(self._query_features)
        )
        given = self._given(request, needed, top=top)
        if self._candidates:
            given.pop(self._candidates.item, None)
        elif self.searcher:
            given.pop(self.searcher.catalogue.column, None)
        if not (query_count := count_rows(given)):
            return 0, None
        columns = self._profiles(given) if self._candidates else self._completed(given, [*needed, SEEN])
        if rules:
            values = carried_columns("query", rules.columns("query"), self.carried, given)
            columns |= {query_column(name): each for name, each in values.items()}
        if not self._candidates:
            return query_count, self.best_items(self._with_history_as_seen(columns, given), top, rules=rules)

        queries, pairs = self._proposer.propose(columns, rules=rules, top=top)
        passed_on = [name for name in columns if name in self._columns or (name in given and name != SEEN)]
        pairs = self._joined({name: columns[name].take(queries) for name in passed_on} | pairs, self._columns)
        results = self.rank_candidates(queries, self._with_events_counted(pairs, pairs.get(EVENTS)), top, rules)
        if self._candidates.item_type in _INTEGER_TYPES:
            results = replace(results, ids=results.ids.cast(pa.int64()))
        return query_count, results

    def _similar_to(self, request: pd.DataFrame, top: int) -> tuple[int, SearchResults | None]:
        retriever: CatalogueScorer = self
        if self._candidates:
            retriever = self._first_retriever
        item, *features = retriever.candidate_columns
        given = self._given(request, [item], top=top)
        if not count_rows(given):
            return 0, None
        known = self._joined(given, features)
        return count_rows(given), retriever.similar_items(
            {name: known[name] for name in (item, *features) if name in known}, top
        )

    @cached_property
    def _first_retriever(self) -> CatalogueScorer:
        if not self.bundle.retrievers:
            raise RecSparkError("`similar` needs a retriever, such as two_tower, among the sources of candidates.")
        return CatalogueScorer(self.bundle.retrievers[0], self._runtime)

    @cached_property
    def _proposer(self) -> Proposer:
        if not self.bundle.proposals:
            raise RecSparkError(
                "This two-stage model does not carry the past, so it cannot propose items. "
                "Set `serving.carry: [joins, past]`."
            )
        stage = FirstStage(
            proposals=self.bundle.proposals, retrievers=self.bundle.retrievers, carried=self.bundle.carried
        )
        return Proposer(stage, self._runtime)

    def _given(self, request: pd.DataFrame, needed: Sequence[str], *, top: int = 0) -> dict[str, pa.Array]:
        """Read the request's columns, and refuse it if some that are `needed` are neither there nor carried."""
        present = set(request.columns)
        names = [name for name in (self._names if self.carried else [*needed, SEEN]) if name in present]
        obtainable = {*names, *(self.carried.reachable_from(names) if self.carried else ())}
        # The first is never optional, since a sequence model's query has nothing but the history.
        missing = [
            name
            for name in needed
            if name not in obtainable and (name == needed[0] or name not in self._optional_columns)
        ]
        if missing:
            raise RecSparkError(f"The request has no {listing(missing)}. The model needs {listing(needed)}.")
        columns = request_columns(request, names, lists=self._list_columns)
        if count_rows(columns) * top > MAX_RESULTS:
            raise RecSparkError(
                f"The request asks for {count_rows(columns) * top:,} items, and the limit is {MAX_RESULTS:,}. "
                "Use `recommend`."
            )
        if self._takes_events and EVENTS in columns:
            columns[EVENTS] = as_id_lists(columns[EVENTS], EVENTS)
        return columns

    def _joined(self, columns: Columns, wanted: Sequence[str]) -> dict[str, pa.Array]:
        return self.carried.joined_to(columns, wanted) if self.carried else dict(columns)

    def _completed(self, given: Columns, wanted: Sequence[str]) -> dict[str, pa.Array]:
        """Add the carried values of the columns that the request lacks, and extend their lists with its events."""
        columns = self._joined(given, wanted)
        if self._takes_events and (events := given.get(EVENTS)) is not None:
            if SEEN in columns:
                columns[SEEN] = extended(as_id_lists(columns[SEEN], SEEN), events)
            if self.encoder.features.history:
                columns |= extended_history(columns, self.encoder.features, events, self.carried)
        return columns

    def _profiles(self, given: Columns) -> dict[str, pa.Array]:
        """Return all that the two stages read of each query."""
        proposer = self._proposer
        columns = self._completed(given, [*proposer.profile_columns, *self._columns])
        if SEEN in columns:
            columns[SEEN] = as_id_lists(columns[SEEN], SEEN)
        if self._takes_events and (events := given.get(EVENTS)) is not None:
            if TAKEN in columns:
                columns[TAKEN] = extended(columns[TAKEN], events)
                columns[TAKEN_WEIGHTS] = extended(
                    columns[TAKEN_WEIGHTS], events, pa.array(np.ones(len(events.flatten())))
                )
            for source in proposer.candidates.of_kind("retriever"):
                features = proposer.retrievers[source.name].encoder.features
                if features.history:
                    history = {name: columns[source.own(name)] for name in features.history_columns}
                    lists = extended_history(history, features, events, self.carried)
                    columns |= {source.own(name): values for name, values in lists.items()}
        return columns

    def _with_source_features(self, columns: Columns) -> dict[str, pa.Array]:
        """Add the rank and the score that each source gives the row's item for its query, if it is proposed."""
        assert self._candidates is not None
        query, item = self._candidates.query, self._candidates.item
        if query not in columns or item not in columns:
            return dict(columns)
        ids = [canonical(id_text(columns[name], name)).fill_null("") for name in (query, item)]
        _, firsts = np.unique(ids[0].dictionary_encode().indices.to_numpy(), return_index=True)
        given = {name: values.take(firsts) for name, values in columns.items() if name in (query, EVENTS)}
        queries, pairs = self._proposer.propose(self._profiles(given))
        found = pc.index_in(crossed(ids), crossed([ids[0].take(firsts[queries]), canonical(pairs[item])]))
        return {name: pairs[name].take(found) for name in self._candidates.columns} | dict(columns)

    def _with_events_counted(self, columns: Columns, events: pa.Array | None) -> Columns:
        features = self.encoder.features
        if events is None or not self._takes_events or not features.counts:
            return columns
        ids = [feature.name for feature in features.ids if feature.kind == "categorical"] + features.count_keys
        user, item, *_ = (
            (self._candidates.query, self._candidates.item) if self._candidates else [*dict.fromkeys(ids), ""]
        )
        return {**columns, **extended_counts(columns, features, events, user=user, item=item)}

    def _with_history_as_seen(self, columns: Columns, given: Columns) -> Columns:
        history = self.encoder.features.history
        if SEEN in given or not (history and history.rule and history.rule.counts_as_seen and history.name in given):
            return columns
        ids, lengths = bags(columns[history.name], history.name, history.separator)
        lists = pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), ids)
        return {**columns, SEEN: extended(columns[SEEN], lists) if SEEN in columns else lists}


# Registered models name the class by this path, so it can never be removed.
Recommender = RecommenderPredictor
