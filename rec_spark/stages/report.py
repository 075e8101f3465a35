"""A run's report: one self-contained HTML file, which is also logged to MLflow."""

import base64
import io
import tempfile
from collections.abc import Mapping, Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path

from rec_spark import storage
from rec_spark.errors import redacted
from rec_spark.metrics.definitions import Metric
from rec_spark.metrics.top_k import TREND_WEIGHT
from rec_spark.stages.prepare import feature_table
from rec_spark.terminal import html_table
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    Chart,
    EvaluateManifest,
    EvaluationResults,
    Example,
    PrepareManifest,
    TrainManifest,
)

REPORT = "report.html"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1120px; margin: 2em auto;
       padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5dae1 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .9em; text-align: right; border-bottom: 1px solid #e8ebef }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.examples th, .examples td { text-align: left; font-size: 13px }
img { width: 360px; max-width: 100% }
pre { overflow-x: auto; font-size: 13px }
"""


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
) -> None:
    config = context.config
    outcome = trained.best.outcome
    row_counts = ", ".join(f"{count:,} {split_name}" for split_name, count in prepared.rows.items())
    notes = f" It started from version {prepared.parent.version}." if prepared.parent else ""
    if (trend_weight := outcome.metrics.get(TREND_WEIGHT)) and prepared.recency:
        days = prepared.recency.half_life / 86_400
        notes += f" Its trend has a half-life of {days:.3g} days, and the weight {trend_weight:g}."
    if short_count := prepared.counts.get("too_short_to_hold_out"):
        notes += f" {short_count:,} series were too short to hold out, so they are forecast but not measured."
    if evaluated.chosen and evaluated.chosen not in trained.fits:
        notes += f" The baseline {evaluated.chosen} did better on validation, so it gives the forecasts."
    if trained.refit:
        notes += " These figures are from before its refit on all the rows."
    best_name = next(iter(trained.fits))
    model_type = config.variants()[best_name].model["type"]
    summary = f"{model_type}, exported at step {outcome.best_step:,} of {outcome.steps:,}. Rows: {row_counts}.{notes}"
    sections = {
        "Metrics": _metrics_section(evaluated, config.gate_metric) if evaluated.split else None,
        "Breakdown": _slices_section(evaluated, config.gate_metric.name) if evaluated.slices else None,
        "Examples": _examples_section(evaluated.examples) if evaluated.examples else None,
        "Which features matter": _importances_section(evaluated.importances) if evaluated.importances else None,
        "Learning curves": "".join(map(_image, _learning_curves(context, trained))),
        f"On the {evaluated.split} rows": "".join(map(_image, evaluated.charts)),
        "Features": html_table(*feature_table(prepared)) if prepared.report else None,
        "Model": _logged_text(context, trained, "model_summary.txt"),
        "Sharding plan": _logged_text(context, trained, "sharding_plan.txt"),
    }
    body = "".join(f"<h2>{title}</h2>{content}" for title, content in sections.items() if content)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(config.name)}</title><style>{_STYLE}</style>"
        f"<h1>{escape(config.name)}</h1><p>{escape(summary)}</p>{body}</html>"
    )
    context.tracking.client.log_text(trained.best.mlflow_run, page, REPORT)
    with storage.atomic_write(context.path(REPORT)) as file:
        file.write(page.encode())


def _metrics_section(evaluated: EvaluateManifest, metric: Metric) -> str:
    section = html_table(*metric_table(evaluated, str(evaluated.split)))
    verdicts = []
    for method, differences in evaluated.differences.items():
        if metric.name in differences:
            low, high = differences[metric.name]
            worst, best = sorted(map(metric.merit, (low, high)))
            verdict = "not clearly different"
            if worst > 0 or best < 0:
                verdict = "the model is better" if worst > 0 else "the model is worse"
            verdicts.append((method, f"{low:+.4f} to {high:+.4f}", verdict))
    if not verdicts:
        return section
    return (
        f"{section}<p>The margins are those of 95% confidence intervals. <i>baseline</i> is the prior, a random order, "
        "or the most popular items. All methods are measured on the same rows, so their differences are more certain "
        f"than their margins suggest.</p>{html_table(('against', f'difference in {metric.name}', ''), verdicts)}"
    )


def _slices_section(evaluated: EvaluateManifest, metric: str) -> str:
    if evaluated.chosen:
        return _backtest_section(evaluated, metric)
    explanation = (
        "An id is new if it has no training row. The head is the fifth of the ids with the most training rows."
    )
    return f"{html_table(*slice_table(evaluated, metric))}<p>{explanation}</p>"


def _importances_section(importances: Mapping[str, float]) -> str:
    explanation = "Each figure is how much worse the first validation metric gets when that feature is shuffled."
    return f"{html_table(('feature', 'importance'), list(importances.items()))}<p>{explanation}</p>"


def _backtest_section(evaluated: EvaluateManifest, metric: str) -> str:
    """Chart a forecaster's error by origin and by step ahead, above the table of the same figures."""
    charts = []
    for by in dict.fromkeys(data.by for data in evaluated.slices):
        slices = [data for data in evaluated.slices if data.by == by and metric in data.methods["model"]]
        positions = [float(data.value.split()[0]) for data in slices]
        lines = {name: (positions, [data.methods[name][metric] for data in slices]) for name in evaluated.methods}
        if len(slices) > 1:
            charts.append(Chart(title=f"{metric} by {by}", axes=(by, ""), lines=lines))
    explanation = "Origins are numbered from the earliest. <i>baseline</i> is the seasonal naive forecast."
    table = html_table(*slice_table(evaluated, metric))
    return f"{''.join(map(_image, charts))}<p>{explanation}</p><details><summary>Figures</summary>{table}</details>"


