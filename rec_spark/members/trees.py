"""LightGBM's gradient-boosted trees, on the numbers and on each id's count and mean labels.

Shapes use B for the rows, and T for the labels.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.machine import usable_cores
from rec_spark.members.linear import Linear
from rec_spark.members.row_member import RowMember, RowSample, Settings, counted_positions

_FOLDS = 5
# An id's mean label starts from this many imaginary rows at the overall mean.
_PRIOR_ROWS = 10
# A feature with no more ids than this is also an input itself, so that the trees can pair its ids with others.
_MOST_CATEGORIES = 64
_MOST_TREES = 1000
_DEFAULT_TREES = 200
_PATIENCE = 50
_FEW_ROWS = 50_000


class Trees(RowMember):
    """An id's `values` are its rows' weight, and for each label their summed difference from the mean."""

    @classmethod
    def fit(
        cls, features: FittedFeatures, training: RowSample, validation: RowSample | None, settings: Settings
    ) -> "Trees":
        import lightgbm

        positions = counted_positions(features)
        arrays = {f"ids{each}": np.unique(training.encoded[layout.ids_column(each)]) for each in positions}
        member = cls(features, arrays, {})
        centred = np.nan_to_num(training.labels - np.nanmean(training.labels, axis=0))
        addends = training.weights[:, None] * np.column_stack([np.ones(training.count), centred])
        folds, statistics = training.units % _FOLDS, []
        for position in positions:
            one_hot = member.one_hot(position, training.encoded, training.count)
            totals = arrays[f"values{position}"] = (one_hot.T @ addends).astype(np.float32)
            # A training row must not see its own label, so its means are those of the other folds.
            means = np.zeros(centred.shape)
            for fold in range(_FOLDS):
                own = one_hot[folds == fold]
                means[folds == fold] = own @ _means(totals - own.T @ addends[folds == fold])
            statistics += [np.maximum(one_hot @ totals[:, :1] - addends[:, :1], 0), means]
        inputs = member._with_plain_inputs(statistics, training.encoded, training.count)
        # With `label.position`, the trees start from the effect that the linear model finds for each place.
        places = (
            Linear.fit(features, training, None, {}).arrays["places"]
            if features.positions
            else np.zeros((0, centred.shape[1]))
        )
        categorical = list(range(inputs.shape[1] - len(member._few_ids), inputs.shape[1]))

        def dataset(sample: RowSample, values: np.ndarray, index: int) -> Any:
            examples = sample.of_label(
                index, np.column_stack([sample.place_matrix(features) @ places[:, index], values])
            )
            labels = examples.labels if sample.lengths is None else np.minimum(np.ceil(examples.labels), 30)
            offsets = examples.inputs[:, 0] if features.positions else None
            return lightgbm.Dataset(
                examples.inputs[:, 1:],
                labels,
                weight=examples.weights,
                group=sample.lengths,
                init_score=offsets,
                categorical_feature=categorical,
            )

        counts = []
        for index, count in enumerate(settings.get("trees") or [None] * centred.shape[1]):
            stops_early = validation is not None and count is None
            booster = lightgbm.train(
                _parameters(training, index),
                dataset(training, inputs, index),
                _MOST_TREES if stops_early else count or _DEFAULT_TREES,
                [dataset(validation, member._inputs(validation.encoded, validation.count), index)]
                if validation and stops_early
                else None,
                callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)] if stops_early else None,
            )
            counts.append(booster.best_iteration or booster.current_iteration())
            arrays[f"trees{index}"] = np.frombuffer(booster.model_to_string().encode(), np.uint8)
        return cls(features, arrays | {"places": places.astype(np.float32)}, {"trees": counts})

    def outputs(self, encoded: Encoded, row_count: int) -> np.ndarray:
        inputs = self._inputs(encoded, row_count)
        return np.column_stack([booster.predict(inputs, raw_score=True, num_threads=1) for booster in self._boosters])

    @cached_property
    def _boosters(self) -> list[Any]:
        import lightgbm

        texts = [self.arrays[f"trees{index}"].tobytes().decode() for index in range(len(self.settings["trees"]))]
        return [lightgbm.Booster(model_str=text) for text in texts]

    @cached_property
    def _few_ids(self) -> list[int]:
        features = self.features.ids
        return [
            each
            for each in counted_positions(self.features)
            if features[each].kind != "multi_hot" and features[each].rows <= _MOST_CATEGORIES
        ]

    @cached_property
    def _tables(self) -> dict[int, np.ndarray]:
        totals = {position: self.arrays[f"values{position}"] for position in counted_positions(self.features)}
        return {position: np.column_stack([each[:, 0], _means(each)]) for position, each in totals.items()}

    def _inputs(self, encoded: Encoded, row_count: int) -> np.ndarray:
        statistics = [self.one_hot(position, encoded, row_count) @ table for position, table in self._tables.items()]
        return self._with_plain_inputs(statistics, encoded, row_count)

    def _with_plain_inputs(self, statistics: Sequence[np.ndarray], encoded: Encoded, row_count: int) -> np.ndarray:
        ids = [encoded[layout.ids_column(position)] for position in self._few_ids]
        return np.column_stack([layout.numeric_matrix(encoded, self.features, row_count), *statistics, *ids]).astype(
            np.float32
        )


def _means(totals: np.ndarray) -> np.ndarray:
    return totals[:, 1:] / (totals[:, :1] + _PRIOR_ROWS)


def _parameters(training: RowSample, index: int) -> dict[str, Any]:
    objective = "lambdarank" if training.lengths is not None else "l2" if training.is_regression[index] else "binary"
    is_small = training.count < _FEW_ROWS
    return {
        "objective": objective,
        "eval_at": [10],
        "learning_rate": 0.03 if is_small else 0.06,
        "num_leaves": 15 if is_small else 31,
        # On few rows, random thresholds overfit less than the best ones.
        "extra_trees": is_small,
        "min_data_in_leaf": 50,
        "feature_fraction_bynode": 0.6,
        "lambda_l2": 10,
        "num_threads": usable_cores(),
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
    }
