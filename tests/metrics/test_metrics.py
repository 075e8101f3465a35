import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    f1_score,
    log_loss,
    matthews_corrcoef,
    ndcg_score,
    precision_recall_fscore_support,
    roc_auc_score,
)

from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.ranking import RankingMetrics
from rec_spark.text.metrics import UNKNOWN_CLASS, ClassMetrics, precision_and_recall

WEIGHT_UNITS = [1e-30, 1e-6, 1, 1e30]


def summarize(metrics, *parts):
    totals = np.zeros(metrics.size)
    for scores, labels, lengths in parts:
        metrics.add(totals, np.float32(scores), np.float32(labels), lengths and np.array(lengths))
    return metrics.summarize(totals)


def test_auroc_and_log_loss_over_parts_equal_scikit_learns_over_the_whole():
    generator = np.random.default_rng(0)
    logits = np.concatenate([generator.normal(size=5000), np.zeros(500)])
    labels = generator.random(5500) < 1 / (1 + np.exp(-logits))

    actual = summarize(BinaryMetrics(), (logits[:7], labels[:7], None), (logits[7:], labels[7:], None))

    assert actual["auroc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
    assert actual["log_loss"] == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits))))


def test_one_class_has_a_log_loss_and_no_auroc():
    assert summarize(BinaryMetrics(), ([0, 0], [1, 1], None)) == {"log_loss": pytest.approx(np.log(2))}


@given(
    st.lists(
        st.lists(st.tuples(st.integers(-4, 4), st.integers(0, 4)), min_size=2, max_size=30), min_size=1, max_size=5
    )
)
def test_list_metrics_equal_scikit_learns_with_ties(lists):
    lists = [np.array(rows).T for rows in lists]
    scores, labels = np.concatenate(lists, axis=1)

    actual = summarize(RankingMetrics(relevant=2), (scores, labels, [len(rows) for rows, _ in lists]))

    by_list = {
        **{f"ndcg_at_{k}": [ndcg_score([2.0**y - 1], [s], k=k) for s, y in lists if y.any()] for k in (1, 5, 10, 20)},
        "map": [average_precision_score(y >= 2, s) for s, y in lists if y.max() >= 2],
        "grouped_auc": [roc_auc_score(y >= 2, s) for s, y in lists if y.min() < 2 <= y.max()],
    }
    actual.pop("mrr", None)
    assert actual == pytest.approx({name: np.mean(values) for name, values in by_list.items() if values})


def test_mrr_is_the_mean_over_lists_that_have_a_relevant_row():
    third, only, none = ([9, 8, 7], [0, 0, 1], [3]), ([5], [1], [1]), ([2, 1], [0, 0], [2])

    assert summarize(RankingMetrics(relevant=1), third, only, none)["mrr"] == pytest.approx((1 / 3 + 1) / 2)


def totals_of(metrics, *arguments):
    totals = np.zeros(metrics.size)
    metrics.add(totals, *arguments)
    return totals


@pytest.mark.parametrize("unit", WEIGHT_UNITS)
def test_weighted_auroc_and_log_loss_equal_scikit_learns_in_any_unit(unit):
    generator = np.random.default_rng(0)
    logits = generator.normal(size=3000)
    labels = np.float32(generator.random(3000) < 1 / (1 + np.exp(-logits)))
    weights = generator.integers(3, size=3000) * np.where(labels, 1, 10) * np.where(logits > 1, 5, 1)

    totals = totals_of(BinaryMetrics(), logits, labels, None, np.float32(weights * unit))

    assert BinaryMetrics().summarize(totals) == {
        "auroc": pytest.approx(roc_auc_score(labels, logits, sample_weight=weights), abs=1e-4),
        "log_loss": pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits)), sample_weight=weights)),
    }


