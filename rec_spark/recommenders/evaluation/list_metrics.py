"""The metrics of top-k lists: overall with their confidence intervals, and for each slice."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.metrics.intervals import GROUPS, jackknife
from rec_spark.recommenders.evaluation.breakdowns import Breakdown
from rec_spark.workspace.manifests import EvaluationResults, Slice

KEY_SEPARATOR = "\x1f"
"""In a replay, a user's later queries are named by the user, this and the step."""


def user_of(key: str) -> Column:
    return F.substring_index(key, KEY_SEPARATOR, 1)


def measure_lists(
    targets: DataFrame, lists: Mapping[str, DataFrame], *, cutoffs: Sequence[int], breakdowns: Sequence[Breakdown] = ()
) -> EvaluationResults:
    """Measure each method's lists, which have `user`, `item` and `rank`.

    `targets` has a row for each `user` and wanted `item`, with the user's `weight` and the breakdowns' columns. Each
    metric is a weighted mean over users, and a user with no list scores zero. A slice counts only its targets.
    """
    names = [f"{metric}_at_{cutoff}" for cutoff in cutoffs for metric in ("ndcg", "recall")] + ["mrr"]
    totals = _totals_by_cell(targets, lists, cutoffs, breakdowns)

    def summarize(cell: np.ndarray) -> dict[str, float]:
        *sums, weight, _ = cell
        return {name: float(total / weight) for name, total in zip(names, sums, strict=True)} if weight else {}

    methods = {method: summarize(cells[:GROUPS].sum(axis=0)) for method, cells in totals.items()}
    replicates = {method: jackknife(cells[:GROUPS], summarize) for method, cells in totals.items()}
    slices = []
    user_counts = next(iter(totals.values()))[:, -1]
    labels = [(breakdown.by, value) for breakdown in breakdowns for value in breakdown.values]
    for index, (by, value) in enumerate(labels, GROUPS):
        if user_counts[index]:
            slice_methods = {method: summarize(cells[index]) for method, cells in totals.items()}
            slices.append(Slice(by=by, value=value, count=int(user_counts[index]), methods=slice_methods))
    return EvaluationResults.with_intervals(methods, replicates, slices=tuple(slices))


def measure_variety(
    lists: Mapping[str, DataFrame], popularity: DataFrame, *, cutoff: int
) -> dict[str, dict[str, float]]:
    """Return each method's coverage and novelty. `popularity` has each known `item` and its `share` of the events.

    Coverage is the share of those items that anyone is given. Novelty is the mean of -log2 of a given item's share.
    """
    item_count, rarest = popularity.agg(F.count("*"), F.min(F.when(F.col("share") > 0, F.col("share")))).collect()[0]
    recommended = _stacked(lists).where(F.col("rank") <= cutoff).join(popularity, "item", "left")
    surprise = -F.log2(F.greatest(F.col("share"), F.lit(rarest)))
    rows = recommended.groupBy("method").agg(F.count_distinct("item"), F.avg(surprise)).collect()
    methods = list(lists)
    return {methods[index]: {"coverage": count / item_count, "novelty": novelty} for index, count, novelty in rows}


def _stacked(lists: Mapping[str, DataFrame]) -> DataFrame:
    frames = [frame.withColumn("method", F.lit(index)) for index, frame in enumerate(lists.values())]
    return reduce(lambda left, right: left.unionByName(right), frames)


def _totals_by_cell(
    targets: DataFrame, lists: Mapping[str, DataFrame], cutoffs: Sequence[int], breakdowns: Sequence[Breakdown]
) -> dict[str, np.ndarray]:
    """Return [cells, metrics + 2] for each method: the metrics' weighted sums, the users' weight and their number.

    The first cells are the groups of the jackknife, and the slices follow.
    """
    cells = [F.pmod(F.xxhash64(user_of("user"), F.lit("group")), F.lit(GROUPS))]
    cell_count = GROUPS
    for breakdown in breakdowns:
        cells.append(F.col(breakdown.column) + cell_count)
        cell_count += len(breakdown.values)
    ranked = (
        targets.withColumn("method", F.explode(F.sequence(F.lit(0), F.lit(len(lists) - 1))))
        .join(_stacked(lists), ["method", "user", "item"], "left")
        .withColumn("cell", F.explode(F.array(*cells)))
    )
    rank, wanted_count = F.col("rank"), F.count("*").cast("int")
    ideal_dcgs = F.lit(np.cumsum(1 / np.log2(np.arange(2, max(cutoffs) + 2))).tolist())
    by_user = []
    for cutoff in cutoffs:
        ideal_dcg = F.element_at(ideal_dcgs, F.least(wanted_count, F.lit(cutoff)))
        by_user.append(F.sum(F.when(rank <= cutoff, 1 / F.log2(rank + 1)).otherwise(0)) / ideal_dcg)
        by_user.append(F.sum(F.when(rank <= cutoff, 1).otherwise(0)) / wanted_count)
    by_user.append(F.max(F.when(rank <= cutoffs[0], 1 / rank).otherwise(0)))
    names = [f"metric{index}" for index in range(len(by_user))]
    users = ranked.groupBy("method", "cell", "user", "weight").agg(
        *(metric.alias(name) for metric, name in zip(by_user, names, strict=True))
    )
    sums = [F.sum(F.col(name) * F.col("weight")) for name in names]

    totals = np.zeros((len(lists), cell_count, len(names) + 2))
    for method, cell, *values in users.groupBy("method", "cell").agg(*sums, F.sum("weight"), F.count("*")).collect():
        totals[method, cell] = values
    return dict(zip(lists, totals, strict=True))
