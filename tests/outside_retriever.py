"""A retriever as a user would write it, outside the package."""

from rec_spark.models import Retriever, RetrieverOptions


class MatrixFactorizationOptions(RetrieverOptions):
    weight_decay: float = 0.01


class MatrixFactorization(Retriever):
    """Each side's vector is the sum of its ids' embeddings. It has no dense parameters at all."""

    Options = MatrixFactorizationOptions

    def __init__(self, options, features):
        super().__init__(options, features)
        self.query_tables = [self.add_table(feature, init_std=0.1) for feature in options.query]
        self.candidate_tables = [self.add_table(feature, spread=0.1) for feature in options.candidate]

    def query_vectors(self, embeddings, numeric):
        return sum(embeddings[table] for table in self.query_tables)

    def candidate_vectors(self, embeddings, numeric):
        return sum(embeddings[table] for table in self.candidate_tables)

    def penalty(self, queries, candidates, item_rarity):
        return self.options.weight_decay * (queries.square() + candidates.square()).sum(dim=1)
