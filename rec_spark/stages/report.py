"""A run's report: one self-contained HTML file, which is also logged to MLflow."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from rec_spark import storage
from rec_spark.config.root import Config, LabelledConfig
from rec_spark.errors import listing
from rec_spark.family import family_of
from rec_spark.metrics.definitions import Metric
from rec_spark.metrics.top_k import TREND_WEIGHT
from rec_spark.rendering import render
from rec_spark.stages.charts import chart_images
from rec_spark.stages.prepare import feature_table
from rec_spark.stages.verdict import compared
from rec_spark.workspace.context import Context
from rec_spark.workspace.layout import REPORT
from rec_spark.workspace.manifests import (
    Chart,
    EvaluateManifest,
    EvaluationResults,
    IngestManifest,
    PrepareManifest,
    TrainManifest,
)
from rec_spark.workspace.omissions import Omissions

RANDOM_SPLIT_NOTE = (
    "These figures are from a random split of a timed log, as split.method asks. The model trained on rows later than "
    "those that measure it, so it may do worse on the days to come."
)


def is_random_split_of_timed_log(context: Context, split_name: str | None) -> bool:
    config = context.config
    if not (split_name and isinstance(config, LabelledConfig) and config.time_column):
        return False
    return config.split.method == "random" and split_name not in context.result_of(IngestManifest).sources


def metric_table(evaluation: EvaluationResults, split_name: str) -> tuple[list[str], list[list[object]]]:
    """Return each method's metrics, with the margin of the 95% confidence interval where there is one."""
    rows: list[list[object]] = []
    for name in evaluation.methods["model"]:
        cells: list[object] = [name]
        for method, metrics in evaluation.methods.items():
            interval = evaluation.intervals.get(method, {}).get(name)
            cells.append(f"{metrics[name]:.4f} ± {interval[1] - metrics[name]:.4f}" if interval else metrics.get(name))
        rows.append(cells)
    return [split_name, *evaluation.methods], rows


def slice_table(evaluation: EvaluationResults, metric: str) -> tuple[list[str], list[list[object]]]:
    rows: list[list[object]] = [
        [f"{data.by}: {data.value}", data.count, *(metrics.get(metric) for metrics in data.methods.values())]
        for data in evaluation.slices
    ]
    return [metric, "count", *evaluation.methods], rows


def log_report(
    context: Context, prepared: PrepareManifest, trained: TrainManifest, evaluated: EvaluateManifest
) -> dict[str, str]:
    """Write the report and log it. Return why each part that failed, here or in the evaluation, is left out."""
    config = family_of(context).settled_config(prepared)
    metric = config.gate_metric
    omissions = Omissions(dict(evaluated.omitted))

    def optional(part: str, compute: Callable[[], object]) -> object:
        with omissions.optional(part):
            return compute()
        return None

    parts = {
        "summary": optional("the summary", lambda: _summary(context, prepared, trained, evaluated)) or "",
        "metrics": metric_table(evaluated, evaluated.split) if evaluated.split else None,
        "leaderboard": trained.leaderboard.table() if trained.leaderboard else None,
        "differences": _differences(evaluated, metric),
        "slices": slice_table(evaluated, metric.name) if evaluated.slices else None,
        "backtest": optional("the backtest's charts", lambda: chart_images(_backtest_charts(evaluated, metric.name)))
        or (),
        "learning_curves": optional(
            "the learning curves", lambda: chart_images(_learning_curves(context, config, trained))
        ),
        "charts": optional("the charts", lambda: chart_images(evaluated.charts)),
        "features": feature_table(prepared) if prepared.report else None,
        "model_summary": optional("the model's summary", lambda: _logged_text(context, trained, "model_summary.txt")),
        "sharding_plan": optional("the sharding plan", lambda: _logged_text(context, trained, "sharding_plan.txt")),
    }

    def page() -> str:
        name = context.config.name
        return render(REPORT, name=name, metric=metric.name, evaluated=evaluated, omitted=omissions.reasons, **parts)

    with omissions.optional("the report's copy in MLflow"):
        context.tracking.client.log_text(trained.best.mlflow_run, page(), REPORT)
    with omissions.optional("the report's file"):
        # An earlier run's report must not be taken for this one's.
        storage.remove(context.path(REPORT))
        with storage.atomic_write(context.path(REPORT)) as file:
            file.write(page().encode())
    return omissions.reasons


