"""Evaluating models that score held-out rows, or rank held-out lists."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from rec_spark.datasets.splitting import SplitRows
from rec_spark.features.fitted import Columns, FittedFeatures, numbers
from rec_spark.lake.inference import sum_task_totals, sum_totals
from rec_spark.lake.splits import ROW_HASH, uniform_draws
from rec_spark.lake.workers import Workers
from rec_spark.lake.xxhash import xxhash64
from rec_spark.members.linear import Linear
from rec_spark.metrics import ScoreMetrics
from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.definitions import CALIBRATION_ERROR
from rec_spark.metrics.intervals import GROUPS, jackknife
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.breakdowns import Breakdown
from rec_spark.recommenders.evaluation.held_out import Models
from rec_spark.tasks.task import LabelStatistics, ScoringTask
from rec_spark.workspace.manifests import Chart, EvaluationResults, Slice

_GROUP = "_rec_spark_group"


class GroundTruth(NamedTuple):
    """What the scores of held-out rows are compared with, and how."""

    labels: Sequence[Target]
    weight: str | None
    task: ScoringTask
    statistics: LabelStatistics
    list_key: str | None
    position: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(
            filter(
                None, [*(label.source for label in self.labels), self.weight, self.position, ROW_HASH, self.list_key]
            )
        )

    def labels_of(self, columns: Columns) -> np.ndarray:
        """Return [B], or [B, T] for several labels."""
        labels = [label.of(columns) for label in self.labels]
        return np.column_stack(labels) if len(labels) > 1 else labels[0]

    def as_shown(
        self, logits: np.ndarray, features: FittedFeatures, effects: Callable[[], np.ndarray], columns: Columns
    ) -> np.ndarray:
        """Add the effect of each row's place, which its label has too. A model that knows no places gets none."""
        if not (self.position and features.positions):
            return logits
        own = effects()[features.positions.indices(numbers(columns[self.position], self.position))]
        return logits + (self.task.rescaled(own) - self.task.rescaled(0 * own)).reshape(logits.shape)

    def weights_of(self, columns: Columns) -> np.ndarray:
        return (
            np.nan_to_num(numbers(columns[self.weight], self.weight))
            if self.weight
            else np.ones(len(columns[ROW_HASH]))
        )


