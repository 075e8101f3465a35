"""Training a retriever on implicit feedback, with in-batch negatives and optionally sampled ones."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count

import numpy as np
from torch import Tensor

from rec_spark.features import layout
from rec_spark.metrics.top_k import TREND_WEIGHT, TREND_WEIGHTS, TopKMetrics
from rec_spark.models.retriever import Retriever
from rec_spark.readers.batches import Batch, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import assign_in_order, assign_whole_batches
from rec_spark.tasks.losses import sampled_softmax
from rec_spark.tasks.next_item import EXCLUDED_KEYS, ITEM_KEYS, ITEM_SHARE, TIME_QUANTILE, NextItem
from rec_spark.tasks.task import LABEL, WEIGHT
from rec_spark.training.job import Job
from rec_spark.training.learner import Seed, ValidationPass
from rec_spark.training.pinning import pinned
from rec_spark.training.recommenders.learner import RecommenderLearner
from rec_spark.training.recommenders.tensor_batch import TensorBatch
from rec_spark.training.recommenders.top_k_validation import KeyLists, TopKValidation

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
    metrics: TopKMetrics

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options = self.network.options
        self.metrics = self.task.metric_accumulator(has_trend=job.time_bandwidth is not None)
        self._top_k = TopKValidation(self.metrics)
        if job.time_bandwidth is not None:
            self.column_types[TIME_QUANTILE] = "float32"
        self._item_column = layout.ids_column(self.network.id_features.index(options.candidate[0]))
        self._catalogue = assign_in_order(job.catalogue_rows, ranks=1, batch_size=options.negatives or 1)
        self._negative_batches: Iterator[Batch] | None = None

    def validation_passes(self, *, rank: int, ranks: int) -> list[ValidationPass]:
        """Every rank embeds all the candidates, and then searches them for its share of the queries."""
        job = self.job
        rows = assign_whole_batches(job.validation_rows, ranks=ranks, batch_size=VALIDATION_BATCH_SIZE)
        passes = [ValidationPass(rows, rank, self.column_types, partial(self.collate, seed=None))]
        if job.query_rows:
            types = layout.column_types(self.features) | {LABEL: "float32", ITEM_KEYS: "int32"}
            candidates = assign_in_order(job.candidate_rows, ranks=1, batch_size=VALIDATION_BATCH_SIZE)
            queries = assign_in_order(job.query_rows, ranks=ranks, batch_size=VALIDATION_BATCH_SIZE)
            passes.append(ValidationPass(candidates, 0, types, self._collate_with_keys))
            passes.append(ValidationPass(queries, rank, types | {EXCLUDED_KEYS: "int32"}, self._collate_with_keys))
        return passes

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
        sampling_probabilities = self._sampling_probabilities(columns[ITEM_SHARE], positive_weight, negative_count)

        inputs = super().collate(Batch(columns, {}), seed=seed)
        arrays = {
            "sampling_probabilities": sampling_probabilities.astype(np.float32),
            "items": columns[self._item_column],
        }
        if self.job.time_bandwidth is not None:
            arrays["times"] = batch.columns[TIME_QUANTILE] / np.float32(self.job.time_bandwidth)
        inputs.tensors |= pinned(arrays, self.device)
        inputs.positive_count = positive_count
        return inputs

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        tensors, embeddings = inputs.tensors, self.embed(inputs)
        queries = self.network.query_vectors(embeddings, tensors["numeric"])[: inputs.positive_count].float()
        candidates = self.network.candidate_vectors(embeddings, tensors["numeric"]).float()
        losses = sampled_softmax(
            queries,
            candidates,
            items=tensors["items"],
            sampling_probabilities=tensors["sampling_probabilities"],
            weights=tensors.get("weights"),
            times=tensors.get("times"),
        )
        if self.training:
            losses = losses + self.network.penalty(queries, candidates[: inputs.positive_count], _item_rarity(inputs))
        return (losses * _positive_weights(inputs)).sum()

    def measure(self, inputs: TensorBatch, totals: np.ndarray) -> None:
        if not inputs.key_lists:
            self.metrics.add_loss(totals, self.summed_loss(inputs).item(), _positive_weights(inputs).sum().item())
            # These batches come first, so the candidates' vectors are from the last validation.
            self._top_k.clear()
            return
        arguments = self.embed(inputs), inputs.tensors["numeric"]
        # The column of the label holds a candidate's share, or a query's weight.
        labels, item_keys = inputs.tensors["labels"], inputs.key_lists[ITEM_KEYS]
        if EXCLUDED_KEYS in inputs.key_lists:
            queries = self.network.query_vectors(*arguments).float()
            excluded = inputs.key_lists[EXCLUDED_KEYS]
            self._top_k.add_queries(totals, queries, wanted=item_keys, excluded=excluded, weights=labels.cpu().numpy())
        else:
            candidates = self.network.candidate_vectors(*arguments).float()
            self._top_k.add_candidates(candidates, labels.clamp(min=_LEAST_SHARE).log(), item_keys.keys)

    def may_be_on_plateau(self, metrics: Mapping[str, float]) -> bool:
        """The softmax learns interactions from its first step. But while the trend alone is best, no gain shows."""
        return metrics.get(TREND_WEIGHT) == TREND_WEIGHTS[-1]

    def _collate_with_keys(self, batch: Batch) -> TensorBatch:
        inputs = super().collate(Batch(batch.columns, {}), seed=None)
        names = batch.columns.keys() & {ITEM_KEYS, EXCLUDED_KEYS}
        inputs.key_lists = {name: KeyLists(batch.columns[name], batch.lengths[name]) for name in names}
        return inputs

    def _sampling_probabilities(self, shares: np.ndarray, positive_weight: float, negative_count: int) -> np.ndarray:
        """Return how likely each candidate was to be a negative, which the logQ correction undoes.

        With a trend, this is relative to the item's popularity, since the trend and not the network accounts for that.
        """
        bandwidth = self.job.time_bandwidth
        shares = np.maximum(shares, _LEAST_SHARE)
        in_batch_weight = positive_weight if bandwidth is None else positive_weight * min(2 * bandwidth, 1)
        expected_counts = in_batch_weight * shares.astype(np.float64) + negative_count / max(self._catalogue.rows, 1)
        probabilities = np.maximum(expected_counts / (in_batch_weight + negative_count or 1), _LEAST_SHARE)
        return probabilities if bandwidth is None else probabilities / shares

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
