"""Drawing a report's charts."""

import base64
import io
from collections.abc import Iterable

from rec_spark.workspace.manifests import Chart


def chart_images(charts: Iterable[Chart]) -> list[tuple[str, str]]:
    """Return each chart's title, and its SVG in base 64."""
    return [(chart.title, base64.b64encode(_svg(chart)).decode()) for chart in charts]


def _svg(chart: Chart) -> bytes:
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
    return svg.getvalue()
