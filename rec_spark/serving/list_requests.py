"""One request for lists. `recommend`, `complete`, `similar`, `audience` and the pyfunc's params all become this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.lists import lists_of
from rec_spark.serving.items import SearchResults
from rec_spark.serving.rules import Rules, carried_columns, query_column
from rec_spark.serving.runtime import check_top

NO_BASKETS = (
    "The model has not learned to complete baskets. Name the column of the orders in data.basket, and train it."
)
NOT_BY_STATE = (
    "This needs a model whose lists follow from the users' events, such as `auto` or a retriever with no label."
)
MAX_RESULTS = 10_000_000
LIST_PARAMS: dict[str, int | str | bool] = {
    "top": 0,
    "where": "",
    "max_per": "",
    "boost": "",
    "pin": "",
    "scores": False,
    "reasons": False,
    "similar": False,
}


@dataclass(frozen=True)
class ListOptions:
    """What a request asks of its lists. Its rows say for whom, and may bring `seen`, `events` and a `basket`."""

    top: int = 10
    rules: Rules | None = None
    keep_seen: bool = False
    reasons: bool = False

    def __post_init__(self) -> None:
        check_top(self.top)


def options_of(params: Mapping[str, Any], *, refuses_scores: bool = True) -> ListOptions | None:
    """Return None if the pyfunc's params ask for each row's score, and not for lists."""
    top = params.get("top")
    rules = Rules.of(params.get("where"), params.get("max_per"), params.get("boost"), params.get("pin"), top=top)
    if top:
        if params.get("similar") and params.get("reasons"):
            raise RecSparkError("`similar` takes no `reasons`.")
        return ListOptions(top, rules, reasons=bool(params.get("reasons")))
    if rules or params.get("similar") or params.get("reasons"):
        raise RecSparkError(
            "`where`, `max_per`, `boost`, `pin`, `reasons` and `similar` are for a list of items, so they need `top`."
        )
    if params.get("scores") and refuses_scores:
        raise RecSparkError("`scores` adds the scores to a list of items, so it needs `top`.")
    return None


def check_size(columns: Columns, top: int) -> None:
    if count_rows(columns) * top > MAX_RESULTS:
        raise RecSparkError(
            f"The request asks for {count_rows(columns) * top:,} items, and the limit is {MAX_RESULTS:,}. "
            "Use `recommend`."
        )


def with_rule_values(given: Columns, rules: Rules | None, store: KeyedStore | None) -> dict[str, pa.Array]:
    """Add the values that rules name as `query.COLUMN`."""
    values = carried_columns("query", rules.columns("query") if rules else [], store, given)
    return {**given, **{query_column(name): each for name, each in values.items()}}


def as_answer(results: SearchResults, query_count: int, params: Mapping[str, Any]) -> list[Any]:
    """Return each query's items or, with `scores` or `reasons`, a dict of lists."""
    columns = {"items": results.ids}
    if params.get("scores"):
        columns["scores"] = pa.array(results.scores)
    if results.reasons is not None:
        columns |= {"reasons": results.reasons, "reason_items": results.reason_items}
    lists = [lists_of(results.queries, values, query_count).to_pylist() for values in columns.values()]
    return [dict(zip(columns, each, strict=True)) for each in zip(*lists, strict=True)] if len(lists) > 1 else lists[0]