def _summary(context: Context, prepared: PrepareManifest, trained: TrainManifest, evaluated: EvaluateManifest) -> str:
    outcome = trained.best.outcome
    row_counts = ", ".join(f"{count:,} {split_name}" for split_name, count in prepared.rows.items())
    notes = f" It started from version {prepared.parent.version}." if prepared.parent else ""
    if (trend_weight := outcome.metrics.get(TREND_WEIGHT)) and prepared.trend:
        days = prepared.trend.half_life / 86_400
        notes += f" Its trend has a half-life of {days:.3g} days, and the weight {trend_weight:g}."
    if short_count := prepared.series_tally.get("too_short_to_hold_out"):
        notes += f" {short_count:,} series were too short to hold out, so they are forecast but not measured."
    if evaluated.chosen and evaluated.chosen not in trained.fits and not trained.leaderboard:
        notes += f" The baseline {evaluated.chosen} did better on validation, so it gives the forecasts."
    if trained.refit:
        notes += " These figures are from before its refit on all the rows."
    if is_random_split_of_timed_log(context, evaluated.split):
        notes += f" {RANDOM_SPLIT_NOTE}"
    if trained.leaderboard:
        used = [each.member for each in trained.leaderboard.standings if each.weight and each.member != "blend"]
        return f"{'A blend of ' if len(used) > 1 else ''}{listing(used)}. Rows: {row_counts}.{notes}"
    model_type = context.config.variants()[next(iter(trained.fits))].model["type"]
    return f"{model_type}, exported at step {outcome.best_step:,} of {outcome.steps:,}. Rows: {row_counts}.{notes}"


def _differences(evaluated: EvaluationResults, metric: Metric) -> list[tuple[str, str, str]]:
    rows = []
    for method, differences in evaluated.differences.items():
        if metric.name in differences and (comparison := compared(evaluated, metric, method)):
            low, high = differences[metric.name]
            verdict = "the model is better" if comparison.is_clearly_better else "not clearly different"
            verdict = "the model is worse" if comparison.is_clearly_worse else verdict
            rows.append((method, f"{low:+.4f} to {high:+.4f}", verdict))
    return rows


def _backtest_charts(evaluated: EvaluationResults, metric: str) -> list[Chart]:
    """Chart a forecaster's error by origin and by step ahead."""
    charts = []
    for by in dict.fromkeys(data.by for data in evaluated.slices if evaluated.chosen):
        slices = [data for data in evaluated.slices if data.by == by and metric in data.methods["model"]]
        positions = [float(data.value.split()[0]) for data in slices]
        lines = {name: (positions, [data.methods[name][metric] for data in slices]) for name in evaluated.methods}
        if len(slices) > 1:
            charts.append(Chart(title=f"{metric} by {by}", axes=(by, ""), lines=lines))
    return charts


def _learning_curves(context: Context, config: Config, trained: TrainManifest) -> list[Chart]:
    client = context.tracking.client
    validation_keys = [f"validation/{metric.name}" for metric in config.validation_metrics[:2]]
    charts = []
    for key in ("train/loss", *validation_keys):
        lines = {}
        for name, fit in trained.fits.items():
            # A resumed run logs some steps twice.
            points = {point.step: point.value for point in client.get_metric_history(fit.mlflow_run, key)}
            if points:
                steps = sorted(points)
                lines[name] = ([float(step) for step in steps], [points[step] for step in steps])
        if lines:
            charts.append(Chart(title=key.replace("/", " "), axes=("step", ""), lines=lines))
    return charts


def _logged_text(context: Context, trained: TrainManifest, name: str) -> str | None:
    client = context.tracking.client
    run = trained.best.mlflow_run
    if name not in [artifact.path for artifact in client.list_artifacts(run)]:
        return None
    with context.tracking.as_default(), tempfile.TemporaryDirectory() as folder:
        return Path(client.download_artifacts(run, name, folder)).read_text(encoding="utf-8")
