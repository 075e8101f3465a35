"""Measuring models by their scores of the held-out rows, beside the trivial baseline and the linear model."""

from collections.abc import Collection, Sequence

import numpy as np

from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake.encoded_table import partition_row_groups
from rec_spark.lake.parquet import materialized
from rec_spark.members.linear import Linear
from rec_spark.members.row_member import RowSample
from rec_spark.past.weights import effective_rows, row_weight
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.held_out import BREAKDOWNS, IMPORTANCES, HeldOut, Models
from rec_spark.recommenders.evaluation.importance import permutation_importance
from rec_spark.recommenders.evaluation.row_metrics import GroundTruth, measure_rows
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.tasks import task_for
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.tasks.task import ScoringTask
from rec_spark.workspace.manifests import Chart, EvaluationResults

_CHARTS, _LINEAR = "the charts", "the baseline linear"
_LINEAR_ROWS = 200_000


def measure_scores(held_out: HeldOut, models: Models) -> EvaluationResults:
    config, omissions, split_name = held_out.config, held_out.omissions, held_out.split_name
    model = next(iter(models.values()))
    rows = held_out.all_rows(model)
    truth = _ground_truth(held_out, model, rows)
    row_count = held_out.prepared.rows[split_name]
    effective_count = effective_rows(rows.in_split(split_name), row_weight(config.label)) if truth.weight else row_count
    frame = held_out.with_past(rows, model)
    parts, linear = [], None
    if not held_out.is_brief:
        parts = [BREAKDOWNS, _CHARTS]
        if model.history and not model.features.counts:
            frame = materialized(frame, f"{held_out.scratch}/held-out")
        if not truth.task.has_lists:
            with omissions.optional(_LINEAR):
                linear = _linear_model(held_out, model)
                parts.append(_LINEAR)

    def measure(parts: Collection[str]) -> EvaluationResults:
        user, item = config.user_and_item(rows.columns)
        sliced, breakdowns = held_out.with_breakdowns(frame, rows, user, item) if BREAKDOWNS in parts else (frame, [])
        # Rows that need no join and no window are read from the ingested files.
        is_as_stored = not (breakdowns or model.history or model.features.counts)
        return measure_rows(
            rows if is_as_stored else rows.with_frame(sliced),
            split_name,
            models,
            truth,
            effective_row_count=effective_count,
            breakdowns=breakdowns,
            linear=linear if _LINEAR in parts else None,
            with_charts=_CHARTS in parts,
        )

    results, importances = omissions.with_working_parts(parts, measure), {}
    if not held_out.is_brief:
        with omissions.optional(IMPORTANCES):
            importances = permutation_importance(frame, model, truth, row_count=row_count)
        if model.features.positions:
            with omissions.optional("the effect of the place"):
                results = results.model_copy(update={"charts": (*results.charts, _position_chart(model))})
    return results.model_copy(update={"importances": importances})


def _position_chart(model: StoredRecommender) -> Chart:
    positions, odds = model.features.positions, np.exp(model.on_workers()().position_effects)
    assert positions is not None
    places = [float(positions.first + index) for index in range(positions.count)]
    names = [label.column for label in model.features.labels] or ["model"]
    lines = {name: (places, each.tolist()) for name, each in zip(names, odds.T, strict=True)}
    return Chart(title="The effect of the place", axes=(positions.column, "odds, against the first place"), lines=lines)


def _ground_truth(held_out: HeldOut, model: StoredRecommender, rows: SplitRows) -> GroundTruth:
    config, prepared = held_out.config, held_out.prepared
    labels = FittedFeatures.read(held_out.context.path(prepared.features, FILE_NAME)).labels
    if _label_kinds(model.features.labels) != _label_kinds(labels):
        raise RecSparkError("it predicts other labels")
    task = task_for(config.model.loss, has_lists=config.task.has_lists, labels=labels)
    assert isinstance(task, ScoringTask)
    targets = [Target(each.column, each.threshold) for each in labels]
    targets = targets or [Target(str(config.label.column), prepared.label.threshold)]
    return GroundTruth(targets, config.label.weight, task, prepared.label, rows.list_key, config.label.position)


def _label_kinds(labels: Sequence[FittedLabel]) -> list[tuple[str, str]]:
    """One binary label gives the same scores whether `label` or `labels` names it."""
    return [(label.column, label.kind) for label in labels if len(labels) > 1 or label.kind != "binary"]


def _linear_model(held_out: HeldOut, model: StoredRecommender) -> Linear | None:
    prepared = held_out.prepared
    groups = partition_row_groups(held_out.context.resolved(prepared.table))
    training, validation = (
        RowSample.read(groups.get(name, ()), model.features, prepared.label, most_rows=_LINEAR_ROWS)
        for name in ("train", "validation")
    )
    has_both_labels = training and all(len(np.unique(each[np.isfinite(each)])) > 1 for each in training.labels.T)
    return Linear.fit(model.features, training, validation, {}) if training and has_both_labels else None