def measure_rows(
    held_out: SplitRows,
    split_name: str,
    stored: Models,
    truth: GroundTruth,
    *,
    effective_row_count: float,
    breakdowns: Sequence[Breakdown] = (),
    linear: Linear | None = None,
    with_charts: bool = False,
) -> EvaluationResults:
    """Evaluate each model and the baselines. The charts and the test against chance are for the first model."""
    task, statistics, list_key = truth.task, truth.statistics, truth.list_key
    metrics = task.metric_accumulator(statistics)
    compact = task.metric_accumulator(statistics, is_compact=True)
    models = [model.on_workers() for model in stored.values()]
    feature_columns = next(iter(stored.values())).features.columns
    names = [*stored, "baseline", "linear"] if linear else [*stored, "baseline"]
    # A cell is one group of the jackknife or one slice. It holds compact totals, and then its number of rows.
    cell_counts = {_GROUP: GROUPS} | {breakdown.column: len(breakdown.values) for breakdown in breakdowns}
    cell_shape = (sum(cell_counts.values()), compact.size + 1)

    def add(totals: np.ndarray, columns: Columns, lengths: np.ndarray | None) -> None:
        labels, weights = truth.labels_of(columns), truth.weights_of(columns)
        groups = xxhash64(columns[list_key or ROW_HASH].to_numpy(), "group") % GROUPS
        columns = {**columns, _GROUP: pa.array(groups)}
        logits = [
            truth.as_shown(
                each.logits(columns), each.encoder.features, partial(getattr, each, "position_effects"), columns
            )
            for each in (model() for model in models)
        ]
        logits.append(task.baseline_logits(statistics, uniform_draws(columns[ROW_HASH].to_numpy(), "order")))
        if linear:
            outputs = task.rescaled(linear.outputs(models[0]().encoder.encode(columns), len(labels))).reshape(
                logits[0].shape
            )
            logits.append(truth.as_shown(outputs, linear.features, lambda: linear.arrays["places"], columns))
        cell_indices = [index for name, count in cell_counts.items() for index in _rows_by_value(columns[name], count)]
        for method_totals, method_logits in zip(totals, logits, strict=True):
            metrics.add(method_totals[: metrics.size], method_logits, labels, lengths, weights)
            for cell, rows in zip(method_totals[metrics.size :].reshape(cell_shape), cell_indices, strict=True):
                compact.add(cell[:-1], method_logits[rows], labels[rows], _lengths_within(lengths, rows), weights[rows])
                cell[-1] += len(rows)

    read = [*feature_columns, *(breakdown.column for breakdown in breakdowns), *truth.columns]
    shape = (len(names), metrics.size + cell_shape[0] * cell_shape[1])
    workers = Workers(on_driver=any(model.workers(held_out.frame.sparkSession).on_driver for model in models))
    if list_key:
        inputs = {name: name for name in read}
        totals = sum_totals(
            held_out.in_split(split_name), inputs, add, shape=shape, workers=workers, list_key=F.col(list_key)
        )
    else:
        totals = sum_task_totals(held_out.in_tasks(read, split_name), add, shape=shape, workers=workers)
    cells = dict(zip(names, totals[:, metrics.size :].reshape(len(names), *cell_shape), strict=True))
    methods = {name: _summary(metrics, row[: metrics.size]) for name, row in zip(names, totals, strict=True)}

    replicates = {name: jackknife(cells[name][:GROUPS, :-1], compact.summarize) for name in names}
    first = methods[names[0]]
    has_curves = with_charts and isinstance(metrics, BinaryMetrics) and first
    return EvaluationResults.with_intervals(
        methods,
        replicates,
        slices=_slices(breakdowns, {name: method_cells[GROUPS:] for name, method_cells in cells.items()}, compact),
        charts=_charts(*BinaryMetrics().curves(totals[0, : metrics.size])) if has_curves else (),
        could_be_luck=task.could_be_luck(first, statistics, rows=effective_row_count),
    )


def _rows_by_value(values: pa.Array, count: int) -> list[np.ndarray]:
    array = np.asarray(values)
    return [np.flatnonzero(array == value) for value in range(count)]


def _lengths_within(lengths: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """Return the lengths of the lists that are left if only these rows are kept."""
    if lengths is None:
        return None
    counts = np.bincount(np.searchsorted(np.cumsum(lengths), rows, side="right"))
    return counts[counts > 0]


def _summary(metrics: ScoreMetrics, totals: np.ndarray) -> dict[str, float]:
    summary = metrics.summarize(totals)
    if isinstance(metrics, BinaryMetrics) and summary:
        summary[CALIBRATION_ERROR.name] = metrics.calibration_error(totals)
    return summary


def _slices(
    breakdowns: Sequence[Breakdown], cells: Mapping[str, np.ndarray], metrics: ScoreMetrics
) -> tuple[Slice, ...]:
    slices = []
    labels = [(breakdown.by, value) for breakdown in breakdowns for value in breakdown.values]
    row_counts = next(iter(cells.values()))[:, -1]
    for index, (by, value) in enumerate(labels):
        if row_counts[index]:
            methods = {name: _summary(metrics, method_cells[index, :-1]) for name, method_cells in cells.items()}
            slices.append(Slice(by=by, value=value, count=int(row_counts[index]), methods=methods))
    return tuple(slices)


def _charts(roc: np.ndarray, calibration: np.ndarray) -> tuple[Chart, ...]:
    predicted, _ = calibration
    diagonal = [float(predicted.min()), float(predicted.max())]
    return (
        Chart(
            title="ROC",
            axes=("false positive rate", "true positive rate"),
            lines={"model": tuple(roc.tolist()), "baseline": ([0, 1], [0, 1])},
        ),
        Chart(
            title="Calibration, by tenth of the rows",
            axes=("predicted", "observed"),
            lines={"model": tuple(calibration.tolist()), "ideal": (diagonal, diagonal)},
        ),
    )
