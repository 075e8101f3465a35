"""The losses of rows and of lists, computed on a batch's flat scores.

Shapes use B for rows and L for lists. Nothing here pads, loops over lists or reads a value back from the device.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, softplus

_QUERIES_PER_PIECE = 512
_LOGITS_PER_PIECE = 2**17


@dataclass(frozen=True)
class Lists:
    """Says which list each row is in. The rows of a list are adjacent."""

    lengths: Tensor  # [L]
    list_of_row: Tensor  # [B]
    pairs: int
    """The sum of the squared lengths, which the host knows, so that the device need not be asked."""

    @classmethod
    def of(cls, lengths: Tensor, *, rows: int, pairs: int) -> "Lists":
        return cls(lengths, torch.repeat_interleave(lengths, output_size=rows), pairs)

    def sum(self, values: Tensor) -> Tensor:
        """[B] -> [L]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.list_of_row, values)

    def max(self, values: Tensor) -> Tensor:
        """[B] -> [L]."""
        return values.new_full((len(self.lengths),), -torch.inf).scatter_reduce(0, self.list_of_row, values, "amax")

    def log_softmax(self, values: Tensor) -> Tensor:
        """[B] -> [B], within each list."""
        shifted = values - self.max(values.detach())[self.list_of_row]
        return shifted - self.sum(shifted.exp()).log()[self.list_of_row]


