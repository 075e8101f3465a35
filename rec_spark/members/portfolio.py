"""A portfolio: the members that a model holds, and the blends by which it ranks.

Shapes use B for the queries, and M for the items.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.members.activity import Activity
from rec_spark.members.als import Als
from rec_spark.members.blend import Blend, query_signals
from rec_spark.members.content import Content
from rec_spark.members.counted import BoughtTogether, Neighbours, Repeats, Trending
from rec_spark.members.ease import Ease
from rec_spark.members.kernels import log_sum_exp
from rec_spark.members.member import ItemColumns, Member, MemberSettings, Signals
from rec_spark.members.queries import Queries
from rec_spark.members.successors import AfterLastItem
from rec_spark.records import Document, Record
from rec_spark.state.counting import StateSettings
from rec_spark.state.state import State, trend_shares

PORTFOLIO_FILE = "portfolio.json"
NETWORK = "network"
MEMBER_CLASSES: dict[str, type[Member]] = {
    "trending": Trending,
    "repeats": Repeats,
    "neighbours": Neighbours,
    "bought_together": BoughtTogether,
    "content": Content,
    "ease": Ease,
    "after_last_item": AfterLastItem,
    "als": Als,
}
SIMILARITY_ORDER = (NETWORK, "als", "content", "ease", "neighbours")
"""Those that relate items by who takes them or by what they are, and so find substitutes, come first."""
TIE_BREAK = 1e-3
"""Alone, a member has the trend to break its ties, and to rank for a query that it knows nothing of."""
# A batch has about this many pairs of a query and an item.
_CELLS_PER_BATCH = 2**21


class Ranker(Record):
    """The members and the blends that answer one kind of question."""

    members: tuple[MemberSettings, ...]
    blend: Blend
    new_items: Blend | None = None
    """The blend for the items that have no events."""
    no_past: Blend | None = None
    """The blend for the queries that have no events. A blend may count popularity against an item, to offset members
    that already include it, and would then give those queries the least popular items."""


class PortfolioManifest(Document):
    state: StateSettings
    item_type: str
    """The Spark SQL type of the item ids."""
    lists: Ranker | None = None
    """None if a network or two stages make the lists, and the portfolio only completes baskets."""
    baskets: Ranker | None = None
    activity: Activity = Activity()


def stored_portfolio(bundle: Bundle) -> PortfolioManifest | None:
    return (
        PortfolioManifest.read_if_present(storage.join(bundle.selection, PORTFOLIO_FILE)) if bundle.selection else None
    )


def default_settings(member_type: str, half_life: int | None = None) -> MemberSettings:
    return MemberSettings(type=member_type, half_life=half_life, penalty=MEMBER_CLASSES[member_type].PENALTY)


def blend_of_one(member: MemberSettings, trending: MemberSettings) -> Blend:
    weights = {f"trending.{trending.signal}": TIE_BREAK} if member.type != "trending" else {}
    weights = {f"{member.type}.{member.signal}": 1.0} | weights
    return Blend(signals=tuple(weights), weights=tuple(weights.values()))


def member_folder(folder: str, member_type: str, *, of_baskets: bool = False) -> str:
    return storage.join(folder, f"{'baskets' if of_baskets else 'lists'}-{member_type}")


def queries_per_batch(state: State) -> int:
    return max(_CELLS_PER_BATCH // max(len(state.items), 1), 1)


def eligible_items(queries: Queries, *, repeats: bool) -> np.ndarray:
    """Return [B, M]: the items that have events, but for those of the basket, or those that a query has had."""
    is_eligible = np.tile(queries.state.is_known, (queries.count, 1))
    leave_out(is_eligible, queries, repeats=repeats)
    return is_eligible


def leave_out(is_eligible: np.ndarray, queries: Queries, *, repeats: bool) -> None:
    if queries.basket is not None:
        is_eligible[queries.basket.rows, queries.basket.items] = False
    if not repeats:
        had = queries.past.take(np.flatnonzero(queries.past.kinds == 0))
        is_eligible[had.rows, had.items] = False


def signals_of(
    members: Mapping[str, Member], queries: Queries, item_columns: ItemColumns, *, as_new: bool = False
) -> Signals:
    signals = query_signals(queries)
    for member_type, member in members.items():
        own = (member.signals_as_new if as_new else member.signals)(queries, item_columns)
        signals |= {f"{member_type}.{name}": values for name, values in own.items()}
    return signals


@dataclass(frozen=True, eq=False)
class Portfolio:
    """A ranker with its members loaded."""

    ranker: Ranker
    members: Mapping[str, Member]

    @classmethod
    def load(
        cls, ranker: Ranker, folder: str, *, network: Member | None = None, of_baskets: bool = False
    ) -> "Portfolio":
        members = {NETWORK: network} if network else {}
        for each in (each for each in ranker.members if each.type != NETWORK):
            members[each.type] = MEMBER_CLASSES[each.type](
                each, member_folder(folder, each.type, of_baskets=of_baskets)
            )
        return cls(ranker, members)

    def log_probabilities(self, queries: Queries, item_columns: ItemColumns, is_eligible: np.ndarray) -> np.ndarray:
        """Return [B, M]: how likely each eligible item is to be a query's next, and -inf for the others."""
        blend, for_new, is_known = self.ranker.blend, self.ranker.new_items, queries.state.is_known
        if not is_eligible[:, ~is_known].any() or (
            for_new is None and blend.members <= {NETWORK, "trending"} and not blend.hidden
        ):
            return self._normalized(blend, queries, item_columns, is_eligible, as_new=False)
        if for_new is None:
            # The blend has never met an item with no events, so such an item comes last.
            scores = self._normalized(blend, queries, item_columns, is_eligible & is_known, as_new=False)
            lowest = scores.min(axis=1, keepdims=True, where=np.isfinite(scores), initial=0)
            return np.where(is_eligible & ~is_known, lowest - 1, scores)
        scores = self._normalized(for_new, queries, item_columns, is_eligible, as_new=True)
        if is_eligible[:, is_known].any():
            warm = self._normalized(blend, queries, item_columns, is_eligible & is_known, as_new=False)
            scores[:, is_known] = warm[:, is_known]
        return scores

    def similarities(self, state: State, positions: np.ndarray, item_columns: ItemColumns) -> np.ndarray:
        """Each item's row is from the first member that can place it. Items with no likeness follow by popularity."""
        members = [self.members[name] for name in SIMILARITY_ORDER if name in self.members]
        if not members:
            raise RecSparkError(
                f"`similar` needs a model that relates items, and this has only {listing(self.members)}."
            )
        scores = np.full((len(positions), len(state.items)), -np.inf)
        for member in members:
            if len(rows := np.flatnonzero(~np.isfinite(scores).any(axis=1))):
                scores[rows] = member.similarities(state, positions[rows], item_columns)
                scores[rows, positions[rows]] = -np.inf
        is_related, shares = np.isfinite(scores), trend_shares(state, state.settings.kinds.worths, None)
        last = scores.min(axis=1, keepdims=True, where=is_related, initial=0) + TIE_BREAK * np.log(shares)
        scores = np.where(~is_related & is_related.any(axis=1, keepdims=True) & state.is_known, last, scores)
        scores[np.arange(len(positions)), positions] = -np.inf
        return scores

    def _normalized(
        self,
        blend: Blend,
        queries: Queries,
        item_columns: ItemColumns,
        is_eligible: np.ndarray,
        *,
        as_new: bool,
    ) -> np.ndarray:
        used = {name: member for name, member in self.members.items() if name in blend.members}
        signals = signals_of(used, queries, item_columns, as_new=as_new)
        logits = blend.logits(signals, is_eligible)
        if self.ranker.no_past and not as_new and (rows := ~queries.has_seeds).any():
            logits[rows] = self.ranker.no_past.logits(signals, is_eligible)[rows]
        return np.subtract(logits, log_sum_exp(logits), out=logits)
