"""A run's report: one HTML file that needs nothing else, logged to MLflow."""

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
    return [split_name, *methods], [[name, *(own.get(name) for own in methods.values())] for name in methods["model"]]


def log_report(
    context: Context, prepared: PrepareManifest, trained: TrainManifest, evaluated: EvaluateManifest
) -> None:
    config, outcome = context.config, trained.best.outcome
    rows = ", ".join(f"{count:,} {split_name}" for split_name, count in prepared.rows.items())
    start = f" It started from version {prepared.parent.version}." if prepared.parent else ""
    model = config.variants()[next(iter(trained.fits))].model["type"]
    summary = f"{model}, exported at step {outcome.best_step:,} of {outcome.steps:,}. Rows: {rows}.{start}"
    sections = {
        "Metrics": evaluated.split and html_table(*metric_table(evaluated, evaluated.split)),
        "Learning curves": "".join(map(_image, _learning_curves(context, trained))),
        f"On the {evaluated.split} rows": "".join(map(_image, evaluated.charts)),
        "Features": prepared.report and html_table(*feature_table(prepared)),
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
    with storage.replacing(context.path(REPORT)) as file:
        file.write(page.encode())


def _learning_curves(context: Context, trained: TrainManifest) -> list[Chart]:
    charts, client = [], context.tracking.client
    for metric in ("train/loss", *(f"validation/{shown.name}" for shown in context.config.validation_metrics[:2])):
        lines = {}
        for name, fit in trained.fits.items():
            # A resumed run logs some steps twice.
            points = {own.step: own.value for own in client.get_metric_history(fit.mlflow_run, metric)}
            if points:
                lines[name] = ([float(step) for step in sorted(points)], [points[step] for step in sorted(points)])
        charts += [Chart(title=metric.replace("/", " "), axes=("step", ""), lines=lines)] * bool(lines)
    return charts


def _logged_text(context: Context, trained: TrainManifest, name: str) -> str | None:
    client, run = context.tracking.client, trained.best.mlflow_run
    if name not in [own.path for own in client.list_artifacts(run)]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        text = Path(client.download_artifacts(run, name, folder)).read_text(encoding="utf-8")
    return f"<pre>{escape(redacted(text))}</pre>"


def _image(chart: Chart) -> str:
    from matplotlib.figure import Figure

    figure = Figure((4.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, (across, up) in chart.lines.items():
        is_guide, marker = name in ("baseline", "ideal"), "." * (len(up) < 30)
        axes.plot(
            across, up, "--" if is_guide else f"{marker}-", label=name, lw=1.3, color="grey" if is_guide else None
        )
    axes.set_title(chart.title, parse_math=False, fontsize=11)
    axes.set_xlabel(chart.axes[0], parse_math=False)
    axes.set_ylabel(chart.axes[1], parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if len(chart.lines) > 1:
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return (
        f'<img alt="{escape(chart.title)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
    )
