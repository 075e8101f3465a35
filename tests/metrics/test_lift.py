"""Arms and the intervals of their lift, on simulated experiments and against hand calculation."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from rec_spark import RecSparkError, assign_arms
from rec_spark.metrics.lift import Rate, is_sample_ratio_mismatch, lift, users_needed

ARMS = {"champion": 0.7, "challenger": 0.3}


@pytest.mark.parametrize("true_lift", [0, 0.15])
def test_the_intervals_cover_the_true_lift_of_unequal_users_nineteen_times_in_twenty(true_lift):
    """The share in 200 experiments has a standard error of 1.5 points, so this takes five times as many."""
    generator, covered = np.random.default_rng(0), []
    for experiment in range(1000):
        # Most users seldom buy, and a few nearly always do.
        chances = 0.85 * generator.beta(0.3, 1.5, 4000)
        is_treated = np.array(assign_arms(pa.array(np.arange(4000)), ARMS, salt=str(experiment))) == "challenger"
        bought = generator.random(4000) < chances * (1 + true_lift * is_treated)
        _, low, high = lift(*(Rate(int(bought[arm].sum()), int(arm.sum())) for arm in (is_treated, ~is_treated)))
        covered.append(low <= true_lift <= high)

    assert 0.93 <= np.mean(covered) <= 0.97


def test_a_small_case_agrees_with_scipy_and_with_katzs_formula():
    error = stats.norm.ppf(0.975) * np.sqrt(1 / 30 - 1 / 100 + 1 / 40 - 1 / 200)
    scipys = stats.contingency.relative_risk(30, 100, 40, 200).confidence_interval()

    found = lift(Rate(30, 100), Rate(40, 200))

    assert found == pytest.approx((0.5, 1.5 * np.exp(-error) - 1, 1.5 * np.exp(error) - 1))
    assert found[1:] == pytest.approx(np.subtract(scipys, 1))
    assert lift(Rate(3, 10), Rate(0, 10)) is None


def test_the_users_that_a_lift_needs_show_it_four_times_in_five():
    generator, users = np.random.default_rng(0), users_needed(0.2, 0.1, share=0.3, control_share=0.7)
    sizes = round(0.3 * users), round(0.7 * users)

    lows = [
        lift(*(Rate(int(generator.binomial(size, rate)), size) for size, rate in zip(sizes, (0.22, 0.2), strict=True)))[
            1
        ]
        for _ in range(1000)
    ]

    assert np.mean(np.array(lows) > 0) == pytest.approx(0.8, abs=0.04)


def test_sizes_that_chance_explains_are_no_mismatch():
    assert not is_sample_ratio_mismatch([8950, 1050], [0.9, 0.1])
    assert is_sample_ratio_mismatch([9150, 850], [0.9, 0.1])


def test_a_user_keeps_their_arm_and_few_move_when_a_share_grows():
    def arms(shares, salt="a"):
        return np.array(assign_arms(range(20_000), shares, salt=salt))

    small, large = arms("champion=0.9,challenger=0.1"), arms(ARMS)

    assert np.mean(large == "challenger") == pytest.approx(0.3, abs=0.01)
    assert (large[small == "challenger"] == "challenger").all()
    assert (large == arms({"challenger": 0.3, "champion": 0.7})).all()
    assert np.mean(large == arms(ARMS, "b")) == pytest.approx(0.7**2 + 0.3**2, abs=0.015)
    assert assign_arms([f"{user}.0" for user in range(50)], ARMS, salt="a") == large[:50].tolist()


@pytest.mark.parametrize("arms", ["a=0.5", "a=0.5,a=0.5", "a=1.5,b=-0.5", "a,b", "a=nan,b=1"])
def test_shares_that_are_no_split_are_refused(arms):
    with pytest.raises(RecSparkError, match="add up to 1"):
        assign_arms([1], arms, salt="")
