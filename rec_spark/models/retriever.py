"""The capability of ranking a whole catalogue."""

from typing import ClassVar

from torch import Tensor

from rec_spark.config.model import RetrieverOptions
from rec_spark.models.network import Embeddings, Network


class Retriever(Network):
    """A network whose logit is the dot product of a query's vector and a candidate's.

    A subclass gives the two vectors. It then gets the softmax loss, `recommend`, `vectors`, the FAISS index and the
    top-k metrics. Each vector may depend only on the features of its own side, since the other side is absent when a
    catalogue is searched.
    """

    Options: ClassVar[type[RetrieverOptions]] = RetrieverOptions
    options: RetrieverOptions
    BIAS_COLUMNS: ClassVar[int] = 0
    """How many of a vector's last columns only carry biases, which `similar` leaves out."""

    def query_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Encode the features of `options.query`: [B, D] for each table, and [B, N] -> [B, V]."""
        raise NotImplementedError

    def candidate_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Encode the features of `options.candidate`: [B, D] for each table, and [B, N] -> [B, V]."""
        raise NotImplementedError

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Score each row: [B, D] for each table, and [B, N] -> logits [B]."""
        return (self.query_vectors(embeddings, numeric) * self.candidate_vectors(embeddings, numeric)).sum(dim=1)

    def penalty(self, queries: Tensor, candidates: Tensor, item_rarity: Tensor) -> Tensor:
        """Return what training adds to each row's softmax loss: [B, V], [B, V], [B] -> [B]. By default it is zero.

        `item_rarity` is the inverse square root of the item's popularity, scaled to a geometric mean of 1.
        """
        return queries.new_zeros(len(queries))
