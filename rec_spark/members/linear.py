"""Logistic or ridge regression on the encoded features, which is what a practitioner would try first.

Shapes use B for the rows, and T for the labels.
"""

import warnings

import numpy as np
from scipy import sparse

from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.members.row_member import LabelExamples, RowMember, RowSample, Settings, counted_positions

_BINS = 8
_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_DEFAULT_INVERSE_PENALTY = 0.3


class Linear(RowMember):
    """It has a weight for each id, and for each number a slope and a piecewise-linear curve."""

    @classmethod
    def fit(
        cls, features: FittedFeatures, training: RowSample, validation: RowSample | None, settings: Settings
    ) -> "Linear":
        arrays = {
            f"ids{position}": np.unique(training.encoded[layout.ids_column(position)])
            for position in counted_positions(features)
        }
        numbers = layout.numeric_matrix(training.encoded, features, training.count)
        arrays["edges"] = np.quantile(numbers, np.linspace(0, 1, _BINS + 1), axis=0).T.astype(np.float32).copy()
        unfitted = cls(features, arrays, {})
        # The places are inputs here, so that the ids' weights do not take on their effect.
        matrices = [
            sparse.hstack([unfitted._matrix(each.encoded, each.count), each.place_matrix(features)], format="csr")
            for each in (training, validation)
            if each
        ]
        penalties = settings.get("inverse_penalties") or [None] * training.labels.shape[1]
        fits = []
        for index, penalty in enumerate(penalties):
            examples = [
                each.of_label(index, matrix)
                for each, matrix in zip((training, validation), matrices, strict=False)
                if each
            ]
            fits.append(_fit(*examples, is_regression=training.is_regression[index], inverse_penalty=penalty))
        coefficients, intercepts, chosen = (np.array(each) for each in zip(*fits, strict=True))
        widths = [len(arrays[f"ids{position}"]) for position in counted_positions(features)]
        *by_id, of_numbers, of_places = np.split(
            coefficients.T.astype(np.float32), np.cumsum([*widths, numbers.shape[1] * (1 + _BINS)])
        )
        arrays |= {
            f"values{position}": each.copy() for position, each in zip(counted_positions(features), by_id, strict=True)
        }
        arrays |= {
            "numbers": of_numbers.copy(),
            "intercepts": (intercepts + of_places[:1].sum(axis=0)).astype(np.float32),
        }
        return cls(features, arrays | {"places": of_places - of_places[:1]}, {"inverse_penalties": chosen.tolist()})

    def outputs(self, encoded: Encoded, row_count: int) -> np.ndarray:
        outputs = self._curves(encoded, row_count) @ self.arrays["numbers"] + self.arrays["intercepts"]
        for position in counted_positions(self.features):
            outputs += self.one_hot(position, encoded, row_count) @ self.arrays[f"values{position}"]
        return outputs

    def _matrix(self, encoded: Encoded, row_count: int) -> sparse.csr_matrix:
        blocks = [self.one_hot(position, encoded, row_count) for position in counted_positions(self.features)]
        return sparse.hstack([*blocks, sparse.csr_matrix(self._curves(encoded, row_count))], format="csr")

    def _curves(self, encoded: Encoded, row_count: int) -> np.ndarray:
        """Return the numbers, and how far each has passed through each of its bins."""
        numbers, edges = layout.numeric_matrix(encoded, self.features, row_count), self.arrays["edges"]
        widths = np.diff(edges)
        shares = np.clip((numbers[:, :, None] - edges[:, :-1]) / np.maximum(widths, 1e-6), 0, 1) * (widths > 1e-6)
        return np.hstack([numbers, (shares - 0.5 * (widths > 1e-6)).reshape(row_count, -1)]).astype(np.float32)


def _fit(
    training: LabelExamples,
    held_out: LabelExamples | None = None,
    *,
    is_regression: bool,
    inverse_penalty: float | None,
) -> tuple[np.ndarray, float, float]:
    """Return the coefficients, the intercept, and the inverse of the L2 penalty that is best on validation."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    logistic = LogisticRegression(max_iter=200, warm_start=True)

    def fit(inverse: float) -> tuple[np.ndarray, float, float]:
        model = Ridge(alpha=1 / inverse) if is_regression else logistic.set_params(C=inverse)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.fit(training.inputs, training.labels, sample_weight=training.weights)
        return model.coef_.ravel().copy(), float(np.squeeze(model.intercept_)), inverse

    if len(np.unique(training.labels)) < 2:
        raise RecSparkError("its sample of the training rows has only one value of a label")
    if held_out is None or inverse_penalty:
        return fit(inverse_penalty or _DEFAULT_INVERSE_PENALTY)
    best, best_loss = None, np.inf
    for inverse in _INVERSE_PENALTIES:
        fitted = fit(inverse)
        logits, labels = held_out.inputs @ fitted[0] + fitted[1], held_out.labels
        loss = held_out.weights @ (
            np.square(logits - labels) if is_regression else np.logaddexp(0, logits) - labels * logits
        )
        # Once a weaker penalty is worse, the still weaker ones are too, and they take the longest to fit.
        if best and loss > best_loss:
            break
        best, best_loss = fitted, loss
    assert best is not None
    return best
