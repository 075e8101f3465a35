"""The scorer. It uses scikit-learn and NumPy, and none of rec_spark's metrics, so that it can catch their faults."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn import metrics

from rec_spark import RecSparkError

TOP = 10
SEASON = 24
QUANTILES = {"forecast_q10": 0.1, "forecast_q50": 0.5, "forecast_q90": 0.9}
LEAST_LIKED_RATING = 3.5


@dataclass(frozen=True)
class Measure:
    name: str
    compute: Callable[[pd.DataFrame, pd.DataFrame, pd.DataFrame], float]
    """It takes the training rows, the test rows and a method's output."""
    higher_is_better: bool = True
    decimals: int = 4
    ideal: float | None = None
    """The best value, if that is neither the highest nor the lowest."""


def binary_labels(rows: pd.DataFrame) -> np.ndarray:
    """The column `label`, or, for rows that have only a rating, whether it is a like."""
    labels = rows.label if "label" in rows else rows.rating >= LEAST_LIKED_RATING
    return labels.to_numpy(dtype=int)


def auroc(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    return metrics.roc_auc_score(binary_labels(test), _in_test_order(test, output, "score"))


def log_loss(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    return metrics.log_loss(binary_labels(test), _in_test_order(test, output, "score"))


def matthews_correlation(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    return metrics.matthews_corrcoef(test.label, _in_test_order(test, output, "prediction"))


def list_ndcg(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """A list is one user's test rows, and a row's gain is 2 ** rating - 1. Tied rows keep their order in the file."""
    scores = _in_test_order(test, output, "score")
    gains = 2.0 ** test.rating.to_numpy() - 1
    values = []
    for positions in test.groupby("userId").indices.values():
        ranked_gains = gains[positions][np.argsort(-scores[positions], kind="stable")]
        values.append(_dcg(ranked_gains) / _dcg(np.sort(ranked_gains)[::-1]))
    return float(np.mean(values))


def retrieval_ndcg(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """The mean over users with both training and test rows. A user who is recommended nothing counts as zero."""
    return _ndcg_of_lists(test[test.userId.isin(train.userId)], output, query="userId", answer="movieId")


def audience_ndcg(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    return _ndcg_of_lists(test, output, query="movieId", answer="userId")


def basket_ndcg(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    return _ndcg_of_lists(test, output, query="basketId", answer="movieId")


def smape(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """As in the M4 competition, it runs from 0 to 200."""
    forecast = _in_test_order(test, output, "forecast", keys=("unique_id", "ds"))
    actual = test.y.to_numpy()
    return float(np.mean(200 * np.abs(actual - forecast) / (np.abs(actual) + np.abs(forecast))))


def mase(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """The mean over series of the absolute error, divided by the seasonal naive forecast's on the training rows."""
    errors = (test.y - _in_test_order(test, output, "forecast", keys=("unique_id", "ds"))).abs()
    values = []
    for name, history in train.groupby("unique_id").y:
        values.append(errors[test.unique_id == name].mean() / history.diff(SEASON).abs().mean())
    return float(np.mean(values))


def weighted_quantile_loss(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """Twice the pinball loss, as a mean over the levels, divided by the mean of the sales."""
    losses = [
        metrics.mean_pinball_loss(test.units, _daily_forecasts(test, output, name), alpha=level)
        for name, level in QUANTILES.items()
    ]
    return float(2 * np.mean(losses) / test.units.abs().mean())


def coverage(train: pd.DataFrame, test: pd.DataFrame, output: pd.DataFrame) -> float:
    """The share of the values from the 10% quantile to the 90% quantile, both included."""
    lowest, *_, highest = (_daily_forecasts(test, output, name) for name in QUANTILES)
    return float(test.units.between(lowest, highest).mean())


def _daily_forecasts(test: pd.DataFrame, output: pd.DataFrame, column: str) -> np.ndarray:
    return _in_test_order(test, output, column, keys=("product", "date"))


def _ndcg_of_lists(test: pd.DataFrame, output: pd.DataFrame, *, query: str, answer: str) -> float:
    lists = output.sort_values("rank").drop_duplicates([query, answer]).groupby(query)[answer].agg(list)
    values = []
    for key, relevant in test.groupby(query)[answer].agg(set).items():
        hits = np.array([each in relevant for each in lists.get(key, [])], dtype=float)
        values.append(_dcg(hits) / _dcg(np.ones(len(relevant))))
    return float(np.mean(values))


def _dcg(ranked_gains: np.ndarray) -> float:
    top_gains = ranked_gains[:TOP]
    return float(np.sum(top_gains / np.log2(np.arange(len(top_gains)) + 2)))


def _in_test_order(
    test: pd.DataFrame, output: pd.DataFrame, column: str, *, keys: tuple[str, ...] = ("row",)
) -> np.ndarray:
    """An output that leaves out hard rows could look better than it is, so every test row needs exactly one value."""
    if repeated := output.duplicated(list(keys)).sum():
        raise RecSparkError(f"{repeated} of the output's rows repeat an earlier one's {' and '.join(keys)}.")
    values = test[list(keys)].merge(output[[*keys, column]], on=list(keys), how="left")[column]
    if missing := values.isna().sum():
        raise RecSparkError(f"The output has no {column} for {missing} of the {len(test)} test rows.")
    return values.to_numpy()


AUROC = Measure("AUROC", auroc)
LOG_LOSS = Measure("log loss", log_loss, higher_is_better=False)
MATTHEWS_CORRELATION = Measure("Matthews correlation", matthews_correlation, decimals=3)
LIST_NDCG = Measure(f"NDCG@{TOP}", list_ndcg)
RETRIEVAL_NDCG = Measure(f"NDCG@{TOP}", retrieval_ndcg)
AUDIENCE_NDCG = Measure(f"NDCG@{TOP}", audience_ndcg)
BASKET_NDCG = Measure(f"NDCG@{TOP}", basket_ndcg)
SMAPE = Measure("sMAPE", smape, higher_is_better=False, decimals=2)
MASE = Measure("MASE", mase, higher_is_better=False, decimals=3)
QUANTILE_LOSS = Measure("weighted quantile loss", weighted_quantile_loss, higher_is_better=False, decimals=3)
COVERAGE = Measure("share between the 10% and 90% quantiles", coverage, decimals=3, ideal=0.8)
