"""What the retrievers that read a history in order share."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rec_spark.config.model import SequenceOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Dropout
from rec_spark.models.network import Embeddings
from rec_spark.models.retriever import Retriever


class SequenceRetriever(Retriever):
    """A causal network over a history's items, whose state at each position is the query for the next item."""

    Options: ClassVar[type[SequenceOptions]] = SequenceOptions
    options: SequenceOptions

    def __init__(self, options: SequenceOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        history = features.history
        assert history is not None
        assert history.rule is not None
        self.item = self.add_table(str(history.shares))
        self.history, self.mask = self.add_sequence(history.name)
        attributes = [feature.name for feature in features.ids if feature.shares and feature is not history]
        self.attributes = [self.add_sequence(name)[0] for name in attributes]
        self.width = options.dim
        if any(table.width != self.width for table in self.tables.values()):
            raise RecSparkError(f"{options.type} adds its embeddings, so remove each feature's own `dim`.")
        self.max_length = history.rule.length
        # Positions count from the oldest item, so a window's prefix gives the state that it would as a whole history.
        self.positions = nn.Parameter(torch.randn(self.max_length, self.width) * self.width**-0.5)
        self.dropout = Dropout(options.dropout)

    def encode(self, inputs: Tensor, embeddings: Embeddings) -> Tensor:
        """[B, L, D] -> [B, L, D], in which no position depends on a later one. So padding needs no mask."""
        raise NotImplementedError

    def states(self, embeddings: Embeddings) -> Tensor:
        """Return the query after each item of the history, [B, L, D]."""
        events = sum((embeddings[table] for table in self.attributes), embeddings[self.history])
        return self.encode(self.dropout(events * self.width**0.5 + self.positions[: events.shape[1]]), embeddings)

    def query_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        states = self.states(embeddings)
        last = embeddings[self.mask].sum(dim=1) - 1
        return states.gather(1, last[:, None, None].expand(-1, 1, self.width))[:, 0]

    def candidate_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        return embeddings[self.item]
