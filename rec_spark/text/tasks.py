"""What a text model learns: one class for a row, several, or a number.

In the shapes, B is the number of rows, and C that of the network's outputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.config.text import TextTaskName
from rec_spark.features.lists import flat_values
from rec_spark.records import Record
from rec_spark.text.metrics import UNKNOWN_CLASS, ClassMetrics, CorrelationMetrics, MultilabelMetrics

if TYPE_CHECKING:
    from torch import Tensor

Classes = tuple[int, ...] | tuple[str, ...]
TextMetrics = ClassMetrics | MultilabelMetrics | CorrelationMetrics
MIN_PROBABILITY = 1e-12


class LabelSpec(Record):
    """How the label's cells are read and, for a regression, how the training rows' numbers are distributed."""

    task: TextTaskName = "multiclass"
    separator: str = "|"
    has_indicators: bool = False
    """Whether a cell has a 0 or a 1 for each class, which is then named by its position."""
    decimal: str = "."
    mean: float = 0.0
    deviation: float = 1.0
    quantiles: tuple[float, ...] = ()


@dataclass(frozen=True)
class TextTask(ABC):
    classes: Classes
    label: LabelSpec

    PROBLEM_TYPE: ClassVar[str]
    """The task's name in transformers."""
    TARGET_TYPE: ClassVar[str]

    @property
    def output_names(self) -> list[str]:
        return [str(name) for name in self.classes] or ["score"]

    @property
    def target_width(self) -> int:
        return 1

    @property
    @abstractmethod
    def metrics(self) -> TextMetrics:
        """The metrics, which take `outputs` and `targets`."""

    @abstractmethod
    def targets(self, labels: pa.Array) -> np.ndarray:
        """Encode the labels as `target_width` numbers for each row."""

    @abstractmethod
    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return each row's loss: [B, C] -> [B]."""

    def outputs(self, logits: "Tensor") -> np.ndarray:
        """Return what `metrics` and `answer` take: [B, C] -> [B, C]."""
        return logits.cpu().numpy()

    @abstractmethod
    def answer(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns that the model gives its user."""

    @abstractmethod
    def baseline(self, class_shares: np.ndarray) -> tuple[np.ndarray, TextMetrics]:
        """Return the outputs [C] that the trivial baseline gives every row, and the metrics that measure them."""


class Multiclass(TextTask):
    """The outputs are log probabilities, and the target is the class's index."""

    PROBLEM_TYPE = "single_label_classification"
    TARGET_TYPE = "int32"

    @property
    def metrics(self) -> ClassMetrics:
        return ClassMetrics(len(self.classes))

    def targets(self, labels: pa.Array) -> np.ndarray:
        return class_indices(labels, self.classes)

    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return -logits.log_softmax(1).gather(1, targets.long()[:, None])[:, 0]

    def outputs(self, logits: "Tensor") -> np.ndarray:
        return super().outputs(logits.log_softmax(1))

    def answer(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        scores = np.exp(outputs.max(axis=1).astype(np.float64))
        return {"prediction": pa.array(self.classes).take(outputs.argmax(axis=1)), "score": pa.array(scores)}

    def baseline(self, class_shares: np.ndarray) -> tuple[np.ndarray, TextMetrics]:
        return np.log(np.maximum(class_shares, MIN_PROBABILITY)), self.metrics


class Multilabel(TextTask):
    """The outputs are logits. The targets are a 0 or a 1 for each class, and then the count of unknown classes."""

    PROBLEM_TYPE = "multi_label_classification"
    TARGET_TYPE = "uint8"

    @property
    def target_width(self) -> int:
        return len(self.classes) + 1

    @property
    def metrics(self) -> MultilabelMetrics:
        return MultilabelMetrics(len(self.classes))

    def targets(self, labels: pa.Array) -> np.ndarray:
        rows, names = flat_values(labels, pa.string())
        targets = np.zeros((len(labels), self.target_width), np.uint8)
        # As an index, `UNKNOWN_CLASS` is the last column.
        np.add.at(targets, (rows, class_indices(names, self.classes)), 1)
        return targets

    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return (logits.logaddexp(logits.new_zeros(())) - targets[:, :-1] * logits).mean(1)

    def answer(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        probabilities = np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))
        rows, indices = np.nonzero(outputs > 0)
        offsets = np.arange(len(outputs) + 1, dtype=np.int32)
        predicted = pa.array(self.classes).take(indices)
        return {
            "prediction": pa.ListArray.from_arrays(np.searchsorted(rows, offsets).astype(np.int32), predicted),
            "score": pa.array(probabilities.max(axis=1)),
            "probabilities": pa.ListArray.from_arrays(offsets * len(self.classes), probabilities.ravel()),
        }

    def baseline(self, class_shares: np.ndarray) -> tuple[np.ndarray, TextMetrics]:
        """The baseline predicts the most frequent classes: as many as give the best micro F1 in training."""
        shares = np.clip(class_shares, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        best_f1 = np.max(2 * np.cumsum(np.sort(shares)[::-1]) / (np.arange(1, len(shares) + 1) + shares.sum()))
        # A class raises the F1 if and only if its share is above half of it.
        threshold = np.log(best_f1 / (2 - best_f1))
        return np.log(shares / (1 - shares)), MultilabelMetrics(len(shares), threshold)


class Regression(TextTask):
    """The network predicts the standardized label, so that its unit does not act as a learning rate."""

    PROBLEM_TYPE = "regression"
    TARGET_TYPE = "float64"

    @property
    def metrics(self) -> CorrelationMetrics:
        return CorrelationMetrics(self.label.mean, self.label.deviation, self.label.quantiles)

    def targets(self, labels: pa.Array) -> np.ndarray:
        return labels.to_numpy()

    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return (logits[:, 0] - ((targets - self.label.mean) / self.label.deviation).float()).square() / 2

    def outputs(self, logits: "Tensor") -> np.ndarray:
        return self.label.mean + self.label.deviation * super().outputs(logits.double())

    def answer(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        return dict.fromkeys(("prediction", "score"), pa.array(outputs[:, 0]))

    def baseline(self, class_shares: np.ndarray) -> tuple[np.ndarray, TextMetrics]:
        return np.array([self.label.mean]), self.metrics


def task_of(classes: Classes, label: LabelSpec) -> TextTask:
    if label.task == "regression":
        return Regression(classes, label)
    return Multilabel(classes, label) if label.task == "multilabel" else Multiclass(classes, label)


def class_indices(names: pa.Array, classes: Classes) -> np.ndarray:
    """Return the index in `classes` of each name, or `UNKNOWN_CLASS`."""
    return pc.index_in(names, pa.array(map(str, classes))).fill_null(UNKNOWN_CLASS).to_numpy()
