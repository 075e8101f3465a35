"""Training a sequence model on windows of each user's events, with a loss at every position."""

import numpy as np
from torch import Tensor

from rec_spark.features import layout
from rec_spark.features.vocabulary import FIRST_INDEX, UNKNOWN_INDEX
from rec_spark.models.sequential import SequenceRetriever
from rec_spark.models.unpooled import arrange, assemble, padded
from rec_spark.readers.batches import Batch
from rec_spark.tasks.losses import full_softmax, uniformly_sampled_softmax
from rec_spark.training.job import Job
from rec_spark.training.learner import Seed
from rec_spark.training.pinning import pinned
from rec_spark.training.recommenders.retrieval_learner import RetrievalLearner
from rec_spark.training.recommenders.tensor_batch import TensorBatch

_MOST_ITEMS_IN_FULL = 8192
_DEFAULT_NEGATIVES = 2048


class SequenceLearner(RetrievalLearner):
    """A stored row has a history and the item after it. It is validated as any retriever is, at its last position."""

    network: SequenceRetriever

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        history = self.network.tables[self.network.history]
        self._history_column = layout.ids_column(history.position)
        self._lengths_column = layout.lengths_column(history.position)
        self._table_rows = history.rows
        is_small = history.rows - FIRST_INDEX <= _MOST_ITEMS_IN_FULL
        self._negative_count = self.network.options.negatives or (0 if is_small else _DEFAULT_NEGATIVES)

    def collate(self, batch: Batch, *, seed: Seed | None) -> TensorBatch:
        """Ask for each item's row once, whether it is an input, a target or a negative."""
        if seed is None:
            return super().collate(batch, seed=None)
        generator = np.random.default_rng(seed)
        history, lengths = batch.columns[self._history_column], batch.columns[self._lengths_column]
        targets = np.roll(history, -1)
        targets[np.cumsum(lengths) - 1] = batch.columns[self._item_column]
        inputs = np.where(generator.random(len(history)) < self.job.train.id_dropout, UNKNOWN_INDEX, history)

        negatives = generator.integers(self._table_rows, size=self._negative_count)
        ids = np.arange(self._table_rows)
        if self._negative_count:
            ids = np.unique(np.concatenate([inputs, targets, negatives]))
        positions, mask = padded(np.searchsorted(ids, inputs), lengths)
        network = self.network
        ids_by_table = {network.item: ids}
        arrays = {
            network.history: positions,
            network.mask: mask,
            "events": np.flatnonzero(mask),
            "targets": np.searchsorted(ids, targets),
            "negatives": np.searchsorted(ids, negatives),
            "numeric": np.empty((len(ids), 0), np.float32),
        }
        for table in self._unpooled:
            if table.name != network.history:
                ids_by_table[table.name], arranged = arrange(table, batch.columns)
                arrays |= arranged
        return self._collator.with_single_ids(TensorBatch(pinned(arrays, self.device), {}, len(ids)), ids_by_table)

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        if not self.training:
            return super().summed_loss(inputs)
        network, tensors = self.network, inputs.tensors
        rows = dict(self._input_pipeline.look_up(inputs))
        rows[network.history] = rows[network.item]
        embeddings: dict[str, Tensor] = {}
        for table in self._unpooled:
            embeddings |= assemble(network, table, rows.get(table.name), tensors, len(tensors[network.mask]))
        queries = network.states(embeddings).flatten(0, 1).index_select(0, tensors["events"])
        items = network.candidate_vectors(rows, tensors["numeric"])
        if self._negative_count:
            loss = uniformly_sampled_softmax(
                queries, items, tensors["targets"], tensors["negatives"], catalogue_size=self._table_rows
            )
        else:
            loss = full_softmax(queries, items, tensors["targets"])
        # The module divides by the number of windows, which makes this the mean loss of an event.
        return loss / self.job.label.rows_per_stored_row
