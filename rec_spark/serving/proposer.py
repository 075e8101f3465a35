"""The first stage of a two-stage model. Training's lists, `recommend` and the pyfunc all get their candidates here."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse

from rec_spark import storage
from rec_spark.bundle.manifest import FirstStage
from rec_spark.config.candidates import FITTED_TYPES
from rec_spark.features.event_kinds import ONE_KIND, EventKinds
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.fitted_candidates import (
    IS_FILLER,
    PROPOSALS_FILE,
    TAKEN,
    TAKEN_WEIGHTS,
    FittedSource,
    Proposals,
)
from rec_spark.features.groups import best_within, ranks_within
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import id_text
from rec_spark.features.lists import flat_values
from rec_spark.serving.fitted_sources import FittedSources
from rec_spark.serving.items import SearchResults, id_hashes
from rec_spark.serving.recent_events import events_of, extended, kinds_of, seen_items
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.rules import AppliedRules, CappedList, Rules, apply_rules, results_of_lists
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.search import Searcher

# The neighbours of this many of a query's items are proposed.
_SEEDS = 20


class Proposed(NamedTuple):
    """Pairs of a query and an item, sorted by query."""

    queries: np.ndarray
    columns: dict[str, pa.Array]
    """The item as text, each source's rank and score, and `IS_FILLER`."""