def _examples_section(examples: Sequence[Example]) -> str:
    def items_cell(items: Sequence[str], hits: Sequence[bool]) -> str:
        texts = [escape(redacted(item)) for item in items]
        marked = [f"<mark>{text}</mark>" if is_hit else text for text, is_hit in zip_longest(texts, hits)]
        return f"<td>{' · '.join(marked)}</td>"

    rows = "".join(
        f"<tr><td>{escape(example.user)}</td>{items_cell(example.recent, ())}"
        f"{items_cell(example.recommended, example.hits)}</tr>"
        for example in examples
    )
    return (
        "<p>These users were picked at random. An item is <mark>marked</mark> if the user went on to take it.</p>"
        f'<table class="examples"><tr><th>user</th><th>latest items</th><th>recommended</th></tr>{rows}</table>'
    )


def _learning_curves(context: Context, trained: TrainManifest) -> list[Chart]:
    client = context.tracking.client
    validation_keys = [f"validation/{metric.name}" for metric in context.config.validation_metrics[:2]]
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
    with tempfile.TemporaryDirectory() as folder:
        text = Path(client.download_artifacts(run, name, folder)).read_text(encoding="utf-8")
    return f"<pre>{escape(redacted(text))}</pre>"


def _image(chart: Chart) -> str:
    from matplotlib.figure import Figure

    figure = Figure((4.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, (x_values, lows, highs) in chart.bands.items():
        # A band belongs to the second line, which follows the actual values.
        axes.fill_between(x_values, lows, highs, label=name, color="C1", alpha=0.2, lw=0)
    for name, (x_values, y_values) in chart.lines.items():
        if name in ("baseline", "ideal") and not chart.bands:
            axes.plot(x_values, y_values, "--", label=name, lw=1.3, color="grey")
        else:
            style = ".-" if len(y_values) < 30 else "-"
            axes.plot(x_values, y_values, style, label=name, lw=1.3)
    axes.set_title(chart.title, parse_math=False, fontsize=11)
    x_label, y_label = chart.axes
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if len(chart.lines) > 1:
        axes.legend(frameon=False, fontsize=8)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(chart.title)}" src="data:image/svg+xml;base64,{encoded}">'
