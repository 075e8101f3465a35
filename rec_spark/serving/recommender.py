"""The served recommender. It completes a request from what it carries, and then scores its rows or ranks items."""

from collections.abc import Collection, Sequence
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
from rec_spark.features.keys import canonical, crossed, id_text
from rec_spark.features.lists import is_list
from rec_spark.serving.inputs import (
    EVENTS_ARE_UNREAD,
    history_that_is_seen,
    missing_columns_error,
    reads_events,
    request_names,
    require_source_of_similarity,
    require_whole_history,
)
from rec_spark.serving.items import SearchResults
from rec_spark.serving.proposer import Proposer, best_of_lists
from rec_spark.serving.recent_events import as_id_lists, is_text, with_history_as_seen
from rec_spark.serving.request import request_columns
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.rules import Rules, apply_rules, carried_columns, query_column
from rec_spark.serving.runtime import EVENTS, NEW_EVENTS, SEEN, Runtime, check_top
from rec_spark.serving.scorer import count_rows

MAX_RESULTS = 10_000_000
_INTEGER_TYPES = ("tinyint", "smallint", "int", "bigint")


class RecommenderPredictor(CatalogueScorer):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        self._runtime = runtime
        features = self.encoder.features
        self._candidates = features.candidates
        self._contract = features.contract
        self._needs_seen = bool(features.contract and features.contract.needs_seen)
        self._tables = self.carried.tables if self.carried else ()
        self._names = request_names(features, self._tables, ranks_items=bool(bundle.items or self._candidates))
        self._past_columns = {*features.history_columns, *features.computed_numbers}
        self._takes_events = EVENTS in self._names and EVENTS not in features.columns
        self._list_columns = [*features.list_columns, SEEN, *([EVENTS] if self._takes_events else [])]

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> Any:
        top = params.get("top")
        rules = Rules.of(params.get("where"), params.get("max_per"))
        if not top:
            if rules or params.get("similar"):
                raise RecSparkError("`where`, `max_per` and `similar` are for a list of items, so they need `top`.")
            if params.get("scores") and self._contract:
                raise RecSparkError("`scores` adds the scores to a list of items, so it needs `top`.")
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
        features, candidates = self.encoder.features, self._candidates
        given = self._given(request, self._columns)
        self._refuse_items_in(given, SEEN, "`seen` leaves items out of a list, so it needs `top`.")
        ranks = set(candidates.columns if candidates else ())
        proposes = bool(self.bundle.proposals) and not ranks <= set(given)
        read = self._columns if proposes else set(self._columns) - ranks
        given = self._with_new_events(given, read, is_used=proposes and self._needs_seen)
        columns = self._joined(given, self._columns)
        if count_rows(columns):
            columns = self._with_source_features(columns) if proposes else columns
            self._require(given, self._columns, known=columns)
        scores = self.all_scores(columns)
        return pd.DataFrame(scores) if features.scores_each_label else scores["score"].tolist()

    def _recommend(self, request: pd.DataFrame, top: int, rules: Rules | None) -> tuple[int, SearchResults | None]:
        features, candidates = self.encoder.features, self._candidates
        needed = [candidates.query] if candidates else features.columns_of(self._query_features)
        given = self._given(request, needed, top=top)
        if candidates:
            given.pop(candidates.item, None)
        elif self.searcher:
            given.pop(self.searcher.catalogue.column, None)
        if not (query_count := count_rows(given)):
            return 0, None
        given = self._with_new_events(given, self._columns if candidates else needed, is_used=self._needs_seen)
        columns = self._profiles(given) if candidates else self._joined(given, [*needed, SEEN])
        if history := history_that_is_seen(features, given):
            columns = dict(with_history_as_seen(columns, history))
        if not candidates:
            self._require(given, [*needed, SEEN] if self._needs_seen else needed, known=columns)
        if self._contract and NEW_EVENTS in columns:
            # The events join the seen items, so they are left out even where the rest of the past may come back.
            columns.setdefault(SEEN, pa.nulls(query_count))
        values = carried_columns("query", rules.columns("query") if rules else [], self.carried, given)
        columns |= {query_column(name): each for name, each in values.items()}
        if not candidates:
            return query_count, self.best_items(columns, top, rules=rules)

        queries, pairs = self._proposer.propose(columns, rules=rules, top=top)
        passed_on = [name for name in columns if name in self._columns or (name in given and name != SEEN)]
        pairs = self._joined({name: columns[name].take(queries) for name in passed_on} | pairs, self._columns)
        self._require(given, self._columns, known=pairs)
        return query_count, self._with_typed_ids(self.rank_candidates(queries, pairs, top, rules))

    def _similar_to(self, request: pd.DataFrame, top: int) -> tuple[int, SearchResults | None]:
        candidates = self._candidates
        if candidates:
            require_source_of_similarity(candidates)
        retriever = self._first_retriever if candidates else self
        item, *features = retriever.candidate_columns if retriever else [self._proposer.candidates.item]
        given = self._given(request, [item], top=top)
        for name in (SEEN, EVENTS):
            self._refuse_items_in(given, name, f"`similar` reads only the items, so it takes no `{name}`.")
        if not (item_count := count_rows(given)):
            return 0, None
        if not retriever:
            return item_count, self._with_typed_ids(self._proposer.similar_items(given[item], top))
        known = self._joined(given, features)
        return item_count, retriever.similar_items(
            {name: known[name] for name in (item, *features) if name in known}, top
        )

    def _with_typed_ids(self, results: SearchResults) -> SearchResults:
        """The sources of candidates hold every id as text."""
        is_integer = self._candidates and self._candidates.item_type in _INTEGER_TYPES
        return replace(results, ids=results.ids.cast(pa.int64())) if is_integer else results

    @cached_property
    def _first_retriever(self) -> CatalogueScorer | None:
        return CatalogueScorer(self.bundle.retrievers[0], self._runtime) if self.bundle.retrievers else None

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
        """Read the request's columns, and refuse it if a `needed` feature is neither there nor carried."""
        present = set(request.columns)
        readable = [*needed, SEEN]
        if self._takes_events:
            readable += [*self.encoder.features.count_keys, EVENTS]
        names = [name for name in dict.fromkeys(self._names if self.carried else readable) if name in present]
        obtainable = {*names, *(self.carried.reachable_from(names) if self.carried else ())}
        # The first is never optional, since a sequence model's query has nothing but the history.
        missing = [
            name for name in needed if name not in obtainable and (name == needed[0] or name not in self._past_columns)
        ]
        if missing:
            raise RecSparkError(
                f"The request has no {listing(missing)}. The model needs {listing(needed)}. "
                "It can look a column up by id only if `serving.carry` stored it."
            )
        columns = request_columns(request, names, lists=self._list_columns)
        if count_rows(columns) * top > MAX_RESULTS:
            raise RecSparkError(
                f"The request asks for {count_rows(columns) * top:,} items, and the limit is {MAX_RESULTS:,}. "
                "Use `recommend`."
            )
        return columns

    def _require(self, given: Columns, measured: Sequence[str], *, known: Columns) -> None:
        """Refuse a request that still lacks a column that the model was `measured` with, once it has been completed."""
        if not self._contract:
            return
        if missing := [name for name in measured if name not in known]:
            raise missing_columns_error(self._tables, missing, known)
        if not set(measured).isdisjoint(self.encoder.features.history_columns):
            require_whole_history(self.encoder.features, given, source="The request")

    def _refuse_items_in(self, given: Columns, name: str, message: str) -> None:
        """Refuse a list that would not be read. A feature, or a column of numbers, only happens to have its name."""
        if not self._contract or name not in given or name in self._columns:
            return
        lists = given[name]
        if (is_list(lists.type) or is_text(lists)) and len(as_id_lists(lists, name).flatten()):
            raise RecSparkError(message)

    def _with_new_events(self, given: Columns, read: Collection[str], *, is_used: bool) -> dict[str, pa.Array]:
        """Pass the events on if they extend a column that is `read`. `is_used` says that they matter anyway."""
        if not self._takes_events or EVENTS not in given:
            return dict(given)
        retrievers = self._proposer.retrievers.values() if self.bundle.proposals else ()
        is_used |= reads_events(self.encoder.features, read, [each.encoder.features for each in retrievers])
        if self._contract and not is_used:
            self._refuse_items_in(given, EVENTS, EVENTS_ARE_UNREAD)
            return dict(given)
        return {**given, NEW_EVENTS: as_id_lists(given[EVENTS], EVENTS)}

    def _joined(self, columns: Columns, wanted: Sequence[str]) -> dict[str, pa.Array]:
        return self.carried.joined_to(columns, wanted) if self.carried else dict(columns)

    def _profiles(self, given: Columns) -> dict[str, pa.Array]:
        """Return all that the two stages read of each query."""
        profile_columns = self._proposer.profile_columns
        columns = self._joined(given, [*profile_columns, *self._columns])
        self._require(given, profile_columns, known=columns)
        return columns

    def _with_source_features(self, columns: Columns) -> dict[str, pa.Array]:
        """Add the rank and the score that each source gives the row's item for its query, if it is proposed."""
        assert self._candidates is not None
        query, item = self._candidates.query, self._candidates.item
        if query not in columns or item not in columns:
            self._require({}, [query, item], known=columns)
            return dict(columns)
        ids = [canonical(id_text(columns[name], name)).fill_null("") for name in (query, item)]
        _, firsts = np.unique(ids[0].dictionary_encode().indices.to_numpy(), return_index=True)
        given = {name: values.take(firsts) for name, values in columns.items() if name in (query, NEW_EVENTS)}
        queries, pairs = self._proposer.propose(self._profiles(given))
        found = pc.index_in(crossed(ids), crossed([ids[0].take(firsts[queries]), canonical(pairs[item])]))
        return {name: pairs[name].take(found) for name in self._candidates.columns} | dict(columns)


# Registered models name the class by this path, so it can never be removed.
Recommender = RecommenderPredictor
