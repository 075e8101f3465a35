"""Business rules: which items a query may get, how many of one group, and which are boosted or pinned."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.fitted import Columns
from rec_spark.features.groups import ranks_within
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import canonical, id_text
from rec_spark.serving.items import SearchResults
from rec_spark.serving.rule_values import Values

if TYPE_CHECKING:
    from rec_spark.serving.conditions import Condition

MaxPer = str | Iterable[str] | Mapping[str, int] | None
Boosts = str | Iterable[str] | Mapping[str, float] | None
Pins = str | Iterable[str] | Mapping[Any, int] | None
Offsets = Callable[[int], np.ndarray]
"""Gives, by a query's index, what is added to each item's logit, [M]. It is -inf for an item that is not allowed."""
IS_LISTED = "_rec_spark_is_listed"
"""An item's column that says whether `--candidates` has it."""
_MAX_CAPS = 8
_MAX_BOOSTS = 16
_MAX_PINS = 100
# A semicolon parts two boosts if it follows a factor, and is outside quotes.
_BETWEEN_BOOSTS = re.compile(r"(?<=[\d.])\s*;(?=(?:[^']*'[^']*')*[^']*$)")


def query_column(name: str) -> str:
    """Name the column that holds `query.<name>`, apart from a feature of the same name, which may be the item's."""
    return f"_rec_spark_query_{name}"


def is_query_column(name: str) -> bool:
    return name.startswith(query_column(""))


def resolve(side: str, name: str, available: Sequence[str], *, advice: str = "") -> str:
    """Return the column that a rule means, in whatever letter case it is written."""
    matches = [each for each in available if each == name] or [
        each for each in available if each.casefold() == name.casefold()
    ]
    if not matches or (name.startswith("_rec_spark") and name != IS_LISTED):
        shown = [each for each in available if not each.startswith("_rec_spark")]
        raise RecSparkError(
            f"A rule names {side}.{name[:100]}, but the {side}'s columns are {listing(shown)}."
            f"{suggestion(name, shown)}{advice}"
        )
    return matches[0]


def _condition(text: str) -> "Condition":
    # The parser takes a while to import, and most requests have no condition.
    from rec_spark.serving.conditions import parse_condition

    return parse_condition(text)


@dataclass(frozen=True)
class Rules:
    where: str | None = None
    max_per: tuple[tuple[str, int], ...] = ()
    only_listed: bool = False
    boosts: tuple[tuple[str, float], ...] = ()
    pins: tuple[tuple[str, int], ...] = ()
    """Each item with its rank, in the order of the ranks."""

    @classmethod
    def of(
        cls, where: str | None, max_per: MaxPer, boosts: Boosts = None, pins: Pins = None, *, top: int | None = None
    ) -> "Rules | None":
        """Check the rules as users write them: as mappings, or as `COLUMN=N`, `CONDITION=FACTOR` and `ITEM=RANK`."""
        caps = _assignments(max_per, lambda text: text.split(","))
        for name, count in caps:
            if not name.strip() or not count.strip().isdecimal() or len(count) > 9 or not int(count):
                raise RecSparkError(
                    f"max-per takes COLUMN=N with N at least 1, such as brand=2, "
                    f"and not {f'{name}={count}'.lstrip('=')[:100]!r}."
                )
        if len(caps) > _MAX_CAPS:
            raise RecSparkError(f"max-per names {len(caps)} columns, and the limit is {_MAX_CAPS}.")
        rules = cls(
            (where or "").strip() or None,
            tuple((name.strip().removeprefix("item."), int(count)) for name, count in caps),
            boosts=_checked_boosts(boosts),
            pins=_checked_pins(pins, top),
        )
        rules.columns("item")
        return rules if rules != cls() else None

    def columns(self, side: str) -> list[str]:
        names = [name for name, _ in self.max_per] if side == "item" else []
        if self.only_listed and side == "item":
            names.append(IS_LISTED)
        for text in filter(None, [self.where, *(condition for condition, _ in self.boosts)]):
            names += _condition(text).columns[side]
        return list(dict.fromkeys(names))


def _assignments(given: Any, split: Callable[[str], list[str]]) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(str(name), str(value)) for name, value in given.items()]
    texts = [given] if isinstance(given, str) else list(given or ())
    return [each.rpartition("=")[::2] for text in texts for each in split(text) if each.strip()]


