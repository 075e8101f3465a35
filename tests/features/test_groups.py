import numpy as np
import pandas as pd
import pytest

from rec_spark.features.groups import best_within


@pytest.mark.parametrize("top", [1, 5, 1000])
def test_each_groups_best_are_those_of_a_full_sort(top):
    generator = np.random.default_rng(top)
    groups = np.sort(generator.geometric(0.3, 500))
    rows = pd.DataFrame({"group": groups, "score": generator.integers(9, size=500), "tie": generator.permutation(500)})

    best = best_within(groups, rows.score.to_numpy(), rows.tie.to_numpy(), top)

    ordered = rows.sort_values(["group", "score", "tie"], ascending=[True, False, True])
    assert best.tolist() == ordered.groupby("group").head(top).index.tolist()
