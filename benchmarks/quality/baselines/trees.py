"""LightGBM, with the size and the number of its trees chosen on validation rows."""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.quality.baselines.features import tree_features
from benchmarks.quality.measures import TOP, binary_labels
from benchmarks.quality.splits import hold_out

LEAVES = (4, 16, 64)
MOST_TREES = 2000
PATIENCE = 50
PARAMETERS = {
    "learning_rate": 0.05,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.6,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "num_threads": 1,
    "deterministic": True,
    "force_row_wise": True,
    "verbosity": -1,
}


def boosted_trees(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    return _fit_and_score(train, test, binary_labels, {"objective": "binary", "seed": seed})


def lambdarank(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    objective = {"objective": "lambdarank", "eval_at": [TOP], "seed": seed}
    # LightGBM needs each list's rows to be adjacent.
    by_user = train.sort_values("userId", kind="stable")
    return _fit_and_score(by_user, test, lambda rows: rows.rating.to_numpy(), objective)


def _fit_and_score(
    train: pd.DataFrame, test: pd.DataFrame, labels_of: Callable[[pd.DataFrame], np.ndarray], objective: dict[str, Any]
) -> pd.DataFrame:
    seed = objective["seed"]
    is_ranking = objective["objective"] == "lambdarank"

    def dataset(matrix: np.ndarray, rows: pd.DataFrame) -> lightgbm.Dataset:
        list_lengths = rows.groupby("userId", sort=False).size().to_numpy() if is_ranking else None
        return lightgbm.Dataset(matrix, labels_of(rows), group=list_lengths)

    fitting, validation = hold_out(train, seed=seed)
    fitting_matrix, validation_matrix = tree_features(fitting, labels_of(fitting), validation, seed=seed)
    trials = []
    for leaves in LEAVES:
        booster = lightgbm.train(
            {**PARAMETERS, **objective, "num_leaves": leaves},
            dataset(fitting_matrix, fitting),
            num_boost_round=MOST_TREES,
            valid_sets=[dataset(validation_matrix, validation)],
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        )
        (validation_score,) = booster.best_score["valid_0"].values()
        trials.append((validation_score, leaves, booster.best_iteration))
    _, leaves, trees = max(trials) if is_ranking else min(trials)

    train_matrix, test_matrix = tree_features(train, labels_of(train), test, seed=seed)
    parameters = {**PARAMETERS, **objective, "num_leaves": leaves}
    booster = lightgbm.train(parameters, dataset(train_matrix, train), num_boost_round=trees)
    return test[["row"]].assign(score=booster.predict(test_matrix))