def _checked_boosts(given: Boosts) -> tuple[tuple[str, float], ...]:
    boosts = []
    for condition, text in _assignments(given, _BETWEEN_BOOSTS.split):
        try:
            factor = float(text)
        except ValueError:
            factor = math.nan
        if not condition.strip() or condition.endswith(tuple("<>!=")) or not 1e-9 <= factor <= 1e9:
            raise RecSparkError(
                'A boost is CONDITION=FACTOR with a factor above 0, such as "item.margin > 0.3=2", '
                f"and not {f'{condition}={text}'.lstrip('=')[:100]!r}."
            )
        boosts.append((condition.strip(), factor))
    if len(boosts) > _MAX_BOOSTS:
        raise RecSparkError(f"There are {len(boosts)} boosts, and the limit is {_MAX_BOOSTS}.")
    return tuple(boosts)


def _checked_pins(given: Pins, top: int | None) -> tuple[tuple[str, int], ...]:
    def split(text: str) -> list[str]:
        return re.findall(r"(.+?=\s*\d+\s*)(?:,|$)", text) if re.search(r"=\s*\d+\s*$", text) else [text]

    pins = []
    for item, rank in _assignments(given, split):
        if not item.strip() or not rank.strip().isdecimal() or len(rank) > 9 or not 1 <= int(rank) <= (top or math.inf):
            raise RecSparkError(
                f"A pin is ITEM=RANK with a rank from 1 to the list's length, "
                f"and not {f'{item}={rank}'.lstrip('=')[:100]!r}."
            )
        pins.append((item.strip(), int(rank)))
    if len(pins) > _MAX_PINS or any(len(set(each)) < len(pins) for each in zip(*pins, strict=True)):
        raise RecSparkError(f"Each pin needs an item and a rank of its own, and there can be {_MAX_PINS} at most.")
    return tuple(sorted(pins, key=lambda pin: pin[1]))


class AppliedRules:
    """Rules with the columns of some items, M of them."""

    def __init__(self, rules: Rules, items: Columns, ids: pa.Array, *, time_zone: str = "UTC") -> None:
        self.rules = rules
        self._query_names = query_names = rules.columns("query")
        values = {("item", name): Values(items[name], f"item.{name}") for name in rules.columns("item")}
        is_listed = ~values["item", IS_LISTED].is_null if rules.only_listed else np.ones(len(ids), bool)
        self.groups = [
            id_text(values["item", name].ids, name).dictionary_encode().indices.fill_null(-1).to_numpy()
            for name, _ in rules.max_per
        ]
        """For each cap, every item's group, [M]. An item with no value has -1, and is not capped."""
        self.pinned_ranks = np.zeros(len(ids), int)
        """The rank to which each item is pinned, or 0."""
        if rules.pins:
            pinned, ranks = zip(*rules.pins, strict=True)
            found = pc.index_in(canonical(id_text(ids, "An item")), canonical(pa.array(pinned)))
            self.pinned_ranks = np.append(ranks, 0)[found.fill_null(-1).to_numpy()]

        # These refer to no `self`. In a cycle, the columns and the masks would stay until a full garbage collection.
        def offsets_for(query_values: Sequence[pa.Array]) -> np.ndarray:
            of_query = {
                ("query", name): Values(each, f"query.{name}")
                for name, each in zip(query_names, query_values, strict=True)
            }
            offsets = np.where(is_listed, np.float32(0), np.float32(-np.inf))
            if rules.where and len(offsets):
                offsets = np.where(_condition(rules.where).holds(values | of_query, time_zone), offsets, -np.inf)
            for text, factor in rules.boosts if len(offsets) else ():
                offsets = offsets + np.float32(math.log(factor)) * _condition(text).holds(values | of_query, time_zone)
            return offsets

        self._offsets_for = offsets_for
        self._kept_offsets = lru_cache(maxsize=16)(lambda *each: offsets_for([pa.array([value]) for value in each]))

    def offsets(self, queries: Columns, index: int) -> np.ndarray:
        """Return the `Offsets` of one of the queries."""
        values = [queries[query_column(name)][index].as_py() for name in self._query_names]
        return self._kept_offsets(*(tuple(value) if isinstance(value, list) else value for value in values))

    def offsets_of_pairs(self, queries: Columns, indices: np.ndarray) -> np.ndarray:
        """Return each item's offset for the query that `indices` [M] pairs it with."""
        return self._offsets_for([queries[query_column(name)].take(indices) for name in self._query_names])

    def allowed_pairs(self, queries: Columns, indices: np.ndarray) -> np.ndarray:
        return np.isfinite(self.offsets_of_pairs(queries, indices))

    def require_pinned_items(self) -> None:
        if unknown := [item for item, rank in self.rules.pins if rank not in self.pinned_ranks]:
            raise RecSparkError(f"A pin names {listing(unknown, most=5)}, which the items that can be listed lack.")


