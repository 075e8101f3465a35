"""Logistic or ridge regression on the model's own features, as the baseline that a practitioner would try first."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.readers.batches import read_batches
from rec_spark.readers.parquet import read_with_arrow
from rec_spark.readers.plan import RowGroup, assign_in_order
from rec_spark.tasks.several_labels import FittedLabel, SeveralLabels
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
    """A column for each label."""
    intercepts: np.ndarray

    def logits(self, encoded: Encoded, row_count: int) -> np.ndarray:
        logits = self.one_hot.matrix(encoded, row_count) @ self.coefficients + self.intercepts
        return logits if len(self.intercepts) > 1 else logits[:, 0]


class _Examples(NamedTuple):
    matrix: "csr_matrix"
    labels: np.ndarray
    weights: np.ndarray


def fit_linear_model(
    features: FittedFeatures, training: Sequence[RowGroup], validation: Sequence[RowGroup], *, weighted: bool
) -> LinearModel | None:
    """Fit each label with the L2 penalty that is best on validation. A sample with a constant label gives None."""
    task = SeveralLabels(features.labels or [FittedLabel(column=LABEL)])
    types = task.target_columns(weighted=weighted) | layout.column_types(features)
    samples = [_sample(groups, types) for groups in (training, validation) if groups]
    ids = [np.unique(samples[0][layout.ids_column(position)]) for position in range(len(features.ids))]
    one_hot = OneHot(features, ids)
    matrices = [one_hot.matrix(rows, len(rows[LABEL])) for rows in samples]
    fits = []
    for label, name in zip(task.labels, task.label_columns, strict=True):
        examples = []
        for rows, matrix in zip(samples, matrices, strict=True):
            known = np.isfinite(rows[name])
            examples.append(_Examples(matrix[known], rows[name][known], rows.get(WEIGHT, np.ones(len(known)))[known]))
        if len(np.unique(examples[0].labels)) < 2:
            return None
        fits.append(_fit(*examples, is_regression=label.kind == "regression"))
    coefficients, intercepts = zip(*fits, strict=True)
    return LinearModel(one_hot, np.column_stack(coefficients), np.array(intercepts))


def _fit(training: _Examples, held_out: _Examples | None = None, *, is_regression: bool) -> tuple[np.ndarray, float]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    logistic = LogisticRegression(max_iter=200, warm_start=True)

    def fit(inverse_penalty: float) -> tuple[np.ndarray, float]:
        model = Ridge(alpha=1 / inverse_penalty) if is_regression else logistic.set_params(C=inverse_penalty)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.fit(training.matrix, training.labels, sample_weight=training.weights)
        return model.coef_.ravel().copy(), float(np.squeeze(model.intercept_))

    if held_out is None:
        return fit(_DEFAULT_INVERSE_PENALTY)
    best, best_loss = None, np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        coefficients, intercept = fit(inverse_penalty)
        logits = held_out.matrix @ coefficients + intercept
        losses = (
            np.square(logits - held_out.labels) if is_regression else np.logaddexp(0, logits) - held_out.labels * logits
        )
        loss = held_out.weights @ losses
        # Once a weaker penalty is worse, the still weaker ones are too, and they take the longest to fit.
        if best and loss > best_loss:
            break
        best, best_loss = (coefficients, intercept), loss
    assert best is not None
    return best


def _sample(groups: Sequence[RowGroup], types: dict[str, str]) -> Encoded:
    assignment = assign_in_order(groups, ranks=1, batch_size=MAX_ROWS)
    return next(read_batches(assignment, rank=0, types=types, reader=read_with_arrow)).columns
