"""A served ranker. It completes a request from what it carries, and scores its rows. The other kinds add lists."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import is_list, is_text
from rec_spark.serving.inputs import (
    EVENTS_ARE_UNREAD,
    missing_columns_error,
    reads_events,
    request_names,
    require_whole_history,
)
from rec_spark.serving.items import SearchResults
from rec_spark.serving.list_requests import as_answer, check_size, options_of, with_rule_values
from rec_spark.serving.recent_events import as_id_lists
from rec_spark.serving.request import Request, request_columns
from rec_spark.serving.retrieval import NOT_A_RETRIEVER, CatalogueScorer
from rec_spark.serving.rules import Rules, is_query_column
from rec_spark.serving.runtime import EVENTS, SEEN, Runtime
from rec_spark.serving.scorer import Scorer

Lists = tuple[int, SearchResults | None]
"""The number of a request's rows, and the items for them if there are any rows."""


class RankingPredictor(Scorer):
    # The stored pyfunc then passes on a request as it came, which may be a dict.
    takes_plain_requests = True

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        features = self.encoder.features
        self._contract = features.contract
        self._needs_seen = bool(features.contract and features.contract.needs_seen)
        self._tables = self.carried.tables if self.carried else ()
        self._names = request_names(features, self._tables, ranks_items=self._makes_lists)
        self._past_columns = {*features.history_columns, *features.computed_numbers}
        self._takes_events = EVENTS in self._names and EVENTS not in features.columns
        self._list_columns = [*features.list_columns, SEEN, *([EVENTS, EVENT_KINDS] if self._takes_events else [])]

    def answer(self, request: Request, params: dict[str, Any]) -> Any:
        options = options_of(params, refuses_scores=bool(self._contract))
        if options is None:
            return self._scores_of(request)
        if options.reasons:
            raise RecSparkError(
                "A request gets reasons only from `auto`, a simple model, or a retriever with serving.live."
            )
        find = self._similar_to if params.get("similar") else self._recommend
        query_count, results = find(request, options.top, options.rules)
        return [] if results is None else as_answer(results, query_count, params)

    @property
    def reads_events(self) -> bool:
        return self._takes_events and (self._needs_seen or self._events_extend(self._columns))

    @property
    def _makes_lists(self) -> bool:
        return False

    def _recommend(self, request: Request, top: int, rules: Rules | None) -> Lists:
        raise RecSparkError(NOT_A_RETRIEVER)

    def _similar_to(self, request: Request, top: int, rules: Rules | None) -> Lists:
        raise RecSparkError(NOT_A_RETRIEVER)

    def _scores_of(self, request: Request) -> list[float] | pd.DataFrame:
        given = self._given(request, self._columns)
        self._refuse_items_in(given, SEEN, "`seen` leaves items out of a list, so it needs `top`.")
        columns = self._completed(given)
        if count_rows(columns):
            self._require(given, self._columns, known=columns)
        scores = self.all_scores(columns)
        return pd.DataFrame(scores) if self.encoder.features.scores_each_label else scores["score"].tolist()

    def _completed(self, given: Columns) -> Columns:
        """Return rows to score, with the features that the request lacks and the model can find."""
        return self._joined(self._with_new_events(given, self._columns, is_used=False), self._columns)

    def _as_queries(self, given: Columns, columns: Columns, rules: Rules | None) -> dict[str, pa.Array]:
        """Add to the queries' completed `columns` the items that they have seen, and what the rules read."""
        queries = dict(columns)
        if self._contract and NEW_EVENTS in queries:
            # The events join the seen items, so they are left out even where the rest of the past may come back.
            queries.setdefault(SEEN, pa.nulls(count_rows(given)))
        return queries | {
            name: each for name, each in with_rule_values(given, rules, self.carried).items() if is_query_column(name)
        }

    def _nearest(self, request: Request, top: int, rules: Rules | None, retriever: CatalogueScorer) -> Lists:
        item, *features = retriever.candidate_columns
        given = self._given_items(request, item, top)
        if not (item_count := count_rows(given)):
            return 0, None
        known = self._joined(given, features)
        columns = {name: known[name] for name in (item, *features) if name in known}
        return item_count, retriever.similar_items(self._as_queries(given, columns, rules), top, rules)

    def _given_items(self, request: Request, item: str, top: int) -> Columns:
        given = self._given(request, [item], top=top)
        for name in (SEEN, EVENTS):
            self._refuse_items_in(given, name, f"`similar` reads only the items, so it takes no `{name}`.")
        return given

    def _given(self, request: Request, needed: Sequence[str], *, top: int = 0) -> dict[str, pa.Array]:
        """Read the request's columns, and refuse it if a `needed` feature is neither there nor carried."""
        present = set(request)
        # Any other column that the signature has is one of `serving.context`.
        context = [name for name in request if name not in self._names and top]
        readable = [*needed, SEEN]
        if self._takes_events:
            readable += [*self.encoder.features.count_keys, EVENTS, EVENT_KINDS]
        names = [name for name in dict.fromkeys(self._names if self.carried else readable) if name in present]
        names += context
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
        check_size(columns, top)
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
        if self._contract and not (is_used or self._events_extend(read)):
            self._refuse_items_in(given, EVENTS, EVENTS_ARE_UNREAD)
            return dict(given)
        return {**given, NEW_EVENTS: as_id_lists(given[EVENTS], EVENTS)}

    def _events_extend(self, read: Collection[str]) -> bool:
        return reads_events(self.encoder.features, read)

    def _joined(self, columns: Columns, wanted: Sequence[str]) -> dict[str, pa.Array]:
        return self.carried.joined_to(columns, wanted) if self.carried else dict(columns)
