"""Losses on a batch's flat scores. Each returns a sum, which training divides by all the ranks' rows or lists.

Shapes use B for rows and L for lists. Nothing here pads, loops over lists or reads a value back from the device.
A list whose labels are all equal, as in a list of one row, states no preference: its ranking loss is zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus


@dataclass(frozen=True)
class Lists:
    """Which list each row is in. A list's rows stand together."""

    lengths: Tensor  # [L]
    owner: Tensor  # [B]
    pairs: int
    """The sum of the squared lengths, which the host knows, so that the device need not be asked."""

    @classmethod
    def of(cls, lengths: Tensor, *, rows: int, pairs: int) -> "Lists":
        return cls(lengths, torch.repeat_interleave(lengths, output_size=rows), pairs)

    def sum(self, values: Tensor) -> Tensor:
        """[B] -> [L]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values)

    def max(self, values: Tensor) -> Tensor:
        """[B] -> [L]."""
        return values.new_full((len(self.lengths),), -torch.inf).scatter_reduce(0, self.owner, values, "amax")

    def log_softmax(self, values: Tensor) -> Tensor:
        """[B] -> [B], within each list."""
        shifted = values - self.max(values.detach())[self.owner]
        return shifted - self.sum(shifted.exp()).log()[self.owner]


def listnet(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """The cross-entropy of the scores' softmax against the labels': [B], [B] -> [L]."""
    return -lists.sum(lists.log_softmax(labels).exp() * lists.log_softmax(scores))


def listmle(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """The negative log-likelihood of the labels' order, over the list's length: [B], [B] -> [L].

    Of rows with equal labels, the one stored later counts as the better; rows are stored in a random order.
    """
    by_label = torch.argsort(labels, stable=True)
    worst_first = scores[by_label[torch.argsort(lists.owner[by_label], stable=True)]].double()
    # One running log-sum-exp serves all the lists: each is lifted so far above the last that the last adds nothing.
    lifted = worst_first + lists.owner * (2 * worst_first.detach().abs().amax() + 50)
    return lists.sum((torch.logcumsumexp(lifted, dim=0) - lifted).to(scores.dtype)) / lists.lengths


def pairwise(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """RankNet's logistic loss, as a mean over the list's pairs with unequal labels: [B], [B] -> [L]."""
    partners = lists.lengths[lists.owner]  # [B]
    list_start = (lists.lengths.cumsum(0) - lists.lengths)[lists.owner]
    first = torch.repeat_interleave(partners, output_size=lists.pairs)
    second = torch.arange(lists.pairs, device=scores.device) + (list_start - partners.cumsum(0) + partners)[first]
    preferred = (labels[first] > labels[second]).to(scores.dtype)
    by_pair = Lists(lists.lengths, lists.owner[first], lists.pairs)
    margins = scores.index_select(0, second) - scores.index_select(0, first)
    return by_pair.sum(preferred * softplus(margins)) / by_pair.sum(preferred).clamp(min=1)


RANKING_LOSSES: dict[str, Callable[[Tensor, Tensor, Lists], Tensor]] = {
    "listnet": listnet,
    "listmle": listmle,
    "pairwise": pairwise,
}


def summed_loss(
    name: str, scores: Tensor, labels: Tensor, *, weights: Tensor | None, lists: Lists | None, top_label: float = 1.0
) -> Tensor:
    """The sum of the rows' losses, or of the lists'. Under `bce`, a grade counts as its share of `top_label`."""
    if len(scores) == 0:
        # A rank with no rows still takes part in the backward pass.
        return scores.sum()
    if name == "bce" or lists is None:
        by_row = binary_cross_entropy_with_logits(scores, labels / top_label, weights, reduction="none")
        return by_row.sum() if lists is None else (lists.sum(by_row) / lists.lengths).sum()
    by_list = RANKING_LOSSES[name](scores, labels, lists) * (lists.max(labels) > -lists.max(-labels))
    return (by_list if weights is None else by_list * lists.sum(weights) / lists.lengths).sum()


def sampled_softmax(
    queries: Tensor, candidates: Tensor, *, items: Tensor, sampling_probabilities: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Each query's cross-entropy among C candidates, of which the one in its own row is right: -> [B].

    `queries` are [B, D] and `candidates` [C, D]. `items` [C] are the candidates' ids, and `sampling_probabilities` [C] how likely
    each was to be drawn. A popular item is drawn as a negative more often, which the logQ correction undoes.
    With `weights` [C], a candidate counts as that many negatives, and `sampling_probabilities` are the items' shares of the weight.
    """
    with torch.autocast(queries.device.type, enabled=False):
        logits = torch.addmm(-sampling_probabilities.log(), queries, candidates.T)  # [B, C]
        if weights is not None:
            logits = (logits + weights.log()).diagonal_scatter(logits.diagonal())
        duplicates = items[: len(queries), None] == items
        duplicates.diagonal().fill_(False)
        right = torch.arange(len(queries), device=queries.device)
        return cross_entropy(logits.masked_fill_(duplicates, -torch.inf), right, reduction="none")
