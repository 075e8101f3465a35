"""Business rules: which items a query may get, and how many of one group."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.fitted import Columns
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import id_text
from rec_spark.serving.rule_values import Values

if TYPE_CHECKING:
    from rec_spark.serving.conditions import Condition

MaxPer = str | Iterable[str] | Mapping[str, int] | None
IS_LISTED = "_rec_spark_is_listed"
"""An item's column that says whether `--candidates` has it."""
_MAX_CAPS = 8


def query_column(name: str) -> str:
    """Name the column that holds `query.<name>`, apart from a feature of the same name, which may be the item's."""
    return f"_rec_spark_query_{name}"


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

    @classmethod
    def of(cls, where: str | None, max_per: MaxPer) -> "Rules | None":
        """Check the rules as users write them. `max_per` is a mapping, or `COLUMN=N` with commas between several."""
        if isinstance(max_per, Mapping):
            caps = [(name, str(count)) for name, count in max_per.items()]
        else:
            texts = [max_per] if isinstance(max_per, str) else list(max_per or ())
            caps = [each.rpartition("=")[::2] for text in texts for each in text.split(",") if each.strip()]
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
        )
        rules.columns("item")
        return rules if rules != cls() else None

    def columns(self, side: str) -> list[str]:
        names = [name for name, _ in self.max_per] if side == "item" else []
        if self.only_listed and side == "item":
            names.append(IS_LISTED)
        if self.where:
            names += _condition(self.where).columns[side]
        return list(dict.fromkeys(names))


class AppliedRules:
    """Rules with the columns of some items, M of them."""

    def __init__(self, rules: Rules, items: Columns, item_count: int, *, time_zone: str = "UTC") -> None:
        self.rules = rules
        self._query_names = query_names = rules.columns("query")
        values = {("item", name): Values(items[name], f"item.{name}") for name in rules.columns("item")}
        is_listed = ~values["item", IS_LISTED].is_null if rules.only_listed else np.ones(item_count, bool)
        self.groups = [
            id_text(values["item", name].ids, name).dictionary_encode().indices.fill_null(-1).to_numpy()
            for name, _ in rules.max_per
        ]
        """For each cap, every item's group, [M]. An item with no value has -1, and is not capped."""

        # These refer to no `self`. In a cycle, the columns and the masks would stay until a full garbage collection.
        def holds(query_values: Sequence[pa.Array]) -> np.ndarray:
            if not rules.where or not item_count:
                return is_listed
            of_query = {
                ("query", name): Values(each, f"query.{name}")
                for name, each in zip(query_names, query_values, strict=True)
            }
            return _condition(rules.where).holds(values | of_query, time_zone) & is_listed

        self._holds = holds
        self._mask_for = lru_cache(maxsize=16)(lambda *each: holds([pa.array([value]) for value in each]))

    def allowed(self, queries: Columns, index: int) -> np.ndarray:
        """Return which items one of the queries may get, [M]."""
        values = [queries[query_column(name)][index].as_py() for name in self._query_names]
        return self._mask_for(*(tuple(value) if isinstance(value, list) else value for value in values))

    def allowed_pairs(self, queries: Columns, indices: np.ndarray) -> np.ndarray:
        """Return whether each item may go to the query that `indices` [M] pairs it with."""
        return self._holds([queries[query_column(name)].take(indices) for name in self._query_names])


class CappedList:
    """One query's list, which takes items in order while their groups have room."""

    def __init__(self, rules: AppliedRules, top: int) -> None:
        self._caps = [
            (groups, cap, Counter[int]()) for groups, (_, cap) in zip(rules.groups, rules.rules.max_per, strict=True)
        ]
        self._top = top
        self.items: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self.items) == self._top

    def offer(self, item: int) -> bool:
        """Take the item, which is an index into the rules' items, if there is room."""
        if self.is_full or any(groups[item] >= 0 and counts[groups[item]] >= cap for groups, cap, counts in self._caps):
            return False
        for groups, _, counts in self._caps:
            counts[groups[item]] += 1
        self.items.append(item)
        return True

    def without_refused(self, allowed: np.ndarray) -> np.ndarray:
        """Return the mask [M] without the items that the list has, and those of its full groups."""
        if not self.items:
            return allowed
        allowed = allowed.copy()
        allowed[self.items] = False
        for groups, cap, counts in self._caps:
            allowed &= ~np.isin(groups, [group for group, count in counts.items() if group >= 0 and count >= cap])
        return allowed


def carried_columns(side: str, names: Sequence[str], store: KeyedStore | None, given: Columns) -> dict[str, pa.Array]:
    """Return the columns that rules name on one side, from those `given` or else from the store."""
    available = [*given, *(store.reachable_from(given) if store else ())]
    advice = "" if store else " For those of the side tables, set `serving.carry: [joins]`."
    resolved = {name: resolve(side, name, available, advice=advice) for name in names}
    columns = store.joined_to(given, resolved.values()) if store else given
    return {name: columns[each] for name, each in resolved.items()}


def apply_rules(rules: Rules, store: KeyedStore | None, item: str, ids: pa.Array) -> AppliedRules:
    columns = carried_columns("item", rules.columns("item"), store, {item: ids})
    return AppliedRules(rules, columns, len(ids), time_zone=store.time_zone if store else "UTC")
