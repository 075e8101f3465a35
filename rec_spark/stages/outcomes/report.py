"""Each arm's figures and what may be concluded from them, for the terminal, a page and MLflow."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.arms import checked_shares
from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError, listing
from rec_spark.metrics.lift import is_sample_ratio_mismatch, lift, users_needed
from rec_spark.rendering import render
from rec_spark.stages.charts import chart_images
from rec_spark.stages.outcomes.totals import Totals, arm_totals
from rec_spark.terminal import say, show_table, warn
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Chart
from rec_spark.workspace.omissions import Omissions

_SCHEMA = (
    "arm string, users long, rate double, lift double, lift_low double, lift_high double, events_per_user double, "
    "value_per_user double, list_hit_rate double, hit_rate_by_rank array<double>, users_needed long, conclusion string"
)
_NAMES = [field.split()[0] for field in _SCHEMA.split(", ")]


def outcomes(
    context: Context,
    lists: "str | DataFrame",
    *,
    within: str,
    value: str | None,
    arms: Mapping[Any, float] | str | None,
    wanted_lift: float,
) -> DataFrame:
    config = context.config
    assert isinstance(config, RecommenderConfig)
    totals = arm_totals(context, config, lists, within=seconds(within), value=value or config.label.weight)
    if not totals.arms:
        warn(f"No list's time has run out yet: the events up to today end less than {within} after every list.")
        return context.spark.createDataFrame([], _SCHEMA)
    given = arms or totals.shares
    rows = arm_rows(
        totals, checked_shares(given) if given else None, first=config.mlflow.alias, wanted_lift=wanted_lift
    )
    notes = _notes(totals, rows, within=within, has_shares=bool(given), wanted_lift=wanted_lift)
    shown = [name for name in _NAMES[:9] if any(row[name] is not None for row in rows)]
    table = shown, [[row[name] for name in shown] for row in rows]
    show_table(*table)
    say("\n".join(notes))
    page = render(
        layout.OUTCOMES, name=config.name, arms=table, notes=notes, charts=chart_images(_charts(totals, rows))
    )
    with storage.atomic_write(context.path(layout.OUTCOMES)) as file:
        file.write(page.encode())
    with Omissions().optional("the figures in MLflow"):
        _log(context, totals, rows, page)
    return context.spark.createDataFrame([[row[name] for name in _NAMES] for row in rows], _SCHEMA)


def arm_rows(
    totals: Totals, shares: Mapping[str, float] | None, *, first: str, wanted_lift: float
) -> list[dict[str, Any]]:
    """Without `shares`, the arm named `first` is the one that the others are compared with."""
    if shares and (others := totals.arms.keys() - shares.keys()):
        raise RecSparkError(f"The lists have the arm {listing(sorted(others))}, but the arms are {listing(shares)}.")
    order = list(shares or sorted(totals.arms, key=lambda name: (name != first, name)))
    sizes = [totals.arms[name].rate.users if name in totals.arms else 0 for name in order]
    is_mismatch = bool(shares and is_sample_ratio_mismatch(sizes, list(shares.values())))
    names = [name for name in order if name in totals.arms]
    control, rows = totals.arms[names[0]].rate, []
    for name in names:
        arm = totals.arms[name]
        users, is_compared = arm.rate.users, name != names[0]
        gain = lift(arm.rate, control) if is_compared and not is_mismatch else None
        conclusion: str | None
        if is_mismatch:
            conclusion = "none: the arms' sizes do not match their shares"
        elif gain is None:
            conclusion = f"none: no user of {names[0]} had a target event" if is_compared else None
        else:
            relation = "better than" if gain[1] > 0 else "worse than" if gain[2] < 0 else "not clearly different from"
            conclusion = f"{relation} {names[0]}"
        needed = users_needed(
            control.value, wanted_lift, share=users / sum(sizes), control_share=control.users / sum(sizes)
        )
        values = [
            *(name, users, arm.rate.value, *(gain or (None, None, None)), arm.events / users),
            None if arm.value is None else arm.value / users,
            arm.lists_with_hit / arm.lists if arm.lists else None,
            *(list(arm.hit_rate_by_rank.values()), needed if is_compared else None, conclusion),
        ]
        rows.append(dict(zip(_NAMES, values, strict=True)))
    return rows


def _notes(
    totals: Totals, rows: Sequence[Mapping[str, Any]], *, within: str, has_shares: bool, wanted_lift: float
) -> list[str]:
    notes = [
        f"The rate is the share of an arm's users who had a target event within {within} of a list, listed or not."
    ]
    for row in rows:
        if row["conclusion"]:
            notes.append(
                f"The conclusion for {row['arm']} is {row['conclusion']}."
                if row["lift"] is None
                else f"{row['arm']} is {row['conclusion']}."
            )
        if row["users_needed"]:
            notes.append(
                f"To show a lift of {wanted_lift:.0%} for {row['arm']} four times in five "
                f"takes {row['users_needed']:,} users in all."
            )
    if len(rows) > 1 and not has_shares:
        notes.append(
            "The lists do not record the arms' shares, so the arms' sizes are not checked. Give them with --arms."
        )
    if totals.open_lists:
        notes.append(f"{totals.open_lists:,} lists are left out, since their time has not run out.")
    if totals.moved_users:
        notes.append(f"{totals.moved_users:,} users were in several arms, and each counts in their first.")
    return notes


def _charts(totals: Totals, rows: Sequence[Mapping[str, Any]]) -> list[Chart]:
    arms = {row["arm"]: totals.arms[row["arm"]] for row in rows}
    intervals = {
        name: ([arm.rate.interval[0], arm.rate.value, arm.rate.interval[1]], [float(place)] * 3)
        for place, (name, arm) in enumerate(arms.items(), 1)
    }
    by_rank = {
        name: (list(map(float, arm.hit_rate_by_rank)), list(arm.hit_rate_by_rank.values()))
        for name, arm in arms.items()
        if arm.lists
    }
    return [
        Chart(title="Each arm's rate, with its 95% interval", axes=("rate", "arm"), lines=intervals),
        Chart(title="Listed items that were taken", axes=("rank", "share"), lines=by_rank),
    ]


def _log(context: Context, totals: Totals, rows: Sequence[Mapping[str, Any]], page: str) -> None:
    tracking = context.tracking
    runs = {str(version.version): version.run_id for version in tracking.versions()}
    for row in rows:
        figures = {f"outcomes/{name}": value for name, value in row.items() if isinstance(value, int | float)}
        for run in {runs[version] for version in totals.arms[row["arm"]].versions if runs.get(version)}:
            tracking.log_values(run, figures)
            tracking.client.log_text(run, page, layout.OUTCOMES)
