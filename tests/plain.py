"""A model in plain, unsharded PyTorch, which the sharded one must equal."""

import numpy as np
import torch
from torch import nn

from rec_spark.features import layout
from rec_spark.models.network import build_network


class PlainModel(nn.Module):
    def __init__(self, model, features, weights=None):
        super().__init__()
        self.network = build_network(model, features)
        self.bags = nn.ModuleDict(
            {name: nn.EmbeddingBag(table.rows, table.width, mode="mean") for name, table in self.network.tables.items()}
        )
        if weights is not None:
            self.network.load_state_dict({name: value for name, value in weights.items() if name not in self.bags})
            self.bags.load_state_dict({f"{name}.weight": weights[name] for name in self.bags})

    def forward(self, encoded):
        rows = len(encoded[layout.LABEL])
        embeddings = {}
        for name, table in self.network.tables.items():
            lengths = encoded.get(layout.lengths_column(table.position), np.ones(rows, int))
            ids = torch.tensor(encoded[layout.ids_column(table.position)]).long()
            embeddings[name] = self.bags[name](ids, torch.tensor(np.cumsum(lengths) - lengths).long())
        return self.network(embeddings, torch.tensor(layout.numeric_matrix(encoded, self.network.features, rows)))

    def weights(self):
        return self.network.state_dict() | {name: bag.weight.detach() for name, bag in self.bags.items()}


def joined(batches):
    """Several ranks' encoded rows as one batch."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def list_loss(name, scores, labels):
    """One list's ranking loss, written as its paper states it."""
    if labels.min() == labels.max():
        return scores.sum() * 0
    if name == "listnet":
        return -(labels.softmax(0) * scores.log_softmax(0)).sum()
    if name == "listmle":
        best_first = sorted(range(len(labels)), key=lambda row: (labels[row], row), reverse=True)
        return sum(scores[best_first[i:]].logsumexp(0) - scores[row] for i, row in enumerate(best_first)) / len(labels)
    pairs = [(i, j) for i in range(len(labels)) for j in range(len(labels)) if labels[i] > labels[j]]
    return sum(-nn.functional.logsigmoid(scores[i] - scores[j]) for i, j in pairs) / len(pairs)
