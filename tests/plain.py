"""Losses and optimizers in plain PyTorch, which sharded training must equal."""

from itertools import islice

import numpy as np
import torch
from torch import nn

from rec_spark.features import layout
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import Position, assign_in_order, remaining_epochs
from rec_spark.tasks.binary import Binary
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import LABEL, WEIGHT


def joined(batches):
    """Several ranks' encoded rows as one batch."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def column_types(features, *, weighted):
    return Binary().target_columns(weighted=weighted) | layout.column_types(features)


def reading(job, features):
    return {"types": column_types(features, weighted=job.label.weighted), "reader": read_with_arrow}


def training_steps(job, features, *, ranks):
    """For each step of the job, each rank's encoded rows."""
    train = job.train
    epochs = remaining_epochs(job.training_rows, Position(), ranks=ranks, batch_size=train.batch_size, seed=train.seed)
    for epoch, remainder in enumerate(islice(epochs, train.epochs)):
        settings = reading(job, features) | {"shuffle": (train.seed, epoch)}
        for batches in zip(
            *(read_batches(remainder.assignment, rank=rank, **settings) for rank in range(ranks)), strict=True
        ):
            yield [batch.columns for batch in batches]


def cross_entropy_sum(plain, rows):
    return nn.functional.binary_cross_entropy_with_logits(plain(rows), torch.tensor(rows[LABEL]), reduction="sum")


def softmax_sum(plain, rows, *, l2):
    """One rank's weighted in-batch softmax with the logQ correction, and the L2 term, from the towers' own outputs."""
    inputs = plain.inputs(rows)
    queries, _ = plain.network.query(*inputs)
    candidates, biases = plain.network.candidate(*inputs)
    items, shares, weights = (torch.tensor(rows[name]) for name in ("ids1", ITEM_SHARE, WEIGHT))
    odds = (queries @ candidates.T + biases + plain.network.bias).exp() / shares
    negatives = (odds * weights * (items[:, None] != items)).sum(dim=1)
    losses = -(odds.diagonal() / (odds.diagonal() + negatives)).log()
    geometric_mean = (shares.log() @ weights / weights.sum()).exp()
    penalties = queries.square().sum(dim=1) + candidates.square().sum(dim=1) * (geometric_mean / shares).sqrt()
    return (losses + l2 * penalties) @ weights


@torch.no_grad()
def softmax_validation_loss(plain, job):
    """The weighted mean loss over the batches that one rank makes at the default batch size."""
    assignment = assign_in_order(job.validation_rows, ranks=1, batch_size=1024)
    batches = [batch.columns for batch in read_batches(assignment, rank=0, **reading(job, plain.network.features))]
    return sum(softmax_sum(plain, rows, l2=0).item() for rows in batches) / joined(batches)[WEIGHT].sum()


@torch.no_grad()
def row_wise_adagrad_step(table, accumulator, *, rate, epsilon):
    """`accumulator` has one number for each row of each column shard: [rows, shards]."""
    gradients = table.grad.unflatten(1, (accumulator.shape[1], -1))
    accumulator += gradients.square().mean(dim=2)
    table -= (rate * gradients / (accumulator.sqrt() + epsilon)[:, :, None]).flatten(1)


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
