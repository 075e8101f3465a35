"""What a run produced."""

from html import escape

from rec_spark.records import Document
from rec_spark.terminal import html_table


class Result(Document):
    """It is also the file `summary.json`."""

    model_uri: str
    """The new version, for `mlflow.pyfunc.load_model`."""
    tracking_uri: str
    run_id: str
    metrics: dict[str, float]
    """The model's, and with the prefix `baseline_` the trivial baseline's."""
    metrics_split: str | None
    """`test`, or `validation` where there are no test rows."""
    promoted: bool
    """Whether the new version got the alias."""
    reason: str
    drift: dict[str, dict[str, float]]
    """For each feature, how its null and unknown shares have changed since the run before."""
    unmatched: dict[str, int]
    """For each side table, the rows whose key it lacks."""

    def _repr_html_(self) -> str:
        own = [name.removeprefix("baseline_") for name in self.metrics if name.startswith("baseline_")]
        rows = [(name, self.metrics.get(name), self.metrics[f"baseline_{name}"]) for name in own]
        verdict = f"{'promoted' if self.promoted else 'not promoted'}: {self.reason}"
        table = html_table((self.metrics_split or "", "model", "baseline"), rows)
        return f"<p><b>{escape(self.model_uri)}</b>, {escape(verdict)}.</p>{table}"
