"""A served two-stage model, which generates candidates from the past that it carries, and ranks them."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.bundle.manifest import Bundle, FirstStage
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.fitted_candidates import IS_FILLER
from rec_spark.features.keys import canonical, crossed, id_text
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.serving.inputs import reads_events, require_source_of_similarity
from rec_spark.serving.items import SearchResults
from rec_spark.serving.proposer import Proposer, best_of_lists
from rec_spark.serving.ranking_predictor import Lists, RankingPredictor
from rec_spark.serving.request import Request
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.rules import Rules, apply_rules, is_query_column
from rec_spark.serving.runtime import SEEN, Runtime


class TwoStagePredictor(RankingPredictor):
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle, runtime)
        assert self.encoder.features.candidates is not None
        self._candidates = self.encoder.features.candidates
        self._runtime = runtime

    def rank_candidates(self, queries: np.ndarray, pairs: Columns, top: int, rules: Rules | None) -> SearchResults:
        """The second stage: score the proposed pairs, which have all their features, and keep each query's best."""
        item = self._candidates.item
        logits, applied = self.logits(pairs) if len(queries) else np.empty(0), None
        if rules:
            applied = apply_rules(replace(rules, where=None, only_listed=False), self.carried, item, pairs[item])
            logits = logits + applied.offsets_of_pairs(pairs, np.arange(len(queries)))
        is_filler = pairs[IS_FILLER].to_numpy(zero_copy_only=False)
        return best_of_lists(queries, pairs[item], self.from_logits(logits), top, applied, is_filler)

    @property
    def _makes_lists(self) -> bool:
        return True

    def _completed(self, given: Columns) -> Columns:
        ranks = set(self._candidates.columns)
        proposes = bool(self.bundle.proposals) and not ranks <= set(given)
        read = self._columns if proposes else set(self._columns) - ranks
        columns = self._joined(self._with_new_events(given, read, is_used=proposes and self._needs_seen), self._columns)
        return self._with_source_features(columns) if proposes and count_rows(columns) else columns

    def _recommend(self, request: Request, top: int, rules: Rules | None) -> Lists:
        given = self._given(request, [self._candidates.query], top=top)
        given.pop(self._candidates.item, None)
        if not (query_count := count_rows(given)):
            return 0, None
        given = self._with_new_events(given, self._columns, is_used=self._needs_seen)
        columns = self._as_queries(given, self._profiles(given), rules)
        queries, pairs = self._proposer.propose(columns, rules=rules, top=top)
        passed_on = [
            name
            for name in columns
            if name in self._columns or is_query_column(name) or (name in given and name != SEEN)
        ]
        pairs = self._joined({name: columns[name].take(queries) for name in passed_on} | pairs, self._columns)
        self._require(given, self._columns, known=pairs)
        return query_count, self._with_typed_ids(self.rank_candidates(queries, pairs, top, rules))

    def _similar_to(self, request: Request, top: int, rules: Rules | None) -> Lists:
        require_source_of_similarity(self._candidates)
        if self._first_retriever:
            return self._nearest(request, top, rules, self._first_retriever)
        proposer, given = self._proposer, self._given_items(request, self._candidates.item, top)
        if not (item_count := count_rows(given)):
            return 0, None
        return item_count, self._with_typed_ids(
            proposer.similar_items(self._as_queries(given, given, rules), top, rules)
        )

    def _events_extend(self, read: Collection[str]) -> bool:
        retrievers = self._proposer.retrievers.values() if self.bundle.proposals else ()
        return reads_events(self.encoder.features, read, [each.encoder.features for each in retrievers])

    def _with_typed_ids(self, results: SearchResults) -> SearchResults:
        return results.with_ids_as(self._candidates.item_type)

    @cached_property
    def _first_retriever(self) -> CatalogueScorer | None:
        bundles = [each.model_copy(update={"carried": self.bundle.carried}) for each in self.bundle.retrievers]
        return CatalogueScorer(bundles[0], self._runtime) if bundles else None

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

    def _profiles(self, given: Columns) -> dict[str, pa.Array]:
        """Return all that the two stages read of each query."""
        profile_columns = self._proposer.profile_columns
        columns = self._joined(given, [*profile_columns, *self._columns])
        self._require(given, profile_columns, known=columns)
        return columns

    def _with_source_features(self, columns: Columns) -> dict[str, pa.Array]:
        """Add the rank and the score that each source gives the row's item for its query, if it is proposed."""
        query, item = self._candidates.query, self._candidates.item
        if query not in columns or item not in columns:
            self._require({}, [query, item], known=columns)
            return dict(columns)
        ids = [canonical(id_text(columns[name], name)).fill_null("") for name in (query, item)]
        _, firsts = np.unique(ids[0].dictionary_encode().indices.to_numpy(), return_index=True)
        given = {
            name: values.take(firsts) for name, values in columns.items() if name in (query, NEW_EVENTS, EVENT_KINDS)
        }
        queries, pairs = self._proposer.propose(self._profiles(given))
        found = pc.index_in(crossed(ids), crossed([ids[0].take(firsts[queries]), canonical(pairs[item])]))
        return {name: pairs[name].take(found) for name in self._candidates.columns} | dict(columns)
