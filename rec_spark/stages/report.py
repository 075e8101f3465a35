"""A run's report: one self-contained HTML file, which is also logged to MLflow."""

import base64
import io
import tempfile
from html import escape
from pathlib import Path

from rec_spark import storage
from rec_spark.errors import redacted
from rec_spark.stages.prepare import feature_table
from rec_spark.terminal import html_table
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Chart, EvaluateManifest, EvaluationResults, PrepareManifest, TrainManifest

REPORT = "report.html"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1120px; margin: 2em auto;
       padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5dae1 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .9em; text-align: right; border-bottom: 1px solid #e8ebef }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { width: 360px; max-width: 100% }
pre { overflow-x: auto; font-size: 13px }
"""


def metric_table(evaluation: EvaluationResults, split_name: str) -> tuple[list[str], list[list[object]]]:
    methods = evaluation.methods
    headings = [split_name, *methods]
    rows: list[list[object]] = [
        [name, *(metrics.get(name) for metrics in methods.values())] for name in methods["model"]
    ]
    return headings, rows


def log_report(
    context: Context, prepared: PrepareManifest, trained: TrainManifest, evaluated: EvaluateManifest
) -> None:
    config = context.config
    outcome = trained.best.outcome
    row_counts = ", ".join(f"{count:,} {split_name}" for split_name, count in prepared.rows.items())
    warm_start = f" It started from version {prepared.parent.version}." if prepared.parent else ""
    best_name = next(iter(trained.fits))
    model_type = config.variants()[best_name].model["type"]
    summary = (
        f"{model_type}, exported at step {outcome.best_step:,} of {outcome.steps:,}. Rows: {row_counts}.{warm_start}"
    )
    sections = {
        "Metrics": html_table(*metric_table(evaluated, evaluated.split)) if evaluated.split else None,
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
    for name, (x_values, y_values) in chart.lines.items():
        if name in ("baseline", "ideal"):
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
