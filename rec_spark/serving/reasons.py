"""Why each item is in a list. A reason is found by asking the model again without something, so it is true of it."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from rec_spark.config.features import History
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import flat_values, is_list, lists_of
from rec_spark.members.portfolio import queries_per_batch
from rec_spark.members.queries import Queries, UserEvents
from rec_spark.serving.items import SearchResults

PINNED, BOUGHT_BEFORE, TRENDING, LIKE, PROFILE = "pinned", "bought_before", "trending", "like", "profile"
# Each of this many of a query's latest items is taken away in turn, and so is each listed item that it has had.
_ITEMS_TRIED = 40
# A smaller change of a log probability is no reason.
_LEAST_EFFECT = 1e-3

Scores = Callable[[Queries, np.ndarray], np.ndarray]
"""Gives [B, M] for some queries and the mask of their eligible items."""


def with_reasons(
    results: SearchResults,
    queries: Queries,
    is_eligible: np.ndarray,
    scores_of: Scores,
    *,
    pinned: Collection[str],
    top: int,
) -> SearchResults:
    state = queries.state
    positions = state.items.positions_of(results.ids)
    no_user = {state.settings.user: pa.nulls(1, pa.string())}
    no_basket = None if queries.basket is None else UserEvents.none()
    anonymous = Queries(state, queries.kinds, 1, UserEvents.none(), no_user, no_basket)
    anyones = scores_of(anonymous, state.is_known[None])[0]
    reasons, named = np.full(len(positions), PROFILE, object), np.full(len(positions), -1)
    for query in np.unique(results.queries[positions >= 0]).tolist():
        rows = np.flatnonzero((results.queries == query) & (positions >= 0))
        listed, one = positions[rows], queries.take(np.array([query]))
        own = one.seeds.items[::-1]
        tried = np.union1d(pd.unique(own)[:_ITEMS_TRIED], np.intersect1d(own, listed))
        # It is trending if someone with no past would be shown it too.
        lowest = np.sort(anyones[is_eligible[query]])[-top:].min(initial=np.inf)
        reasons[rows[anyones[listed] >= lowest]] = TRENDING
        if not len(tried):
            continue
        variants = _without_each(one, np.append(-1, tried))
        batches = np.array_split(np.arange(variants.count), math.ceil(variants.count / queries_per_batch(state)))
        masks = [np.tile(is_eligible[query], (len(each), 1)) for each in batches]
        scores = np.concatenate(
            [scores_of(variants.take(each), mask)[:, listed] for each, mask in zip(batches, masks, strict=True)]
        )
        with np.errstate(invalid="ignore"):
            drops = np.nan_to_num(scores[0] - scores[1:])
        causes, has_cause = tried[drops.argmax(axis=0)], drops.max(axis=0) > _LEAST_EFFECT
        is_own = has_cause & (causes == listed)
        is_like = has_cause & ~is_own & (reasons[rows] != TRENDING)
        is_target = np.isin(listed, one.seeds.items[one.seeds.kinds == 0])
        reasons[rows[is_own]] = np.where(is_target[is_own], BOUGHT_BEFORE, LIKE)
        reasons[rows[is_like]] = LIKE
        named[rows[is_own | is_like]] = causes[is_own | is_like]
    is_pinned = np.isin(positions, state.items.positions_of(pa.array(list(pinned), pa.string()))) & (positions >= 0)
    reasons[is_pinned], named[is_pinned] = PINNED, -1
    items = state.items.ids.take(pa.array(named, mask=named < 0))
    return replace(results, reasons=pa.array(reasons, pa.string()), reason_items=items)


def _without_each(query: Queries, items: np.ndarray) -> Queries:
    """Return a copy of one query for each of some items, without its events on that item."""
    copies = query.take(np.zeros(len(items), int))

    def without(events: UserEvents) -> UserEvents:
        return events.take(np.flatnonzero(events.items != items[events.rows]))

    columns = dict(copies.columns)
    # A network's history has lists that belong together, event for event.
    history = [name for name in columns if name == History.NAME or name.startswith(History.name_for(""))]
    for item_column, names in ((History.NAME, history), (NEW_EVENTS, [NEW_EVENTS, *columns.keys() & {EVENT_KINDS}])):
        if item_column in columns and is_list(columns[item_column].type):
            rows, ids = flat_values(columns[item_column], pa.string())
            kept = np.flatnonzero((query.state.items.positions_of(ids) != items[rows]) | (items[rows] < 0))
            for name in (
                name for name in names if is_list(columns[name].type) and len(columns[name].flatten()) == len(rows)
            ):
                columns[name] = lists_of(rows[kept], columns[name].flatten().take(kept), len(items))
    if copies.basket is not None:
        return replace(copies, basket=without(copies.basket), columns=columns)
    return replace(copies, past=without(copies.past), columns=columns)
