"""Makes lists from a portfolio and a state. Spark's tasks, `stream` and the pyfunc all get their lists here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.features import History
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.groups import best_within, ranks_within
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import id_text
from rec_spark.members.kernels import best_positions
from rec_spark.members.member import ItemColumns, MemberSettings
from rec_spark.members.portfolio import (
    NETWORK,
    Portfolio,
    PortfolioManifest,
    Ranker,
    blend_of_one,
    leave_out,
    queries_per_batch,
    stored_portfolio,
)
from rec_spark.members.queries import Queries
from rec_spark.members.replay import BASKET, listed_events, replayed
from rec_spark.serving.items import FILE_NAME as CATALOGUE_FILE
from rec_spark.serving.items import Catalogue, SearchResults
from rec_spark.serving.list_requests import NO_BASKETS, NOT_BY_STATE, ListOptions
from rec_spark.serving.network_member import NetworkMember
from rec_spark.serving.reasons import with_reasons
from rec_spark.serving.recent_events import as_id_lists
from rec_spark.serving.rules import Offsets, apply_rules, walk_down
from rec_spark.serving.runtime import EVENTS, SEEN, Runtime
from rec_spark.serving.state_queries import given_events, queries_of
from rec_spark.state.counting import StateSettings, hashes_of
from rec_spark.state.live import POINTER, Follower, Past, Pointer
from rec_spark.state.state import Items, State
from rec_spark.tasks import task_for

_ROW = "_rec_spark_row"


@dataclass(frozen=True, eq=False)
class Assortment:
    """The items that one request can list, with all that is known of them."""

    state: State
    is_listable: np.ndarray
    item_columns: ItemColumns
    tables: KeyedStore | None
    """Where rules find their columns."""


class ListMaker:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        assert bundle.state is not None
        self.own_state = State.open(bundle.state)
        self.carried = KeyedStore(bundle.carried) if bundle.carried else None
        self._item_features = self.own_state.segments[0].item_features
        self._choices = store_keys(KeyedStore(bundle.choices), self.own_state.settings.item) if bundle.choices else None
        pointer = Pointer.read_if_present(storage.join(bundle.state, POINTER))
        self.follower = Follower(self.own_state, pointer.folder) if pointer else None
        self.manifest = manifest = portfolio_for_state(bundle, self.own_state.settings)
        ranker = manifest.lists
        has_network = ranker and any(each.type == NETWORK for each in ranker.members)
        self.network = NetworkMember(bundle, runtime) if has_network else None
        folder = bundle.selection or ""
        self._lists = Portfolio.load(ranker, folder, network=self.network) if ranker else None
        self._baskets = Portfolio.load(manifest.baskets, folder, of_baskets=True) if manifest.baskets else None
        self._assortment_of = lru_cache(maxsize=1)(self._new_assortment)
        self._with_pinned = lru_cache(maxsize=4)(self._with_pinned_items)
        self._item_columns_of = lru_cache(maxsize=1)(
            lambda tables: ItemColumns(self.item, [tables, self._item_features])
        )
        self._applied = lru_cache(maxsize=4)(
            lambda rules, assortment: apply_rules(rules, assortment.tables, self.item, assortment.state.items.ids)
        )

    @property
    def user(self) -> str:
        return self.manifest.state.user

    @property
    def item(self) -> str:
        return self.manifest.state.item

    @property
    def reads_past(self) -> bool:
        """Whether a user's own events change their list."""
        ranker = self.manifest.lists
        return not self.own_state.settings.repeats or bool(ranker and ranker.blend.members - {"trending", NETWORK})

    def assortment(self, past: Past | None = None) -> Assortment:
        """Return the newest past. A request reads it once, so all its lists are of one state."""
        return self._assortment_of(past or (self.follower.current() if self.follower else Past(self.own_state)))

    def lists(self, columns: Columns, options: ListOptions, assortment: Assortment | None = None) -> SearchResults:
        """Return each row's best items. For rows with a `BASKET`, they are those that go with it."""
        assortment = assortment or self.assortment()
        if options.rules and options.rules.pins and self._choices is None:
            assortment = self._with_pinned(assortment, options.rules.pins)

        def of_batch(batch: Columns) -> SearchResults:
            queries, is_eligible = self._queries(assortment, batch, keep_seen=options.keep_seen)
            results = self._best(assortment, self._scores(assortment, queries, is_eligible), batch, options)
            return self._explained(assortment, results, queries, is_eligible, options) if options.reasons else results

        return self._in_batches(assortment, columns, of_batch)

    def explained(self, columns: Columns, results: SearchResults, options: ListOptions) -> SearchResults:
        """Add the reasons to lists that the model's own search has made."""
        assortment, count = self.assortment(), count_rows(columns)

        def of_batch(batch: Columns) -> SearchResults:
            first = batch[_ROW][0].as_py()
            rows = np.flatnonzero((results.queries >= first) & (results.queries < first + count_rows(batch)))
            own = SearchResults(
                results.queries[rows] - first, results.ranks[rows], results.ids.take(rows), results.scores[rows]
            )
            return self._explained(
                assortment, own, *self._queries(assortment, batch, keep_seen=options.keep_seen), options
            )

        return self._in_batches(assortment, {**columns, _ROW: pa.array(np.arange(count))}, of_batch)

    def similar(self, columns: Columns, options: ListOptions, assortment: Assortment | None = None) -> SearchResults:
        assortment = self._with_items(assortment or self.assortment(), columns[self.item])
        # An item that has only content can be like another, though no user's list has it.
        is_listable = (
            assortment.is_listable if self._choices is not None else np.ones(len(assortment.is_listable), bool)
        )

        def of_batch(batch: Columns) -> SearchResults:
            positions = assortment.state.items.positions_of(batch[self.item])
            scores = self._portfolio(batch).similarities(assortment.state, positions, assortment.item_columns)
            return self._best(
                assortment, np.where(is_listable & (positions >= 0)[:, None], scores, -np.inf), batch, options
            )

        return self._in_batches(assortment, columns, of_batch)

    def scores(self, columns: Columns, assortment: Assortment | None = None) -> np.ndarray:
        """Return the score that each row's item has in its user's list. One that no list would have is scored too."""
        assortment = self._with_items(assortment or self.assortment(), columns[self.item])
        items = assortment.state.items.positions_of(columns[self.item])
        is_own_past = any(name in columns for name in (History.NAME, EVENTS))
        keys = np.arange(len(items)) if is_own_past else hashes_of(id_text(columns[self.user], self.user).fill_null(""))
        _, firsts, users = np.unique(keys, return_index=True, return_inverse=True)
        scores, size = np.full(len(items), np.nan), queries_per_batch(assortment.state)
        for start in range(0, len(firsts), size):
            batch = {name: values.take(firsts[start : start + size]) for name, values in columns.items()}
            queries, is_eligible = self._queries(assortment, batch, keep_seen=False)
            rows = np.flatnonzero((users >= start) & (users < start + size) & (items >= 0))
            at = users[rows] - start, items[rows]
            scores[rows] = self._scores(assortment, queries, is_eligible)[at]
            if not (is_listed := is_eligible[at]).all():
                scores[rows[~is_listed]] = self._scores(assortment, queries, np.ones_like(is_eligible))[at][~is_listed]
        return scores

    def audience(self, columns: Columns, ids: pa.Array, options: ListOptions) -> SearchResults:
        """Return the best of these users for each of `ids`. The results' queries are items, and their positions users.

        A score is the probability that the user takes the item in the next step: its share of the user's items, at the
        rate at which that user takes items.
        """
        assortment = self._with_items(self.assortment(), ids)
        asked = assortment.state.items.positions_of(ids)
        rules = apply_rules(options.rules, assortment.tables, self.item, ids) if options.rules else None
        best = torch.empty(len(asked), 0), torch.empty(len(asked), 0, dtype=torch.long)
        size = queries_per_batch(assortment.state)
        for start in range(0, count_rows(columns), size):
            batch = {name: values.slice(start, size) for name, values in columns.items()}
            queries, is_eligible = self._queries(assortment, batch, keep_seen=False)
            is_eligible[:, asked] |= ~assortment.is_listable[asked]
            rates = self.manifest.activity.log_rates(queries, self._scores(assortment, queries, is_eligible))[:, asked]
            if not options.keep_seen:
                rates[queries.matrix(queries.past, queries.past.kinds == 0)[:, asked].toarray() > 0] = -np.inf
            if rules:
                rates += np.stack([rules.offsets(batch, row) for row in range(queries.count)])
            users = torch.arange(start, start + queries.count).expand(len(asked), -1)
            merged = torch.cat([best[0], torch.from_numpy(rates.T.astype(np.float32))], 1)
            kept = merged.topk(min(options.top, merged.shape[1]))
            best = kept.values, torch.cat([best[1], users], 1).gather(1, kept.indices)
        items, places = np.nonzero(np.isfinite(best[0].numpy()))
        users_found, log_rates = best[1].numpy()[items, places], best[0].numpy()[items, places].astype(float)
        return SearchResults(
            items, places + 1, columns[self.user].take(users_found), -np.expm1(-np.exp(log_rates)), users_found
        )

    def replayed(self, columns: Columns, top: int) -> SearchResults:
        """Return the lists of a replay's queries, each from the state as it was before the query's step."""
        assortment, parts = self.assortment(), []
        rows = {**columns, _ROW: pa.array(np.arange(count_rows(columns)))}
        for queries, is_eligible in replayed(assortment.state, rows):
            results = top_of(self._scores(assortment, queries, is_eligible), top, assortment.state.items)
            parts.append(replace(results, queries=queries.columns[_ROW].to_numpy()[results.queries]))
        return SearchResults.joined(parts, [0] * len(parts))

    def _new_assortment(self, past: Past) -> Assortment:
        state, tables, ranker = past.state, past.tables or self.carried, self.manifest.lists
        extra = self._choices
        if ranker and ranker.new_items:
            known = store_keys(self._item_features, self.item)
            state = state.with_items(known)
            if extra is None and past.tables:
                # What a side table has gained since the model was registered is a new item, and not a dead one.
                current = store_keys(past.tables, self.item)
                extra = current.filter(pc.invert(pc.is_in(current, known)))
        is_listable = state.is_known
        if extra is not None:
            state = state.with_items(extra)
            is_listable = state.is_known & (self._choices is None)
            is_listable[state.items.positions_of(extra)] = True
        return Assortment(state, is_listable, self._item_columns_of(tables), tables)

    def _with_pinned_items(self, assortment: Assortment, pins: tuple[tuple[str, int], ...]) -> Assortment:
        """A pin can launch an item that a side table has, and that has no events yet."""
        pinned = assortment.state.items.spelled(pa.array([item for item, _ in pins]))
        described = pa.concat_arrays(
            [store_keys(store, self.item) for store in (assortment.tables, self._item_features)]
        )
        launched = pinned.filter(pc.is_in(pinned, described))
        extended = self._with_items(assortment, launched)
        is_listable = extended.is_listable.copy()
        is_listable[extended.state.items.positions_of(launched)] = True
        return replace(extended, is_listable=is_listable)

    def _with_items(self, assortment: Assortment, ids: pa.Array) -> Assortment:
        state = assortment.state.with_items(ids)
        if state is assortment.state:
            return assortment
        return replace(
            assortment,
            state=state,
            is_listable=np.pad(assortment.is_listable, (0, len(state.items) - len(assortment.is_listable))),
        )

    def _in_batches(
        self, assortment: Assortment, columns: Columns, answer: Callable[[Columns], SearchResults]
    ) -> SearchResults:
        size = queries_per_batch(assortment.state)
        starts = range(0, count_rows(columns), size)
        parts = [answer({name: values.slice(start, size) for name, values in columns.items()}) for start in starts]
        return SearchResults.joined(parts, starts)

    def _portfolio(self, columns: Columns) -> Portfolio:
        portfolio = self._baskets if BASKET in columns else self._lists
        if portfolio is None:
            raise RecSparkError(NO_BASKETS if BASKET in columns else NOT_BY_STATE)
        return portfolio

    def _scores(self, assortment: Assortment, queries: Queries, is_eligible: np.ndarray) -> np.ndarray:
        portfolio = self._portfolio({} if queries.basket is None else {BASKET: pa.nulls(0)})
        return portfolio.log_probabilities(queries, assortment.item_columns, is_eligible)

    def _explained(
        self,
        assortment: Assortment,
        results: SearchResults,
        queries: Queries,
        is_eligible: np.ndarray,
        options: ListOptions,
    ) -> SearchResults:
        pinned = [item for item, _ in options.rules.pins] if options.rules else []
        return with_reasons(
            results, queries, is_eligible, partial(self._scores, assortment), pinned=pinned, top=options.top
        )

    def _queries(self, assortment: Assortment, columns: Columns, *, keep_seen: bool) -> tuple[Queries, np.ndarray]:
        """Return the rows as queries, and the mask of the items that each may get."""
        state, kinds = assortment.state, self.manifest.state.kinds
        queries = queries_of(state, kinds, columns, network_as_of=self.own_state.clock)
        is_eligible = np.tile(assortment.is_listable, (queries.count, 1))
        leave_out(is_eligible, queries, repeats=keep_seen or self.own_state.settings.repeats)
        left_out = [listed_events(state, as_id_lists(columns[SEEN], SEEN))] if SEEN in columns else []
        if EVENTS in columns and not keep_seen:
            events = given_events(state, kinds, columns, EVENTS)
            left_out.append(events.take(np.flatnonzero(events.kinds == 0)))
        for events in left_out:
            is_eligible[events.rows, events.items] = False
        return queries, is_eligible

    def _best(
        self, assortment: Assortment, scores: np.ndarray, columns: Columns, options: ListOptions
    ) -> SearchResults:
        items = assortment.state.items
        if options.rules is None:
            return top_of(scores, options.top, items)

        def search(rows: np.ndarray, depth: int, offsets: Offsets) -> SearchResults:
            return top_of(scores[rows] + np.stack([offsets(index) for index in range(len(rows))]), depth, items)

        return walk_down(search, self._applied(options.rules, assortment), columns, len(scores), options.top, items.ids)


