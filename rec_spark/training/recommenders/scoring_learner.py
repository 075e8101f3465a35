"""Training a network whose logit for each row is compared with the row's label."""

import numpy as np
from torch import Tensor

from rec_spark.metrics import ScoreMetrics
from rec_spark.tasks.losses import Lists
from rec_spark.tasks.task import ScoringTask, Targets
from rec_spark.training.job import Job
from rec_spark.training.recommenders.learner import RecommenderLearner
from rec_spark.training.recommenders.tensor_batch import TensorBatch


class ScoringLearner(RecommenderLearner):
    task: ScoringTask
    metrics: ScoreMetrics

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.metrics = self.task.metric_accumulator(job.label)
        self.network.initialize_output_bias(self.task.initial_bias(job.label))

    def forward(self, inputs: TensorBatch) -> Tensor:
        """Return the outputs: [B], or [B, T] for several labels."""
        outputs = self.network(self.embed(inputs), inputs.tensors["numeric"]).float()
        if not (positions := self.features.positions):
            return outputs
        places = (inputs.tensors["positions"] - positions.first).clamp(0, positions.count - 1).long()
        return outputs + self.network.position_effects[places].view_as(outputs)

    def summed_loss(self, inputs: TensorBatch) -> Tensor:
        logits = self(inputs)
        return self.task.summed_loss(logits, self._targets(inputs), self.job.label)

    def measure(self, inputs: TensorBatch, totals: np.ndarray) -> None:
        logits = self.task.rescaled(self(inputs).cpu().numpy())
        names = inputs.tensors.keys() & {"labels", "list_lengths", "weights"}
        arrays = {name: inputs.tensors[name].cpu().numpy() for name in names}
        self.metrics.add(totals, logits, arrays["labels"], arrays.get("list_lengths"), arrays.get("weights"))

    def _targets(self, inputs: TensorBatch) -> Targets:
        labels, weights = inputs.tensors["labels"], inputs.tensors.get("weights")
        mean_list_length = self.job.label.list_length
        if not mean_list_length:
            return Targets(labels, weights)
        lists = Lists.of(inputs.tensors["list_lengths"], rows=inputs.row_count, pairs=inputs.pair_count)
        if self.network.options.list_weight == "rows":
            relative_lengths = lists.lengths[lists.list_of_row] / mean_list_length
            weights = relative_lengths if weights is None else weights * relative_lengths
        return Targets(labels, weights, lists)
