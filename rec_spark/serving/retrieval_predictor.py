"""A served retriever, which also answers a request for lists by searching its catalogue."""

from rec_spark.features.fitted import Columns, count_rows
from rec_spark.serving.inputs import history_that_is_seen
from rec_spark.serving.ranking_predictor import Lists, RankingPredictor
from rec_spark.serving.recent_events import with_history_as_seen
from rec_spark.serving.request import Request
from rec_spark.serving.retrieval import CatalogueScorer
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import SEEN


class RetrievalPredictor(RankingPredictor, CatalogueScorer):
    @property
    def _makes_lists(self) -> bool:
        return self.searcher is not None

    def _recommend(self, request: Request, top: int, rules: Rules | None) -> Lists:
        features = self.encoder.features
        needed = features.columns_of(self._query_features)
        given = self._given(request, needed, top=top)
        given.pop(self._require_searcher().catalogue.column, None)
        if not (query_count := count_rows(given)):
            return 0, None
        given = self._with_new_events(given, needed, is_used=self._needs_seen)
        columns: Columns = self._joined(given, [*needed, SEEN])
        if history := history_that_is_seen(features, given):
            columns = with_history_as_seen(columns, history)
        self._require(given, [*needed, SEEN] if self._needs_seen else needed, known=columns)
        return query_count, self.best_items(self._as_queries(given, columns, rules), top, rules=rules)

    def _similar_to(self, request: Request, top: int, rules: Rules | None) -> Lists:
        return self._nearest(request, top, rules, self)