def portfolio_for_state(bundle: Bundle, settings: StateSettings) -> PortfolioManifest:
    """Return a model's portfolio. A retriever with no label that has none is the only member of one."""
    manifest = stored_portfolio(bundle) or PortfolioManifest(state=settings, item_type="string")
    if (
        manifest.lists
        or not bundle.items
        or task_for(Weights.read(storage.join(bundle.weights, MANIFEST)).model["loss"]).has_label
    ):
        return manifest
    network, trending = MemberSettings(type=NETWORK), MemberSettings(type="trending")
    changes = {
        "lists": Ranker(members=(trending, network), blend=blend_of_one(network, trending)),
        "item_type": Catalogue.read(storage.join(bundle.items, CATALOGUE_FILE)).id_type,
    }
    return manifest.model_copy(update=changes)


def top_of(scores: np.ndarray, top: int, items: Items) -> SearchResults:
    """Return each row's best items. Their hashes break ties, so the order does not depend on their positions."""
    lowest = np.take_along_axis(scores, best_positions(scores, top)[:, -1:], 1)
    rows, positions = np.nonzero(scores >= np.maximum(lowest, np.finfo(np.float32).min))
    values = scores[rows, positions].astype(np.float64)
    best = best_within(rows, values, items.hashes[positions], top)
    return SearchResults(
        rows[best], ranks_within(rows[best]), items.ids.take(positions[best]), values[best], positions[best]
    )


def store_keys(store: KeyedStore | None, item: str) -> pa.Array:
    """Return the ids in a store's tables of items."""
    tables = [table for table in store.tables if table.key == (item,)] if store else []
    keys = [store.rows_of(table, part)["key"] for table in tables for part in table.parts] if store else []
    return pa.concat_arrays([pa.array([], pa.string()), *keys])
