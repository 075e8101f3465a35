"""A portfolio that makes lists. It is prepared and measured as its retriever is, and answers from a state."""

from pyspark.sql import DataFrame

from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.lake.joins import SideTable
from rec_spark.recommenders.lists.queries import profiles_of
from rec_spark.recommenders.portfolio.inference import StateInference
from rec_spark.recommenders.retrieval.kind import Retrieval
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.terminal import say


class PortfolioKind(Retrieval):
    def with_current_items(self, model: StoredRecommender, folder: str) -> StoredRecommender:
        return model

    def with_past(self, model: StoredRecommender, folder: str) -> tuple[StoredRecommender, list[SideTable]]:
        """The state has the users' events, so only what else the network reads of them is carried beside it."""
        reads_more = model.has_network and len(model.query_columns) > 1
        return model, [profiles_of(self.context, model, model.query_columns, with_seen=False)] if reads_more else []

    def score(self, model: StoredRecommender, source: Source, runtime: Runtime, *, name: str) -> DataFrame:
        return StateInference(self.context, self.config, model, ListRequest(runtime=runtime)).score(source, name=name)

    def recommend(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        return StateInference(self.context, self.config, model, request).recommend()

    def similar(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        return StateInference(self.context, self.config, model, request).similar()

    def vectors(
        self, model: StoredRecommender, side: str, rows: "str | DataFrame | None", runtime: Runtime
    ) -> DataFrame:
        if not model.has_network:
            raise RecSparkError(
                "Only a network has vectors, and this model holds none. Train one with `model.type: two_tower`."
            )
        say("These are the vectors of the model's network alone, without its other members.")
        return super().vectors(model.with_folders(selection=None, state=None), side, rows, runtime)