class Proposer:
    def __init__(self, stage: FirstStage, runtime: Runtime) -> None:
        folder = storage.local_copy(stage.proposals)
        proposals = Proposals.read(str(folder / PROPOSALS_FILE))
        self.candidates = proposals.candidates
        self.profile_columns = proposals.profile_columns
        self._trending = Searcher(str(folder / "trending"), torch.device("cpu"))
        self._neighbours = KeyedStore(str(folder / "neighbours")) if self.candidates.of_kind("neighbours") else None
        fitted = [source.kind for source in self.candidates.of_kind(*FITTED_TYPES)]
        self._fitted = FittedSources(folder, fitted) if fitted else None
        self._item_store = KeyedStore(stage.carried) if stage.carried else None
        self.retrievers = {
            source.name: CatalogueScorer(bundle.model_copy(update={"carried": stage.carried}), runtime)
            for source, bundle in zip(self.candidates.of_kind("retriever"), stage.retrievers, strict=True)
        }
        self._rules_for_trending = lru_cache(maxsize=4)(lambda rules: self.apply(rules, self._trending.ids))

    def apply(self, rules: Rules, items: pa.Array) -> AppliedRules:
        return apply_rules(rules, self._item_store, self.candidates.item, items)

    def propose(self, profiles: Columns, *, rules: Rules | None = None, top: int = 0) -> Proposed:
        """Return every source's items for each query.

        With `rules`, the items that break the condition are left out, and `top` that keep all the rules are added.
        """
        sources, profiles = self.candidates.sources, _with_events_taken(profiles, self.candidates.kinds)
        lists = [self._list_of(source, profiles) for source in sources]
        if rules:
            unpinned = replace(rules, pins=())
            lists += [self._search(source, profiles, top, unpinned) for source in self.candidates.of_kind("retriever")]
            lists.append(self._search(None, profiles, top, rules))
        items = pa.concat_arrays([id_text(each.ids, self.candidates.item) for each in lists]).dictionary_encode()
        item_count = max(len(items.dictionary), 1)
        pairs, pair_of_result = np.unique(
            np.concatenate([each.queries for each in lists]) * item_count + items.indices.to_numpy(),
            return_inverse=True,
        )
        queries, codes = np.divmod(pairs, item_count)
        columns = {self.candidates.item: items.dictionary.take(codes)}
        is_filler = np.ones(len(pairs), bool)
        ends = np.cumsum([len(each.queries) for each in lists])
        for source, results, rows in zip(sources, lists, np.split(pair_of_result, ends), strict=False):
            ranks, scores = np.full((2, len(pairs)), np.nan)
            ranks[rows], scores[rows], is_filler[rows] = results.ranks, results.scores, False
            if source.kind in ("trending", "retriever"):
                scores = self._scores_of_pairs(source, profiles, queries, items.dictionary, codes, results)
            columns |= {
                name: pa.array(values, from_pandas=True)
                for name, values in zip(source.columns, (ranks, scores), strict=True)
            }
        columns[IS_FILLER] = pa.array(is_filler)
        if rules is None:
            return Proposed(queries, columns)
        kept = np.flatnonzero(self.apply(rules, columns[self.candidates.item]).allowed_pairs(profiles, queries))
        return Proposed(queries[kept], {name: values.take(kept) for name, values in columns.items()})

    def similar_items(self, columns: Columns, top: int, rules: Rules | None = None) -> SearchResults:
        """Return the items that occur together with each row's own, as text, by their cosines."""
        item = self.candidates.item
        rows, items, similarities = self._neighbours_of(columns[item])
        applied = self.apply(rules, items) if rules else None
        scores = similarities + (applied.offsets_of_pairs(columns, rows) if applied else 0)
        scores[items.is_null().to_numpy(zero_copy_only=False)] = -np.inf
        return best_of_lists(rows, items, scores, top, applied)

    def _neighbours_of(self, ids: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray]:
        """Return each neighbour's index in `ids`, its id and its similarity."""
        assert self._neighbours is not None
        found = self._neighbours.joined_to({self.candidates.item: ids}, ["neighbours", "similarities"])
        rows, items = flat_values(found["neighbours"], pa.string())
        return rows, items, flat_values(found["similarities"], pa.float64())[1].to_numpy(zero_copy_only=False)

    def _list_of(self, source: FittedSource, profiles: Columns) -> SearchResults:
        if source.kind in ("trending", "retriever"):
            return self._search(source if source.kind == "retriever" else None, profiles, source.top, None)
        if self._fitted and source.kind in FITTED_TYPES:
            return self._fitted.best(source.kind, profiles, source.top, seen_items(profiles, self.candidates.kinds))
        names = (source.own("items"), source.own("scores")) if source.kind == "table" else (TAKEN, TAKEN_WEIGHTS)
        queries, items = flat_values(profiles[names[0]], pa.string())
        scores = flat_values(profiles[names[1]], pa.float64())[1].to_numpy(zero_copy_only=False)
        if source.kind != "neighbours":
            return _best(queries, items, scores, source.top, seen=seen_items(profiles, self.candidates.kinds))
        seeds = _best(queries, items, scores, _SEEDS)
        coded_seeds = seeds.ids.dictionary_encode()
        rows, items, similarities = self._neighbours_of(coded_seeds.dictionary)
        coded = items.dictionary_encode()
        near = _matrix(rows, coded.indices, similarities, (len(coded_seeds.dictionary), len(coded.dictionary)))
        weights = np.log1p(seeds.scores)
        totals = _matrix(seeds.queries, coded_seeds.indices, weights, (count_rows(profiles), near.shape[0])) @ near
        return _best_of_rows(totals, coded.dictionary, source.top, seen_items(profiles, self.candidates.kinds))

    def _search(
        self, retriever: FittedSource | None, profiles: Columns, top: int, rules: Rules | None
    ) -> SearchResults:
        """Search a retriever's catalogue, or else the trending items."""
        if retriever:
            return self.retrievers[retriever.name].best_items(self._inputs_of(retriever, profiles), top, rules=rules)
        count, seen = count_rows(profiles), seen_items(profiles, self.candidates.kinds)
        queries, everyone = np.ones((count, 1), np.float32), np.ones(count, bool)
        if rules:
            applied = self._rules_for_trending(rules)
            return self._trending.search_within(applied, profiles, queries, top, seen=seen, by_popularity=everyone)
        return self._trending.search(queries, top, seen=seen, by_popularity=everyone)

    def _inputs_of(self, retriever: FittedSource, profiles: Columns) -> Columns:
        history_columns = self.retrievers[retriever.name].encoder.features.history_columns
        return {**profiles, **{name: profiles[retriever.own(name)] for name in history_columns}}

    def _scores_of_pairs(
        self,
        source: FittedSource,
        profiles: Columns,
        queries: np.ndarray,
        items: pa.Array,
        codes: np.ndarray,
        own: SearchResults,
    ) -> np.ndarray:
        """Score the other sources' items too. A retriever's logits count from that of the query's best item."""
        if source.kind == "trending":
            _, shares = self._trending.rows_at(self._trending.positions_of(items))
            return np.log(np.maximum(shares, 1e-12), dtype=np.float64)[codes]
        retriever = self.retrievers[source.name]
        assert retriever.searcher is not None
        query_vectors = retriever.query_vectors(self._inputs_of(source, profiles))
        item_vectors, _ = retriever.searcher.rows_at(retriever.searcher.positions_of(items))
        firsts = own.ranks == 1
        best = np.zeros(len(query_vectors))
        best_vectors, _ = retriever.searcher.rows_at(own.positions[firsts])
        best[own.queries[firsts]] = np.einsum("bd,bd->b", query_vectors[own.queries[firsts]], best_vectors)
        return np.einsum("bd,bd->b", query_vectors[queries], item_vectors[codes]) - best[queries]


