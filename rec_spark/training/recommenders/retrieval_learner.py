"""A two-tower model in training on implicit feedback, where each row's item must be told from the batch's others."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from rec_spark.features import layout
from rec_spark.metrics.loss import MeanLoss
from rec_spark.models.network import Embeddings
from rec_spark.models.two_tower import TwoTower
from rec_spark.readers.batches import Batch, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import RankAssignment, assign_in_order, assign_whole_batches
from rec_spark.tasks.losses import sampled_softmax
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import WEIGHT
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import Job
from rec_spark.training.learner import Seed
from rec_spark.training.recommenders.input_pipeline import TensorBatch
from rec_spark.training.recommenders.scoring_learner import ScoringLearner

# An in-batch loss grows with the log of the batch's size, so runs can be compared only at one size.
VALIDATION_BATCH_SIZE = 1024
# An item whose rows all have a weight of 0 has a share of 0, whose log would make the whole batch's loss NaN.
_LEAST_SHARE = float(np.finfo(np.float32).tiny)


class _BothSides(nn.Module):
    """DDP synchronizes only what goes through `forward`."""

    def __init__(self, network: TwoTower) -> None:
        super().__init__()
        self.network = network

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.query_vectors(embeddings, numeric), self.network.candidate_vectors(embeddings, numeric)


class RetrievalLearner(ScoringLearner):
    """A row of weight w counts as w rows: in the loss, as a negative for the others, and in the L2 term.

    So where rows have weights, `ITEM_SHARE` must be the item's share of the training rows' weight.
    """

    network: TwoTower

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.metrics = MeanLoss("softmax_loss")
        self._items = layout.ids_column(self.network.id_features.index(self.network.options.candidate[0]))
        self._catalogue = assign_in_order(job.catalogue_rows, ranks=1, batch_size=self.network.options.negatives or 1)
        self._drawn: Iterator[Batch] | None = None

    def replicated(self, module: nn.Module, device: torch.device, hardware: Hardware) -> nn.Module:
        return super().replicated(_BothSides(self.network), device, hardware)

    def assign_validation(self, ranks: int) -> RankAssignment:
        return assign_whole_batches(self.job.validation_rows, ranks=ranks, batch_size=VALIDATION_BATCH_SIZE)

    def collate(self, batch: Batch, *, seed: Seed | None) -> TensorBatch:
        """Even negatives are rows after the batch's own, of which only the candidate's side is used."""
        columns, positives = batch.columns, len(batch.columns[self._items])
        if seed is not None and self.network.options.negatives:
            self._drawn = self._drawn or self._draw(seed)
            columns = {name: np.concatenate([columns[name], more]) for name, more in next(self._drawn).columns.items()}
        drawn = len(columns[self._items]) - positives
        batch_weight = float(positives)
        if WEIGHT in columns:
            weights = batch.columns[WEIGHT]
            batch_weight = float(weights.sum())
            columns = columns | {WEIGHT: np.concatenate([weights, np.ones(drawn, np.float32)])}
        expected = batch_weight * columns[ITEM_SHARE] + drawn / max(self._catalogue.rows, 1)
        sampling_probabilities = np.maximum(expected / (batch_weight + drawn or 1), _LEAST_SHARE)
        inputs = super().collate(Batch(columns, {}), seed=seed)
        inputs.tensors["chances"] = torch.from_numpy(sampling_probabilities.astype(np.float32))
        inputs.tensors["items"] = torch.tensor(columns[self._items])
        inputs.positives = positives
        return inputs

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        losses = self._losses(inputs)
        return (losses * _positive_weights(inputs)).sum()

    def measure(self, inputs: TensorBatch, totals: np.ndarray) -> None:
        totals += self.summed_loss(inputs).item(), _positive_weights(inputs).sum().item()

    def _losses(self, inputs: TensorBatch) -> Tensor:
        sides = self.synchronized if self.training else _BothSides(self.network)
        queries, candidates = sides(self.embed(inputs), inputs.tensors["numeric"])
        queries, tensors, options = queries[: inputs.positives], inputs.tensors, self.network.options
        losses = sampled_softmax(
            queries,
            candidates,
            items=tensors["items"],
            sampling_probabilities=tensors["chances"],
            weights=tensors.get("weights"),
        )
        if not self.training:
            return losses
        # A popular item is in many rows, and at full weight in each it would be shrunk too much.
        rarity = -0.5 * tensors["labels"][: len(queries)].clamp(min=_LEAST_SHARE).log()
        weights = _positive_weights(inputs)
        mean_rarity = (rarity * weights).sum() / weights.sum().clamp(min=_LEAST_SHARE)
        # The last two columns carry the biases.
        of_query, of_item = (own[: len(queries), :-2].square().sum(dim=1) for own in (queries, candidates))
        return losses + options.l2 * (of_query * options.temperature**2 + of_item * (rarity - mean_rarity).exp())

    def _draw(self, first: Seed) -> Iterator[Batch]:
        """The catalogue, over and over, in an order of this rank's own that follows from the step."""
        passes, step = divmod(first.step, self._catalogue.steps)
        for number in count(passes):
            yield from read_batches(
                self._catalogue,
                rank=0,
                types=self.column_types,
                reader=choose_reader("arrow"),
                first_step=step if number == passes else 0,
                shuffle=(first.run, first.rank, number),
            )


def _positive_weights(inputs: TensorBatch) -> Tensor:
    """The weights of the batch's own rows, which are 1 where there is no `label.weight`."""
    if "weights" in inputs.tensors:
        return inputs.tensors["weights"][: inputs.positives]
    return inputs.tensors["labels"].new_ones(inputs.positives)
