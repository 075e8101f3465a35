"""Held-out baskets: some of each one's items are given, and the others are wanted."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.features.fitted import count_rows
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import SPLIT
from rec_spark.members.member import MemberSettings
from rec_spark.members.portfolio import Portfolio, Ranker, blend_of_one
from rec_spark.members.replay import BASKET, STEP, WANTED
from rec_spark.recommenders.evaluation.problem import QUERY_KEY, ListProblem
from rec_spark.recommenders.stored import StoredRecommender

_MOST_GIVEN = 5


def basket_queries(problem: ListProblem) -> DataFrame:
    """Return a query for each basket with two items or more. Half of them are asked with no user."""
    events, name = problem.events.targets, str(problem.held_out.config.data.basket)
    lines = events.frame.where((F.col(SPLIT) == problem.held_out.split_name) & column(name).isNotNull())
    key = as_text(lines, name)
    shuffled = F.sort_array(
        F.collect_set(
            F.when(
                events.item_text.isNotNull(),
                F.struct(F.xxhash64(key, events.item_text), events.item_text.alias("item")),
            )
        )
    )
    baskets = lines.groupBy(key.alias(QUERY_KEY)).agg(
        shuffled["item"].alias("items"),
        F.min(events.user_text).alias("user"),
        F.min(problem.steps.of(events, F.lit(True))).alias(STEP),
    )
    size = F.array_size("items")
    given = F.least(1 + F.pmod(F.xxhash64(QUERY_KEY, F.lit("given")), F.lit(_MOST_GIVEN)), F.floor(size / 2)).cast(
        "int"
    )
    user = F.when(F.pmod(F.xxhash64(QUERY_KEY, F.lit("known")), F.lit(2)) == 0, F.col("user"))
    wanted = F.slice("items", given + 1, size)
    return baskets.where(size > 1).select(
        QUERY_KEY, STEP, user.alias(events.user), F.slice("items", F.lit(1), given).alias(BASKET), wanted.alias(WANTED)
    )


def measure_baskets(problem: ListProblem, model: StoredRecommender, name: str) -> dict[str, dict[str, float]]:
    """Measure the model and the best sellers on a sample of the held-out baskets."""
    assert model.portfolio and model.portfolio.baskets
    validation = problem.validation(str(problem.with_state(model).bundle.state), basket_queries(problem))
    completer = Portfolio.load(model.portfolio.baskets, str(model.bundle.selection), of_baskets=True)
    popular = MemberSettings(type="trending")
    methods = {
        name: completer,
        "baseline": Portfolio.load(Ranker(members=(popular,), blend=blend_of_one(popular, popular)), ""),
    }
    count = count_rows(validation.queries)
    return {
        each: {f"basket_ndcg_at_{validation.cutoff}": validation.ndcg_of(portfolio)}
        for each, portfolio in methods.items()
        if count
    }
