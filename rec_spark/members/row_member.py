"""The interface of a simple model that scores encoded rows, and the bounded samples that it is fitted on.

Shapes use B for the rows, and T for the labels. As a network does, a member predicts a regression's standardized label.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load, save
from scipy import sparse
from typing_extensions import Self

from rec_spark import storage
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import RowGroup, assign_in_order
from rec_spark.records import Document
from rec_spark.tasks.several_labels import FittedLabel, SeveralLabels
from rec_spark.tasks.task import LABEL, POSITION_COLUMN, WEIGHT, LabelStatistics

Settings = Mapping[str, Any]
ARRAYS_FILE = "member.safetensors"
_SETTINGS_FILE = "member.json"
# A sample is held by the driver. Rows are stored shuffled, so the first are a sample.
_MOST_CELLS = 8_000_000
MOST_ROWS = 1_000_000


class LabelExamples(NamedTuple):
    inputs: Any
    labels: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class RowSample:
    encoded: Encoded
    labels: np.ndarray
    """[B, T], with NaN where a row lacks one."""
    weights: np.ndarray
    lengths: np.ndarray | None
    """The lengths of the lists, if the rows form any."""
    is_regression: Sequence[bool]

    @classmethod
    def read(
        cls, groups: Sequence[RowGroup], features: FittedFeatures, label: LabelStatistics, *, most_rows: int = MOST_ROWS
    ) -> "RowSample | None":
        if not groups:
            return None
        task = SeveralLabels(features.labels or [FittedLabel(column=LABEL)])
        types = task.target_columns(weighted=label.weighted) | layout.column_types(features)
        types |= {POSITION_COLUMN: "float32"} if features.positions else {}
        size = min(most_rows, _MOST_CELLS // (len(features.ids) + len(features.numeric))) / label.rows_per_stored_row
        assignment = assign_in_order(groups, ranks=1, batch_size=max(int(size), 1))
        batch = next(read_batches(assignment, rank=0, types=types, reader=read_with_arrow))
        rows, is_regression = batch.columns, [each.kind == "regression" for each in task.labels]
        labels = [
            (rows[name] - each.mean) / each.deviation if each.kind == "regression" else rows[name]
            for name, each in zip(task.label_columns, task.labels, strict=True)
        ]
        weights, lengths = rows.get(WEIGHT, np.ones(len(labels[0]), np.float32)), batch.lengths.get(LABEL)
        return cls(
            rows, np.column_stack(labels), weights, lengths, [label.top > 1] if lengths is not None else is_regression
        )

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def units(self) -> np.ndarray:
        """Number each row's list, or else each row."""
        return np.arange(self.count) if self.lengths is None else np.repeat(np.arange(len(self.lengths)), self.lengths)

    def of_label(self, index: int, inputs: Any) -> LabelExamples:
        is_known = np.isfinite(self.labels[:, index])
        return LabelExamples(inputs[is_known], self.labels[is_known, index], self.weights[is_known])

    def place_matrix(self, features: FittedFeatures) -> sparse.csr_matrix:
        """Return [B, places], which has no column without `label.position`."""
        if features.positions is None:
            return sparse.csr_matrix((self.count, 0), dtype=np.float32)
        places = features.positions.indices(self.encoded[POSITION_COLUMN])
        return sparse.identity(features.positions.count, np.float32, "csr")[places]


class MemberFile(Document):
    settings: dict[str, Any]


class RowMember(ABC):
    """Its arrays `ids<N>` and `values<N>` have what it has learned of each id of a feature, which `forget` erases."""

    def __init__(self, features: FittedFeatures, arrays: Mapping[str, np.ndarray], settings: Settings) -> None:
        self.features, self.arrays = features, arrays
        self.settings = settings
        """What validation chose, which a refit takes over."""

    @classmethod
    @abstractmethod
    def fit(
        cls, features: FittedFeatures, training: RowSample, validation: RowSample | None, settings: Settings
    ) -> Self:
        """Fit on the training rows. What `settings` leaves open is chosen on the validation rows."""

    @abstractmethod
    def outputs(self, encoded: Encoded, row_count: int) -> np.ndarray:
        """Return [B, T], as of the first place."""

    def one_hot(self, position: int, encoded: Encoded, row_count: int) -> sparse.csr_matrix:
        """Return [B, the feature's ids in the sample]. The ids of a row share 1 between them."""
        known, ids = self.arrays[f"ids{position}"], encoded[layout.ids_column(position)]
        lengths = encoded.get(layout.lengths_column(position), np.ones(row_count, np.int32))
        columns = np.searchsorted(known, ids).clip(max=len(known) - 1)
        values = ((known[columns] == ids) / np.repeat(lengths, lengths)).astype(np.float32)
        return sparse.csr_matrix((values, columns, np.append(0, np.cumsum(lengths))), (row_count, len(known)))

    def write(self, folder: str) -> None:
        write_arrays(storage.join(folder, ARRAYS_FILE), self.arrays)
        MemberFile(settings=dict(self.settings)).write(storage.join(folder, _SETTINGS_FILE))

    @classmethod
    def read(cls, folder: str, features: FittedFeatures) -> Self:
        settings = MemberFile.read(storage.join(folder, _SETTINGS_FILE)).settings
        return cls(features, load(storage.read_bytes(storage.join(folder, ARRAYS_FILE))), settings)


def counted_positions(features: FittedFeatures) -> list[int]:
    """Return the positions of the features that have ids."""
    return [position for position, feature in enumerate(features.ids) if not feature.is_times]


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    with storage.atomic_write(path) as file:
        file.write(save({name: np.ascontiguousarray(each) for name, each in arrays.items()}))


def zero_ids(path: str, indices: Mapping[int, Sequence[int]]) -> None:
    """Erase what a stored member has learned of some ids, which are given by their features' positions."""
    arrays = {name: each.copy() for name, each in load(storage.read_bytes(path)).items()}
    for position, own in indices.items():
        if f"ids{position}" in arrays:
            arrays[f"values{position}"][np.isin(arrays[f"ids{position}"], own)] = 0
    write_arrays(path, arrays)
