"""The gate's decisions, as functions of metrics and their intervals."""

from collections.abc import Sequence
from typing import NamedTuple

from rec_spark.metrics.definitions import Metric
from rec_spark.workspace.manifests import EvaluationResults

_BASELINE_TITLES = {
    "baseline": "the trivial baseline",
    "linear": "the linear model",
    "trending": "the trending list",
    "buy_it_again": "buy-it-again",
    "after_last_item": "what follows the last item",
    "als": "ALS",
}


class Verdict(NamedTuple):
    promoted: bool
    reason: str


class Comparison(NamedTuple):
    """The model's value of a metric, beside that of another method on the same rows."""

    model: float
    other: float
    gain: float
    """How much better the model is."""
    interval: tuple[float, float]
    """The 95% confidence interval of the gain. It is the gain alone for a metric that has no interval."""

    @property
    def is_clearly_worse(self) -> bool:
        return self.interval[1] < 0

    @property
    def is_clearly_better(self) -> bool:
        return self.interval[0] > 0

    @property
    def figures(self) -> str:
        is_noise = self.interval[0] < 0 < self.interval[1]
        return f"{self.model:.4f} against {self.other:.4f}{', which is within the noise' if is_noise else ''}"


def compared(results: EvaluationResults, metric: Metric, method: str) -> Comparison | None:
    """Return None unless both the model and the other method have a value of the metric."""
    model, other = (results.methods.get(name, {}).get(metric.name) for name in ("model", method))
    if model is None or other is None:
        return None
    difference = model - other
    low, high = sorted(map(metric.merit, results.differences.get(method, {}).get(metric.name, [difference] * 2)))
    return Comparison(model, other, metric.merit(difference), (low, high))


def baseline_title(method: str) -> str | None:
    """Return what messages call a method that the model is expected to beat, or None for any other method."""
    return method.replace("_alone", " alone") if method.endswith("_alone") else _BASELINE_TITLES.get(method)


def unbeaten_baselines(results: EvaluationResults, metric: Metric) -> dict[str, Comparison]:
    comparisons = {method: compared(results, metric, method) for method in results.methods if baseline_title(method)}
    return {method: each for method, each in comparisons.items() if each and each.gain <= 0}


def first_verdict(evaluated: EvaluationResults, metric: Metric) -> Verdict:
    """With no champion, a version is promoted unless it is clearly worse than the trivial baseline."""
    trivial = compared(evaluated, metric, "baseline")
    if trivial and trivial.is_clearly_worse:
        return Verdict(False, f"its {metric.name} is clearly worse than the trivial baseline's, {trivial.figures}")
    if losses := _losses(evaluated, metric):
        return Verdict(True, f"there is no champion{losses}")
    if trivial is None:
        return Verdict(True, f"there is no champion, and it has no {metric.name} to compare with a baseline's")
    return Verdict(True, f"there is no champion, and its {metric.name} is {trivial.figures}, for the trivial baseline")


def later_verdict(
    evaluated: EvaluationResults,
    paired: EvaluationResults | None,
    metric: Metric,
    *,
    split_name: str,
    champion: str,
    champion_could_be_luck: bool = False,
    min_delta: float | None = None,
    guarded: Sequence[Metric] = (),
) -> Verdict:
    """`paired` has `model` and `champion` on the rows that neither trained on. `champion` is a name for messages."""
    comparison = compared(paired, metric, "champion") if paired else None
    if paired is None or comparison is None:
        return without_comparison(
            f"there are no {split_name} rows that neither it nor {champion} trained on, or too few for {metric.name}"
        )
    figures = (
        f"on the {split_name} rows that neither trained on, its {metric.name} is {comparison.model:.4f}, and that of "
        f"{champion} is {comparison.other:.4f}"
    )
    for each in guarded:
        if (guard := compared(paired, each, "champion")) and guard.gain < 0:
            return Verdict(False, f"its {each.name} is worse, {guard.figures}; {figures}")
    # If a night's labels are noise, the champion fails on them too, so keeping up with it proves nothing.
    if evaluated.could_be_luck and not champion_could_be_luck:
        return Verdict(False, f"it is not clearly better than chance on the {split_name} rows; {figures}")
    if min_delta is not None:
        promoted, reason = comparison.gain >= min_delta, f"{figures}, with a min_delta of {min_delta:g}"
    elif comparison.is_clearly_worse:
        promoted, reason = False, f"it is clearly worse than the champion: {figures}"
    else:
        standing = "better" if comparison.is_clearly_better else "not clearly worse"
        promoted, reason = True, f"it is {standing} than the champion: {figures}"
    return Verdict(promoted, reason + _losses(evaluated, metric) if promoted else reason)


def without_comparison(cause: str) -> Verdict:
    return Verdict(
        False,
        f"it cannot be compared with the champion, since {cause}. To serve it anyway, use `rec-spark promote`, or set "
        "`mlflow.gate: false`",
    )


def _losses(evaluated: EvaluationResults, metric: Metric) -> str:
    return "".join(
        f"; it {'loses to' if each.gain else 'only equals'} {baseline_title(method)} on {metric.name}, {each.figures}"
        for method, each in unbeaten_baselines(evaluated, metric).items()
    )
