"""A served model that has a state. What its portfolio cannot answer goes to its network or its two stages."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.features import History
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import FILE_NAME, Columns, FittedFeatures, count_rows
from rec_spark.features.layout import EVENT_KINDS
from rec_spark.members.portfolio import stored_portfolio
from rec_spark.members.replay import BASKET
from rec_spark.serving.inputs import missing_columns_error
from rec_spark.serving.list_maker import Assortment, ListMaker
from rec_spark.serving.list_requests import as_answer, check_size, options_of, with_rule_values
from rec_spark.serving.ranking_predictor import RankingPredictor
from rec_spark.serving.recent_events import as_id_lists
from rec_spark.serving.request import Request, request_columns
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import EVENTS, SEEN, Runtime
from rec_spark.serving.state_queries import PAST_COLUMNS, later_events


class StatePredictor:
    # The stored pyfunc then passes on a request as it came, which may be a dict.
    takes_plain_requests = True

    def __init__(self, bundle: Bundle, runtime: Runtime, open_inner: Callable[[], RankingPredictor]) -> None:
        self._maker, stored = ListMaker(bundle, runtime), stored_portfolio(bundle)
        # A retriever's own search knows only the past that it was registered with.
        by_state = self._maker.manifest.lists and (self._maker.follower or (stored and stored.lists))
        self._inner = None if by_state else open_inner()
        self._features = FittedFeatures.read(storage.join(bundle.features, FILE_NAME))
        self._lists = [SEEN, EVENTS, EVENT_KINDS, BASKET, *PAST_COLUMNS, *self._features.list_columns]

    def answer(self, request: Request, params: dict[str, Any]) -> Any:
        maker, options = self._maker, options_of(params)
        assortment = maker.assortment()
        given = request_columns(request, names, lists=self._lists) if (names := list(request)) else {}
        if BASKET in given and not len(as_id_lists(given[BASKET], BASKET).flatten()) and not maker.manifest.baskets:
            del given[BASKET]
        if self._inner and BASKET not in given:
            return self._inner_answer(given, params, assortment)
        if not given or not count_rows(given):
            return []
        if options is None:
            self._require(given, [maker.user, maker.item])
            return maker.scores(self._completed(given, assortment, None), assortment).tolist()
        check_size(given, options.top)
        if params.get("similar"):
            self._require(given, [maker.item])
            results = maker.similar(with_rule_values(given, options.rules, assortment.tables), options, assortment)
        else:
            given.pop(maker.item, None)
            results = maker.lists(self._completed(given, assortment, options.rules), options, assortment)
        return as_answer(results.with_ids_as(maker.manifest.item_type), count_rows(given), params)

    def catch_up(self) -> None:
        if self._maker.follower:
            self._maker.follower.catch_up()

    def _inner_answer(self, given: dict[str, pa.Array], params: dict[str, Any], assortment: Assortment) -> Any:
        """The inner model takes the events that the state has gained as it would take a request's own."""
        assert self._inner is not None
        state, own = assortment.state, self._maker.own_state
        if (
            state.clock > own.clock
            and self._inner.reads_events
            and self._maker.user in given
            and not params.get("similar")
        ):
            rows, events = state.events_in_any_spelling(given[self._maker.user])
            given |= later_events(
                given, self._maker.manifest.state.kinds, rows, events, events["time"].to_numpy() > own.clock
            )
        return self._inner.answer({name: values.to_pylist() for name, values in given.items()}, params)

    def _completed(self, given: Columns, assortment: Assortment, rules: Rules | None) -> Columns:
        """Add what the network and the rules read, and refuse a request that lacks what the model was measured with."""
        maker = self._maker
        columns = with_rule_values(given, rules, assortment.tables)
        if BASKET in given:
            return columns
        self._require(given, [maker.user])
        if not assortment.state.has_users and maker.reads_past and not {History.NAME, EVENTS} & set(given):
            raise missing_columns_error((), [History.NAME], given)
        needed = maker.network.scorer.query_columns if maker.network else []
        for store in filter(None, (assortment.tables, maker.carried)):
            columns = store.joined_to(columns, needed)
        if missing := [name for name in needed if name not in columns]:
            raise missing_columns_error(maker.carried.tables if maker.carried else (), missing, columns)
        return columns

    def _require(self, given: Columns, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in given]:
            raise RecSparkError(f"The request has no {listing(missing)}. The model needs {listing(names)}.")
