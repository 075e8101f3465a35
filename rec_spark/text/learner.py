"""Fine-tuning a text classifier."""

import numpy as np
import torch
import transformers
from torch import Tensor

from rec_spark import storage
from rec_spark.readers.batches import Batch
from rec_spark.tasks.task import LABEL, WEIGHT
from rec_spark.text.tasks import TextMetrics
from rec_spark.text.tokens import FILE_NAME, SEGMENTS, TOKENS, TextSpec, padded
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed
from rec_spark.training.pinning import pinned


class TextLearner(Learner):
    metrics: TextMetrics
    clip_norm = 1.0
    has_unused_parameters = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        folder = storage.local_copy(job.features)
        self.spec = TextSpec.read(str(folder / FILE_NAME))
        self.task = self.spec.task
        self.column_types = {TOKENS: "int32", SEGMENTS: "int32", LABEL: self.task.TARGET_TYPE, WEIGHT: "float32"}
        self.metrics = self.task.metrics
        self.network = transformers.AutoModelForSequenceClassification.from_pretrained(
            storage.local_copy(self.spec.pretrained),
            config=transformers.AutoConfig.from_pretrained(folder),
            dtype=torch.float32,
            use_safetensors=True,
            # A model that was fine-tuned for other classes gets a new head.
            ignore_mismatched_sizes=True,
        ).train()

    def collate(self, batch: Batch, *, seed: Seed | None) -> dict[str, Tensor]:
        columns, lengths = batch.columns, batch.lengths[TOKENS]
        if len(lengths):
            arrays = padded(self.spec, columns[TOKENS], columns[SEGMENTS], lengths)
        else:
            # A rank with no rows still takes part in the backward pass, on a row that has no label.
            arrays = padded(self.spec, np.array([self.spec.pad]), np.array([0]), np.array([1]))
        arrays[LABEL] = columns[LABEL].reshape(-1, width) if (width := self.task.target_width) > 1 else columns[LABEL]
        arrays[WEIGHT] = columns[WEIGHT]
        return pinned(arrays, self.device)

    def summed_loss(self, inputs: dict[str, Tensor]) -> Tensor:
        return (self.task.losses(self._logits(inputs), inputs[LABEL]) * inputs[WEIGHT]).sum()

    def measure(self, inputs: dict[str, Tensor], totals: np.ndarray) -> None:
        outputs = self.task.outputs(self._logits(inputs))
        self.metrics.add(totals, outputs, inputs[LABEL].cpu().numpy(), inputs[WEIGHT].cpu().numpy())

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        arguments = {name: tensor for name, tensor in inputs.items() if name not in (LABEL, WEIGHT)}
        return self.network(**arguments).logits[: len(inputs[LABEL])].float()
