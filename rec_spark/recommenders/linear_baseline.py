"""Logistic regression on the model's own features, as the baseline that a practitioner would try first."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import RowGroup, assign_in_order
from rec_spark.tasks.binary import Binary
from rec_spark.tasks.task import LABEL, WEIGHT

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# It is fitted on the driver, so its rows are bounded. Rows are stored shuffled, so the first are a sample.
MAX_ROWS = 200_000
_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_DEFAULT_INVERSE_PENALTY = 0.3


@dataclass(frozen=True)
class OneHot:
    """One column for each id of a sample, followed by the numeric features."""

    features: FittedFeatures
    ids: list[np.ndarray]
    """For each id feature, the sorted indices that have a column."""

    def matrix(self, encoded: Encoded, row_count: int) -> "csr_matrix":
        from scipy import sparse

        blocks = []
        for position, known_ids in enumerate(self.ids):
            if self.features.ids[position].is_times:
                continue
            ids = encoded[layout.ids_column(position)]
            lengths = encoded.get(layout.lengths_column(position), np.ones(row_count, np.int32))
            rows = np.repeat(np.arange(row_count), lengths)
            columns = np.searchsorted(known_ids, ids).clip(max=len(known_ids) - 1)
            values = (known_ids[columns] == ids) / lengths[rows]
            blocks.append(sparse.csr_matrix((values, (rows, columns)), shape=(row_count, len(known_ids))))
        blocks.append(sparse.csr_matrix(layout.numeric_matrix(encoded, self.features, row_count)))
        return sparse.hstack(blocks, format="csr")


@dataclass(frozen=True)
class LinearModel:
    one_hot: OneHot
    coefficients: np.ndarray
    intercept: float

    def logits(self, encoded: Encoded, row_count: int) -> np.ndarray:
        return self.one_hot.matrix(encoded, row_count) @ self.coefficients + self.intercept


def fit_linear_model(
    features: FittedFeatures, training: Sequence[RowGroup], validation: Sequence[RowGroup], *, weighted: bool
) -> LinearModel | None:
    """Fit it with the L2 penalty that has the lowest log loss on validation. A sample with one label gives None."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    types = Binary().target_columns(weighted=weighted) | layout.column_types(features)
    rows = _sample(training, types)
    if rows[LABEL].min() == rows[LABEL].max():
        return None
    one_hot = OneHot(features, [np.unique(rows[layout.ids_column(position)]) for position in range(len(features.ids))])
    matrix = one_hot.matrix(rows, len(rows[LABEL]))
    regression = LogisticRegression(max_iter=200, warm_start=True)

    def fit(inverse_penalty: float) -> LinearModel:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(C=inverse_penalty).fit(matrix, rows[LABEL], sample_weight=rows.get(WEIGHT))
        return LinearModel(one_hot, regression.coef_[0].copy(), float(regression.intercept_[0]))

    if not validation:
        return fit(_DEFAULT_INVERSE_PENALTY)
    held_out = _sample(validation, types)

    def validation_loss(model: LinearModel) -> float:
        logits = model.logits(held_out, len(held_out[LABEL]))
        return float(np.sum(held_out.get(WEIGHT, 1.0) * (np.logaddexp(0, logits) - held_out[LABEL] * logits)))

    return min(map(fit, _INVERSE_PENALTIES), key=validation_loss)


def _sample(groups: Sequence[RowGroup], types: dict[str, str]) -> Encoded:
    assignment = assign_in_order(groups, ranks=1, batch_size=MAX_ROWS)
    return next(read_batches(assignment, rank=0, types=types, reader=read_with_arrow)).columns
