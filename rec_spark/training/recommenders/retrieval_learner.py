"""Training a retriever on implicit feedback, with in-batch negatives and optionally sampled ones."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rec_spark.features import layout
from rec_spark.models.retriever import Retriever
from rec_spark.readers.batches import Batch, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import RankAssignment, assign_in_order, assign_whole_batches
from rec_spark.tasks.next_item import ITEM_SHARE, NextItem
from rec_spark.tasks.task import WEIGHT
from rec_spark.training.job import Job
from rec_spark.training.learner import Seed
from rec_spark.training.recommenders.input_pipeline import TensorBatch
from rec_spark.training.recommenders.learner import RecommenderLearner

# An in-batch loss grows with the log of the batch's size, so runs can be compared only at one size.
VALIDATION_BATCH_SIZE = 1024
# An item whose rows all have a weight of 0 has a share of 0, whose log would make the whole batch's loss NaN.
_LEAST_SHARE = float(np.finfo(np.float32).tiny)


class RetrievalLearner(RecommenderLearner):
    """A row of weight w counts as w rows: in the loss, as a negative for the others, and in the network's penalty.

    So if rows have weights, `ITEM_SHARE` must be the item's share of the training rows' weight.
    """

    network: Retriever
    task: NextItem

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options = self.network.options
        self.metrics = self.task.metric_accumulator()
        self._item_column = layout.ids_column(self.network.id_features.index(options.candidate[0]))
        self._catalogue = assign_in_order(job.catalogue_rows, ranks=1, batch_size=options.negatives or 1)
        self._negative_batches: Iterator[Batch] | None = None

    def assign_validation(self, ranks: int) -> RankAssignment:
        return assign_whole_batches(self.job.validation_rows, ranks=ranks, batch_size=VALIDATION_BATCH_SIZE)

    def collate(self, batch: Batch, *, seed: Seed | None) -> TensorBatch:
        """Append uniformly sampled negatives to the batch. Only their candidate features are used."""
        columns = batch.columns
        positive_count = len(columns[self._item_column])
        if seed is not None and self.network.options.negatives:
            self._negative_batches = self._negative_batches or self._sample_negatives(seed)
            negatives = next(self._negative_batches).columns
            columns = {name: np.concatenate([columns[name], values]) for name, values in negatives.items()}
        negative_count = len(columns[self._item_column]) - positive_count

        positive_weight = float(positive_count)
        if WEIGHT in columns:
            weights = batch.columns[WEIGHT]
            positive_weight = float(weights.sum())
            columns = columns | {WEIGHT: np.concatenate([weights, np.ones(negative_count, np.float32)])}
        expected_counts = positive_weight * columns[ITEM_SHARE] + negative_count / max(self._catalogue.rows, 1)
        sampling_probabilities = np.maximum(expected_counts / (positive_weight + negative_count or 1), _LEAST_SHARE)

        inputs = super().collate(Batch(columns, {}), seed=seed)
        inputs.tensors["sampling_probabilities"] = torch.from_numpy(sampling_probabilities.astype(np.float32))
        inputs.tensors["items"] = torch.tensor(columns[self._item_column])
        inputs.positive_count = positive_count
        return inputs

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        tensors, embeddings = inputs.tensors, self.embed(inputs)
        queries = self.network.query_vectors(embeddings, tensors["numeric"])[: inputs.positive_count].float()
        candidates = self.network.candidate_vectors(embeddings, tensors["numeric"]).float()
        losses = self.task.row_losses(
            queries,
            candidates,
            items=tensors["items"],
            sampling_probabilities=tensors["sampling_probabilities"],
            weights=tensors.get("weights"),
        )
        if self.training:
            losses = losses + self.network.penalty(queries, candidates[: inputs.positive_count], _item_rarity(inputs))
        return (losses * _positive_weights(inputs)).sum()

    def measure(self, inputs: TensorBatch, totals: np.ndarray) -> None:
        totals += self.summed_loss(inputs).item(), _positive_weights(inputs).sum().item()

    def _sample_negatives(self, first_seed: Seed) -> Iterator[Batch]:
        """Yield the catalogue over and over, in an order that follows from the rank and the step."""
        first_pass, first_step = divmod(first_seed.step, self._catalogue.steps)
        for pass_number in count(first_pass):
            yield from read_batches(
                self._catalogue,
                rank=0,
                types=self.column_types,
                reader=choose_reader("arrow"),
                first_step=first_step if pass_number == first_pass else 0,
                shuffle=(first_seed.run, first_seed.rank, pass_number),
            )


def _positive_weights(inputs: TensorBatch) -> Tensor:
    """Return the weights of the batch's own rows, which are 1 if there is no `label.weight`."""
    if "weights" in inputs.tensors:
        return inputs.tensors["weights"][: inputs.positive_count]
    return inputs.tensors["labels"].new_ones(inputs.positive_count)


def _item_rarity(inputs: TensorBatch) -> Tensor:
    """Return the inverse square root of each positive item's share, scaled to a geometric mean of 1."""
    item_shares = inputs.tensors["labels"][: inputs.positive_count]
    log_rarity = -0.5 * item_shares.clamp(min=_LEAST_SHARE).log()
    weights = _positive_weights(inputs)
    mean_log_rarity = (log_rarity * weights).sum() / weights.sum().clamp(min=_LEAST_SHARE)
    return (log_rarity - mean_log_rarity).exp()
