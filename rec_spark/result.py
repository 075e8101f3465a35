"""The summary of a pipeline run."""

from rec_spark.records import Document
from rec_spark.rendering import render
from rec_spark.workspace.manifests import Slice, Standing


class Result(Document):
    """What `run`, `register` and `tune` return. The same fields are written to `<workspace>/<name>/summary.json`."""

    model_uri: str
    """The URI of the new version, for `mlflow.pyfunc.load_model`."""
    tracking_uri: str
    """The MLflow tracking store, without any password."""
    run_id: str
    """The MLflow run that trained the model."""
    metrics: dict[str, float]
    """The model's metrics, and the baselines' with prefixes such as `baseline_` and `trending_`."""
    metrics_split: str | None
    """The split that was measured: `test`, or `validation` if there are no test rows."""
    metrics_before_refit: bool = False
    """Whether the metrics are those of the model before its refit on all the rows. The refit is what is registered."""
    random_split_of_timed_log: bool = False
    """Whether the rows have times but were split at random, so that the model trained on rows later than its test's."""
    omitted: dict[str, str] = {}
    """Why each baseline or part of the report that failed was left out."""
    intervals: dict[str, tuple[float, float]] = {}
    """The 95% confidence intervals of `metrics`, under the same names."""
    slices: tuple[Slice, ...] = ()
    """The metrics for new and known users, head and tail items, and each value of `evaluate.by`. A forecaster's
    are for each origin and each step ahead."""
    chosen: str | None = None
    """For a forecaster, the method that gives `forecast`, or `blend`."""
    counts: dict[str, int] = {}
    """For a forecaster, the numbers of series, of those too short to hold out, and of absent steps."""
    members: tuple[Standing, ...] = ()
    """For `auto` and the simple models, the leaderboard: each `member`'s validation `figure`, `weight` and costs."""
    promoted: bool
    """Whether the new version got the alias."""
    reason: str
    """Why the version got the alias, or did not."""
    drift: dict[str, dict[str, float]]
    """For each feature, how its null and unknown shares have changed since the previous run."""
    rejected: int = 0
    """The number of unreadable rows, in all the sources, that `data.max_rejected` allowed to be left out."""
    unmatched: dict[str, int]
    """For each side table, the number of rows that have no match in it."""
    ids_added: dict[str, int] = {}
    """In a warm start, the number of ids that each feature has gained."""
    ids_retired: dict[str, int] = {}
    """In a warm start, the number of each feature's ids that have given up their rows."""
    importances: dict[str, float] = {}
    """For a ranker, how much worse its first validation metric gets on the held-out rows if a feature is shuffled."""

    def _repr_html_(self) -> str:
        names = [name.removeprefix("baseline_") for name in self.metrics if name.startswith("baseline_")]
        rows = [(name, self.metrics.get(name), self.metrics[f"baseline_{name}"]) for name in names]
        return render("result.html", result=self, rows=rows)
