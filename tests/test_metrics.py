import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, log_loss, ndcg_score, roc_auc_score

from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.ranking import RankingMetrics


def summarize(metrics, *parts):
    totals = np.zeros(metrics.size)
    for scores, labels, lengths in parts:
        metrics.add(totals, np.float32(scores), np.float32(labels), lengths and np.array(lengths))
    return metrics.summarize(totals)


def test_auroc_and_log_loss_over_parts_equal_scikit_learns_over_the_whole():
    generator = np.random.default_rng(0)
    logits = np.concatenate([generator.normal(size=5000), np.zeros(500)])
    labels = generator.random(5500) < 1 / (1 + np.exp(-logits))

    found = summarize(BinaryMetrics(), (logits[:7], labels[:7], None), (logits[7:], labels[7:], None))

    assert found["auroc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
    assert found["log_loss"] == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits))))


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

    found = summarize(RankingMetrics(relevant=2), (scores, labels, [len(own) for own, _ in lists]))

    by_list = {
        **{f"ndcg_at_{k}": [ndcg_score([2.0**y - 1], [s], k=k) for s, y in lists if y.any()] for k in (1, 5, 10, 20)},
        "map": [average_precision_score(y >= 2, s) for s, y in lists if y.max() >= 2],
        "grouped_auc": [roc_auc_score(y >= 2, s) for s, y in lists if y.min() < 2 <= y.max()],
    }
    found.pop("mrr", None)
    assert found == pytest.approx({name: np.mean(values) for name, values in by_list.items() if values})


def test_mrr_is_the_mean_over_lists_that_have_a_relevant_row():
    third, only, none = ([9, 8, 7], [0, 0, 1], [3]), ([5], [1], [1]), ([2, 1], [0, 0], [2])

    assert summarize(RankingMetrics(relevant=1), third, only, none)["mrr"] == pytest.approx((1 / 3 + 1) / 2)