def listnet(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """Return the cross-entropy between the softmaxes of the scores and the labels: [B], [B] -> [L]."""
    return -lists.sum(lists.log_softmax(labels).exp() * lists.log_softmax(scores))


def listmle(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """Return the negative log-likelihood of the labels' order, divided by the list's length: [B], [B] -> [L].

    Of rows with equal labels, the one stored later counts as the better; rows are stored in a random order.
    """
    by_label = torch.argsort(labels, stable=True)
    worst_first = scores[by_label[torch.argsort(lists.list_of_row[by_label], stable=True)]].double()
    # One running log-sum-exp serves all the lists, since each is shifted so far up that earlier lists add nothing.
    lifted = worst_first + lists.list_of_row * (2 * worst_first.detach().abs().amax() + 50)
    return lists.sum((torch.logcumsumexp(lifted, dim=0) - lifted).to(scores.dtype)) / lists.lengths


def pairwise(scores: Tensor, labels: Tensor, lists: Lists) -> Tensor:
    """Return RankNet's logistic loss, as a mean over the list's pairs with unequal labels: [B], [B] -> [L]."""
    partners = lists.lengths[lists.list_of_row]  # [B]
    list_start = (lists.lengths.cumsum(0) - lists.lengths)[lists.list_of_row]
    first = torch.repeat_interleave(partners, output_size=lists.pairs)
    second = torch.arange(lists.pairs, device=scores.device) + (list_start - partners.cumsum(0) + partners)[first]
    preferred = (labels[first] > labels[second]).to(scores.dtype)
    by_pair = Lists(lists.lengths, lists.list_of_row[first], lists.pairs)
    margins = scores.index_select(0, second) - scores.index_select(0, first)
    return by_pair.sum(preferred * softplus(margins)) / by_pair.sum(preferred).clamp(min=1)


def binary_cross_entropy(scores: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return each row's weighted log loss: [B], [B], [B] -> [B]."""
    return binary_cross_entropy_with_logits(scores, labels, weights, reduction="none")


def pointwise(scores: Tensor, labels: Tensor, lists: Lists, weights: Tensor | None) -> Tensor:
    """Return the mean log loss of each list's rows, whose labels lie between 0 and 1: [B], [B] -> [L]."""
    return lists.sum(binary_cross_entropy(scores, labels, weights)) / lists.lengths


def sampled_softmax(
    queries: Tensor,
    candidates: Tensor,
    *,
    items: Tensor,
    sampling_probabilities: Tensor,
    weights: Tensor | None = None,
    times: Tensor | None = None,
) -> Tensor:
    """Return each query's cross-entropy among C candidates, where the candidate in its own row is the right one.

    `queries` are [B, D], `candidates` are [C, D], and the result is [B]. `items` [C] are the candidates' ids. A popular
    item is an in-batch negative more often, so the logQ correction subtracts the log of its sampling probability.
    With `weights` [C], a candidate counts as that many negatives.

    With `times` [B], another row's item counts less by the exponential of the gap between the two. A row's negatives
    are then what was popular around its own time, so the network learns only what that popularity does not explain.
    """
    with torch.autocast(queries.device.type, enabled=False):
        return _SampledSoftmax.apply(queries, candidates, items, -sampling_probabilities.log(), weights, times)


class _SampledSoftmax(torch.autograd.Function):
    """Works on the logits in place, on a CPU a few rows at a time, so that every pass over them is within the cache."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        candidates: Tensor,
        items: Tensor,
        corrections: Tensor,
        weights: Tensor | None,
        times: Tensor | None,
    ) -> Tensor:
        count = len(queries)
        right = (queries * candidates[:count]).sum(dim=1) + corrections[:count]
        offsets = corrections if weights is None else corrections + weights.log()
        errors, highest = queries.new_empty(count, len(candidates)), torch.empty_like(right)
        size = max(count if queries.is_cuda else _LOGITS_PER_PIECE // max(len(candidates), 1), 1)
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            logits = torch.addmm(offsets, queries[rows], candidates.T, out=errors[rows])
            if times is not None:
                logits[:, :count] -= (times[rows, None] - times).abs_()
            logits.masked_fill_(items[rows, None] == items, -torch.inf).diagonal(start).copy_(right[rows])
            torch.amax(logits, dim=1, out=highest[rows])
            # Below this, an exponential would be a subnormal number, with which a CPU is far slower.
            logits.sub_(highest[rows, None]).clamp_(min=-60).exp_()
        totals = errors.sum(dim=1)
        errors.diagonal().sub_(totals)
        context.save_for_backward(queries, candidates, errors, totals)
        return highest - right + totals.log()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, candidates, errors, totals = context.saved_tensors
        scales = (gradients[0] / totals)[:, None]
        return scales * (errors @ candidates), errors.T @ (scales * queries), None, None, None, None


def full_softmax(queries: Tensor, items: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of each query's target among all the items: [B, D], [M, D], [B] -> []."""
    return _FullSoftmax.apply(queries, items, targets)


class _FullSoftmax(torch.autograd.Function):
    """Takes the gradients along with the loss, a few queries at a time, so that the logits are never all in memory."""

    @staticmethod
    def forward(context: Any, queries: Tensor, items: Tensor, targets: Tensor) -> Tensor:
        losses, query_gradients, item_gradients = [], [], torch.zeros_like(items)
        for piece, right in zip(queries.split(_QUERIES_PER_PIECE), targets.split(_QUERIES_PER_PIECE), strict=True):
            logits = piece @ items.T
            errors = logits.softmax(dim=1, dtype=logits.dtype)
            probabilities = errors.gather(1, right[:, None])
            losses.append(-probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log().sum())
            errors.scatter_(1, right[:, None], probabilities - 1)
            query_gradients.append(errors @ items)
            item_gradients += errors.T @ piece
        context.save_for_backward(torch.cat(query_gradients).to(queries.dtype), item_gradients)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, *scales: Tensor) -> tuple[Tensor, Tensor, None]:
        query_gradients, item_gradients = context.saved_tensors
        return query_gradients * scales[0], item_gradients * scales[0], None


def uniformly_sampled_softmax(
    queries: Tensor, items: Tensor, targets: Tensor, negatives: Tensor, *, catalogue_size: int
) -> Tensor:
    """Estimate `full_softmax` from `negatives` [K], which like `targets` [B] are positions in `items` [M, D].

    Each negative stands for its share of the catalogue, and is left out for a query whose target it is.
    """
    right = (queries * items.index_select(0, targets)).sum(dim=1, keepdim=True).float()
    wrong = (queries @ items.index_select(0, negatives).T).float() + math.log(catalogue_size / len(negatives))
    logits = torch.cat([right, wrong.masked_fill(targets[:, None] == negatives, -torch.inf)], dim=1)
    return cross_entropy(logits, torch.zeros_like(targets), reduction="sum")