@pytest.mark.parametrize("unit", WEIGHT_UNITS)
def test_the_curves_of_weighted_rows_are_those_of_repeated_rows(unit):
    generator, metrics = np.random.default_rng(0), BinaryMetrics()
    logits = generator.normal(size=300)
    labels = generator.integers(2, size=300)
    repeats = np.tile([0, 1, 4], 100)

    weighted = metrics.curves(totals_of(metrics, logits, labels, None, repeats * unit))

    repeated = metrics.curves(totals_of(metrics, logits.repeat(repeats), labels.repeat(repeats), None))
    for curve, expected in zip(weighted, repeated, strict=True):
        np.testing.assert_allclose(curve, expected, atol=1e-9)


@pytest.mark.parametrize("unit", WEIGHT_UNITS)
def test_a_list_counts_by_the_mean_weight_of_its_rows(unit):
    generator, metrics = np.random.default_rng(0), RankingMetrics(relevant=2)
    lengths = np.array([3, 8, 4, 6])
    scores = [generator.normal(size=length) for length in lengths]
    labels = [np.arange(length) % 4 for length in lengths]
    weights = [[1, 2, 6], [0] * 8, [1] * 4, [0, 0, 0, 0, 0, 42]]

    flat = [np.concatenate(lists) for lists in (scores, labels, weights)]
    measured = metrics.summarize(totals_of(metrics, flat[0], flat[1], lengths, flat[2] * unit))

    lists = list(zip(scores, labels, strict=True))
    by_list = {
        "ndcg_at_5": [ndcg_score([2.0**y - 1], [s], k=5) for s, y in lists],
        "map": [average_precision_score(y >= 2, s) for s, y in lists],
        "grouped_auc": [roc_auc_score(y >= 2, s) for s, y in lists],
    }
    for name, values in by_list.items():
        assert measured[name] == pytest.approx(np.average(values, weights=[3, 0, 1, 7]))


@pytest.mark.parametrize("unit", WEIGHT_UNITS)
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("first_label", [0, UNKNOWN_CLASS])
def test_weighted_class_metrics_equal_scikit_learns_and_an_unknown_class_is_always_wrong(unit, classes, first_label):
    generator, metrics = np.random.default_rng(0), ClassMetrics(classes)
    labels = generator.integers(first_label, classes, 400)
    probabilities = generator.dirichlet(np.ones(classes), 400) + 0.25 * np.eye(classes)[labels]
    probabilities /= 1.25
    weights = generator.integers(3, size=400) * generator.random(400)

    totals = totals_of(metrics, np.log(probabilities), labels, weights * unit)

    rows, known = (labels, probabilities.argmax(axis=1)), labels != UNKNOWN_CLASS
    assert metrics.summarize(totals) == pytest.approx(
        {
            "mcc": matthews_corrcoef(*rows, sample_weight=weights),
            "accuracy": accuracy_score(*rows, sample_weight=weights),
            "f1": f1_score(*rows, labels=[1] if classes == 2 else None, average="macro", sample_weight=weights),
            "log_loss": log_loss(labels[known], probabilities[known], sample_weight=weights[known]),
        }
    )
    precision, recall, *_ = precision_recall_fscore_support(*rows, labels=range(classes), sample_weight=weights)
    by_class = precision_and_recall(totals, metrics.classes)
    assert by_class == {"precision": pytest.approx(precision), "recall": pytest.approx(recall)}


def test_rows_that_all_have_an_unknown_class_have_no_log_loss():
    totals = totals_of(ClassMetrics(2), np.log([[0.9, 0.1], [0.2, 0.8]]), np.full(2, UNKNOWN_CLASS))

    assert ClassMetrics(2).summarize(totals) == {"mcc": 0, "accuracy": 0, "f1": 0}


@pytest.mark.parametrize(
    ("metrics", "rows"),
    [
        (BinaryMetrics(), (np.array([1.0, 2]), np.array([0, 1]), None)),
        (RankingMetrics(relevant=1), (np.array([1.0, 2]), np.array([0, 1]), np.array([2]))),
        (ClassMetrics(2), (np.log([[0.9, 0.1], [0.2, 0.8]]), np.array([0, 1]))),
    ],
)
def test_rows_with_no_weight_define_no_metric(metrics, rows):
    assert metrics.summarize(totals_of(metrics, *rows, np.zeros(2))) == {}
