"""Choosing between the best member that scores rows and their blend."""

import numpy as np
from scipy.special import expit

from rec_spark.members.row_blend import RowValidation
from rec_spark.members.row_member import RowSample
from rec_spark.metrics.definitions import BINARY_METRICS
from rec_spark.tasks import task_for
from rec_spark.tasks.task import LABEL, LabelStatistics

LOG_LOSS = next(each for each in BINARY_METRICS if each.name == "log_loss")


def chosen(errors, seed, count=1500):
    """Each member knows the true logit, with an error of its own."""
    generator = np.random.default_rng(seed)
    logits = generator.standard_normal(count) - 1
    labels = (generator.random(count) < expit(logits)).astype(np.float32)
    sample = RowSample({LABEL: labels}, labels[:, None], np.ones(count, np.float32), None, [False])
    validation = RowValidation(sample, task_for("bce"), LabelStatistics(mean=float(labels.mean())), LOG_LOSS)
    outputs = {name: (logits + error * generator.standard_normal(count))[:, None] for name, error in errors.items()}
    return validation.choose(outputs)[0].weights


def test_equally_good_members_are_mostly_blended_although_one_leads_by_luck():
    """Against the member that leads on the very rows that judge it, 3 of these 20 blends would win."""
    counts = [len(chosen(dict.fromkeys("abc", 0.15), seed)) for seed in range(20)]

    assert sum(count > 1 for count in counts) >= 10


def test_a_far_better_member_has_most_of_the_weight():
    weights = chosen({"good": 0.0, "poor": 2.0}, 0)

    assert weights["good"][0] > 5 * weights.get("poor", (0,))[0]