def _with_events_taken(profiles: Columns, kinds: EventKinds | None) -> Columns:
    """Add a query's events to its own items, each with the weight of an event that has just happened."""
    if TAKEN not in profiles or (events := events_of(profiles)) is None:
        return profiles
    worths = (kinds or ONE_KIND).worths[kinds_of(profiles, events, kinds)]
    weights = extended(profiles[TAKEN_WEIGHTS], events, pa.array(worths, pa.float64()))
    return {**profiles, TAKEN: extended(profiles[TAKEN], events), TAKEN_WEIGHTS: weights}


def _matrix(rows: np.ndarray, columns: pa.Array, values: np.ndarray, shape: tuple[int, int]) -> sparse.csr_matrix:
    """Return a matrix whose rows keep their entries' order, so that no query's sums depend on the other queries."""
    is_item = columns.is_valid().to_numpy(zero_copy_only=False)
    starts = np.searchsorted(rows[is_item], np.arange(shape[0] + 1))
    return sparse.csr_matrix((values[is_item], columns.drop_null().to_numpy(), starts), shape, copy=True)


def _best(
    queries: np.ndarray, items: pa.Array, scores: np.ndarray, top: int, *, seen: pa.Array | None = None
) -> SearchResults:
    """Add up the scores of each pair, and keep each query's `top` best."""
    coded = items.dictionary_encode()
    totals = _matrix(queries, coded.indices, scores, (queries.max(initial=0) + 1, len(coded.dictionary)))
    totals.sum_duplicates()
    return _best_of_rows(totals, coded.dictionary, top, seen)


def _best_of_rows(scores: sparse.csr_matrix, items: pa.Array, top: int, seen: pa.Array | None) -> SearchResults:
    """Keep each query's `top` best items that it has not seen. The items' hashes break ties."""
    pairs = scores.tocoo()
    queries, codes, totals = pairs.row.astype(np.int64), pairs.col, pairs.data
    if seen is not None:
        seen_queries, seen_ids = flat_values(seen, pa.string())
        seen_codes = pc.index_in(seen_ids, items).fill_null(-1).to_numpy()
        seen_pairs = pa.array((seen_queries * len(items) + seen_codes)[seen_codes >= 0])
        is_new = ~pc.is_in(queries * len(items) + codes, seen_pairs).to_numpy(zero_copy_only=False)
        queries, codes, totals = queries[is_new], codes[is_new], totals[is_new]
    best = best_within(queries, totals, id_hashes(items)[codes], top)
    return SearchResults(queries[best], ranks_within(queries[best]), items.take(codes[best]), totals[best])


def best_of_lists(
    queries: np.ndarray,
    items: pa.Array,
    scores: np.ndarray,
    top: int,
    rules: AppliedRules | None,
    is_filler: np.ndarray | None = None,
) -> SearchResults:
    """Order the scored pairs, and keep each query's pinned items and the best that the caps of `rules` leave."""
    keys = [id_hashes(items), -scores, *([] if is_filler is None else [is_filler])]
    if rules and rules.rules.pins:
        keys.append(np.where(rules.pinned_ranks > 0, rules.pinned_ranks, np.inf))
    order = np.lexsort([*keys, queries])
    order = order[scores[order] > -np.inf]
    if rules and (rules.groups or rules.rules.pins):
        lists = {query: CappedList(rules, top) for query in np.unique(queries).tolist()}
        for query, row, score in zip(queries[order].tolist(), order.tolist(), scores[order].tolist(), strict=True):
            lists[query].offer(row, score)
        return results_of_lists(list(lists.values()), np.array(list(lists), int), items)
    order = order[ranks_within(queries[order]) <= top]
    return SearchResults(queries[order], ranks_within(queries[order]), items.take(order), scores[order])
