"""Taking a run's steps again in plain PyTorch, unsharded and on one CPU."""

from itertools import islice

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from rec_spark import storage
from rec_spark.bundle.tiles import whole_weights
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.models.plain import PlainModel
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import Position, remaining_epochs
from rec_spark.tasks.task import LABEL
from rec_spark.training.job import JOB, Job, checkpoint_folder


def difference_from_plain_pytorch(run: str, *, ranks: int, first_step: int, last_step: int) -> float:
    """Train from one checkpoint of a run's first epoch to another, and compare with the weights that the run had then.

    Return the largest distance between two weights, as a share of how far that weight has moved. The run must use SGD
    at constant rates on a binary label, with no dropout.
    """
    job = Job.read(storage.join(run, JOB))
    train = job.train
    features = FittedFeatures.read(storage.join(job.features, FILE_NAME))
    start = whole_weights(checkpoint_folder(run, first_step))
    model = PlainModel(job.model, features, start)
    optimizer = torch.optim.SGD(
        [
            {"params": model.network.parameters(), "lr": train.learning_rate},
            {"params": model.bags.parameters(), "lr": train.embedding_learning_rate},
        ]
    )
    epochs = remaining_epochs(job.training_rows, Position(), ranks=ranks, batch_size=train.batch_size, seed=train.seed)
    assignment = next(epochs).assignment
    types = layout.column_types(features) | {LABEL: "float32"}
    batches_of_ranks = [
        read_batches(
            assignment, rank=rank, types=types, reader=read_with_arrow, first_step=first_step, shuffle=(train.seed, 0)
        )
        for rank in range(ranks)
    ]
    for batches in islice(zip(*batches_of_ranks, strict=True), last_step - first_step):
        logits = torch.cat([model(batch.columns) for batch in batches])
        labels = torch.cat([torch.tensor(batch.columns[LABEL]) for batch in batches])
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    trained = whole_weights(checkpoint_folder(run, last_step))
    return max(
        float((trained[name] - expected).norm() / (expected - start[name]).norm().clamp(min=1e-6))
        for name, expected in model.weights().items()
    )