class CappedList:
    """One query's list, which takes items in order while their groups have room. Pinned items must be offered first."""

    def __init__(self, rules: AppliedRules, top: int) -> None:
        self._caps = [
            (groups, cap, Counter[int]()) for groups, (_, cap) in zip(rules.groups, rules.rules.max_per, strict=True)
        ]
        self._top, self._pinned_ranks = top, rules.pinned_ranks
        self._scores: dict[int, float] = {}

    @property
    def is_full(self) -> bool:
        return len(self._scores) == self._top

    def offer(self, item: int, score: float) -> None:
        """Take the item, which is an index into the rules' items, if there is room."""
        if self.is_full or any(groups[item] >= 0 and counts[groups[item]] >= cap for groups, cap, counts in self._caps):
            return
        for groups, _, counts in self._caps:
            counts[groups[item]] += 1
        self._scores[item] = score

    def placed(self) -> list[tuple[int, float]]:
        """Return the items with their scores. A pinned one is at its rank, or at the end of a shorter list."""
        entries = [entry for entry in self._scores.items() if not self._pinned_ranks[entry[0]]]
        for entry in (entry for entry in self._scores.items() if self._pinned_ranks[entry[0]]):
            entries.insert(self._pinned_ranks[entry[0]] - 1, entry)
        return entries

    def without_refused(self, offsets: np.ndarray) -> np.ndarray:
        """Return the offsets [M] with -inf for the items that the list has, and for those of its full groups."""
        if not self._scores:
            return offsets
        offsets = offsets.copy()
        offsets[list(self._scores)] = -np.inf
        for groups, cap, counts in self._caps:
            offsets[
                np.isin(groups, [group for group, count in counts.items() if group >= 0 and count >= cap])
            ] = -np.inf
        return offsets


Search = Callable[[np.ndarray, int, Offsets], SearchResults]
"""Finds, for the queries with some indices, so many of the best items. It numbers those queries from 0."""


def walk_down(
    search: Search, rules: AppliedRules, queries: Columns, count: int, top: int, ids: pa.Array
) -> SearchResults:
    """Return the lists that a walk down each query's full, boosted ranking would give, after its pinned items.

    With caps, each round searches again without the groups that a list has filled.
    """
    pending = np.arange(count)
    if not (rules.groups or rules.rules.pins):
        return search(pending, top, partial(rules.offsets, queries))
    rules.require_pinned_items()
    lists, depth = [CappedList(rules, top) for _ in range(count)], 3 * top if rules.groups else top

    def offer(results: SearchResults, order: np.ndarray | slice) -> None:
        found = (pending[results.queries], results.positions, results.scores)
        for query, position, score in zip(*(each[order].tolist() for each in found), strict=True):
            lists[query].offer(position, score)

    def only_pinned(index: int) -> np.ndarray:
        return np.where(rules.pinned_ranks > 0, rules.offsets(queries, index), -np.inf)

    def still_allowed(index: int) -> np.ndarray:
        return lists[pending[index]].without_refused(rules.offsets(queries, pending[index]))

    if rules.rules.pins:
        pinned = search(pending, len(rules.rules.pins), only_pinned)
        offer(pinned, np.argsort(rules.pinned_ranks[pinned.positions], kind="stable"))
    while len(pending):
        results = search(pending, depth, still_allowed)
        offer(results, slice(None))
        has_more = np.bincount(results.queries, minlength=len(pending)) == depth
        pending = pending[has_more & ~np.array([lists[query].is_full for query in pending])]
    return results_of_lists(lists, np.arange(count), ids)


def results_of_lists(lists: Sequence[CappedList], queries: np.ndarray, ids: pa.Array) -> SearchResults:
    entries = [each.placed() for each in lists]
    rows = np.repeat(queries, [len(each) for each in entries])
    positions = np.array([position for each in entries for position, _ in each], int)
    scores = np.array([score for each in entries for _, score in each])
    return SearchResults(rows, ranks_within(rows), ids.take(positions), scores, positions)


def carried_columns(side: str, names: Sequence[str], store: KeyedStore | None, given: Columns) -> dict[str, pa.Array]:
    """Return the columns that rules name on one side, from those `given` or else from the store."""
    available = [*given, *(store.reachable_from(given) if store else ())]
    advice = "" if store else " For those of the side tables, set `serving.carry: [joins]`."
    resolved = {name: resolve(side, name, available, advice=advice) for name in names}
    columns = store.joined_to(given, resolved.values()) if store else given
    return {name: columns[each] for name, each in resolved.items()}


def apply_rules(rules: Rules, store: KeyedStore | None, item: str, ids: pa.Array) -> AppliedRules:
    columns = carried_columns("item", rules.columns("item"), store, {item: ids})
    return AppliedRules(rules, columns, ids, time_zone=store.time_zone if store else "UTC")
