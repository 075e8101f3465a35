"""Conditions against Spark's own SQL, and searches under rules against filtering the full ranking by hand."""

import cProfile
import gc
import pstats
import random
from datetime import date, datetime, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from rec_spark import RecSparkError
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.lake.joins import SideTable
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.settings import with_settings
from rec_spark.serving.approximate import write_index
from rec_spark.serving.conditions import Condition
from rec_spark.serving.items import Catalogue, FaissIndex, write_shard
from rec_spark.serving.rule_values import Values
from rec_spark.serving.rules import AppliedRules, Rules, apply_rules, query_column
from rec_spark.serving.search import Searcher
from tests.shop import filtered_by_hand

CONDITIONS = [
    "item.in_stock AND item.country = query.country",
    "NOT item.in_stock OR item.price <= query.budget",
    "NOT (item.price > 5 AND query.country <> 'DE')",
    "item.country IN ('DE', query.country) and item.price not between 3 and 9",
    "item.country NOT IN ('FR', NULL) OR item.price IS NULL",
    "item.price * 2 - 1 > query.budget + -3 AND item.country IS NOT NULL",
    "lower(item.country) LIKE 'd%' OR item.country NOT LIKE '_K'",
    "item.in_stock IS NOT TRUE OR item.in_stock = false",
    "array_contains(item.tags, query.country) OR array_contains(query.tags, item.country)",
    "item.country < query.country",
]


@pytest.mark.core
def test_a_condition_means_what_it_does_in_spark_whether_its_columns_are_typed_or_text(spark):
    generator = np.random.default_rng(0)

    def pick(*options):
        return options[generator.integers(len(options))]

    def side():
        numbers = [pick(None, 2.0, 5.0, 9.0, 10.5) for _ in range(2)]
        return (pick(None, True, False), pick(None, "DE", "FR", "UK"), *numbers, pick(None, [], ["DE"], ["FR", "UK"]))

    fields = "struct<in_stock: boolean, country: string, price: double, budget: double, tags: array<string>>"
    rows = spark.createDataFrame([(side(), side()) for _ in range(200)], f"item {fields}, query {fields}")
    table = rows.select("*", *(F.expr(text).alias(f"holds{index}") for index, text in enumerate(CONDITIONS))).toArrow()
    typed = {
        (name, field.name): values
        for name in ("item", "query")
        for field, values in zip(table[name].type, table[name].combine_chunks().flatten(), strict=True)
    }
    as_text = {key: values if key[1] == "tags" else values.cast(pa.string()) for key, values in typed.items()}

    for index, text in enumerate(CONDITIONS):
        for columns in (typed, as_text):
            holds = Condition(text).holds({key: Values(values) for key, values in columns.items()})
            assert holds.tolist() == table[f"holds{index}"].fill_null(False).to_pylist(), text


TEXTS = ["", "Acme", "acme", " pad ", "a_b", "50%", "two\nlines", "True", "v7.0"]
TIMES = [
    "2024-01-15", "2024-1-5", "2024-01", "2024-01-15 00:00:00", "2024-01-15T09:00:00", "2024-01-15T06:00:00Z",
    "2024-01-15 09:00:00.5", "2024-01-15 14:30:00+05:30", "2024-01-14T23:00:00-01:00", "2024-07-01 12:00",
]  # fmt: skip
# Each column's type, its values, and what it is compared with.
TYPED_COLUMNS = {
    "label": ("string", TEXTS, [repr(text) for text in TEXTS]),
    "day": ("date", [date(2024, 1, day) for day in (1, 5, 14, 15)], [*map(repr, TIMES), "item.expires"]),
    "expires": (
        "timestamp",
        [datetime(2024, 1, 15, hour, tzinfo=timezone.utc) for hour in (0, 5, 6, 8, 9)]
        + [datetime(2024, 7, 1, 10, tzinfo=timezone.utc)],
        [*map(repr, TIMES), "item.day"],
    ),
    "money": ("decimal(9, 2)", [Decimal("0.10"), Decimal("0.30"), Decimal("9.99")], ["9.99", "0.1 * 3", "0.1 + 0.2"]),
    "big": ("long", [2**53, 2**53 + 1, -3], [str(2**53), str(2**53 + 1), "'-3'"]),
    "ratio": ("double", [0.1, 0.5, float("inf")], ["0.1", "1 / 2", "item.ratio * 2", "item.money"]),
}


def random_condition(draw, depth=1):
    if depth and draw.random() < 0.3:
        first, second = (random_condition(draw, depth - 1) for _ in range(2))
        return draw.choice([f"{first} AND {second}", f"{first} OR {second}", f"NOT ({first} OR {second})"])
    name = draw.choice([*TYPED_COLUMNS, "label", "day", "expires"])
    column, (first, second) = f"item.{name}", draw.sample(TYPED_COLUMNS[name][2], 2)
    conditions = [f"{column} {operator} {first}" for operator in ("=", "!=", "<", "<=", ">", ">=")]
    conditions += [f"{first} < {column}", f"{column} BETWEEN {first} AND {second}", f"{column} IS NULL"]
    if "item." not in first + second:
        conditions.append(f"{column} NOT IN ({first}, {second})")
    if name == "label":
        conditions += [f"{column} LIKE '{pattern}'" for pattern in ("T%", "%.0", "%", "two_lines", "a_b")]
        conditions.append(f"lower({column}) = {first}")
    return draw.choice(conditions)


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin"])
@pytest.mark.core
def test_random_conditions_on_a_carried_table_keep_the_items_that_spark_sql_does(spark, tmp_path, zone):
    draw = random.Random(zone)
    conditions = ["item.label != ''", "item.expires < '2024-01-15T06:00:00Z'"]
    conditions += [random_condition(draw) for _ in range(200)]
    rows = [(number, *(draw.choice([None, *each]) for _, each, _ in TYPED_COLUMNS.values())) for number in range(60)]
    schema = ", ".join(["id long", *(f"{name} {kind}" for name, (kind, _, _) in TYPED_COLUMNS.items())])
    items = spark.createDataFrame(rows, schema).coalesce(1)
    with with_settings(spark, {"spark.sql.session.timeZone": zone, "spark.sql.codegen.wholeStage": "false"}):
        answers = items.alias("item").selectExpr(*(f"({text}) IS TRUE" for text in conditions)).collect()
        write_keyed_store([SideTable("items", items, ["id"])], str(tmp_path / "store"), scratch=str(tmp_path / "work"))
    store = KeyedStore(str(tmp_path / "store"))

    differing = [
        text
        for text, expected in zip(conditions, zip(*answers, strict=True), strict=True)
        if tuple(apply_rules(Rules.of(text, None), store, "id", pa.array(range(60))).offsets({}, 0) == 0) != expected
    ]

    assert differing == []


def test_text_that_is_no_number_is_refused_even_among_numbers_but_a_missing_one_is_null():
    def cheap(*costs):
        return Condition("item.cost < 10 OR item.cost != 12").holds({("item", "cost"): Values(pa.array(costs), "cost")})

    assert cheap("4", "NA", "", "12").tolist() == [True, False, False, False]
    with pytest.raises(RecSparkError, match=r"but it is '4,50'.*features\.numeric"):
        cheap("4", "4,50")


@pytest.mark.parametrize(
    "where",
    [
        f"1 IN (SELECT 1 FROM {'a JOIN ' * 18}b)",
        f"1 IN (FROM {'item.a JOIN ' * 18}item.b)",
        *(start * 16 + "1" + end * 16 for start, end in [("DATE(", ")"), ("item.date(", ")"), ("ARRAY[", "]")]),
        *(start * 16 + "1 1" + ")" * 16 for start in ["lower(", "(", "1 IN (", "NOT (", "LIKE(", "1 IS (", "UNKNOWN("]),
        *(start * 24 + "1 1" for start in ["item.array < ", "1 BETWEEN ", "item.interval ", "item.case . "]),
    ],
    ids=lambda where: where[:14],
)
def test_a_short_condition_is_refused_with_little_work(where):
    """If each level of nesting doubled the parser's work, it would make millions of calls."""
    Condition("item.price < 1")

    with cProfile.Profile() as profile, pytest.raises(RecSparkError):
        Rules.of(where, None)

    assert pstats.Stats(profile).total_calls < 200_000


def test_a_column_may_be_named_as_a_keyword_is():
    condition = Condition("item.date < query.order AND NOT `item`.`the end` AND item.group IN (.5, 1e3)")

    assert {side: set(names) for side, names in condition.columns.items()} == {
        "item": {"date", "the end", "group"},
        "query": {"order"},
    }


def test_a_rule_that_is_no_longer_cached_is_freed_without_a_garbage_collection():
    def serve(numbers):
        for number in numbers:
            apply_rules(Rules.of(f"item.id < {number}", "id=1"), None, "id", pa.array([1, 2])).offsets({}, 0)

    serve(range(70))
    gc.disable()
    try:
        gc.collect()
        serve(range(70, 270))
        assert gc.collect() < 100
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("where", "max_per", "message"),
    [
        ("price > 3", None, "Write item.COLUMN or query.COLUMN"),
        ("other.price > 3", None, "Write item.COLUMN"),
        ("item.colour = 'red'", None, "item.colour, but the item's columns are id"),
        ("item.id IN (SELECT 1)", None, "cannot use SELECT"),
        ("item.id < 1e", None, "cannot use 1E"),
        ("item.id > '2024-01-15'", None, "for a time, such as .* but it is 'a'"),
        ("reflect('java.lang.System', 'getenv') = item.id", None, "cannot use"),
        ("item.id = 1; item.id = 2", None, "one condition"),
        ("item.id = = 1", None, "is not an SQL condition"),
        ("(" * 40 + "item.id" + ")" * 40, None, "too deep"),
        ("NOT " * 900 + "item.id", None, "too deep"),
        (" + ".join(["1"] * 500) + " > item.id", None, "too deep"),
        ("item.id = '" + "x" * 5000 + "'", None, "limit is 4,000"),
        ("item.id > 3", None, "for a number or a truth value, but it is 'a'"),
        (None, "id=0", "COLUMN=N"),
        (None, ["id"], "COLUMN=N"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_rule_that_cannot_be_kept_is_refused_with_the_cause(where, max_per, message):
    with pytest.raises(RecSparkError, match=message):
        apply_rules(Rules.of(where, max_per), None, "id", pa.array(["a"])).offsets({}, 0)


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """Two shards of 300 items, each with a FAISS index."""
    folder, generator = str(tmp_path_factory.mktemp("items")), np.random.default_rng(0)
    vectors, shares = generator.normal(size=(600, 6)).astype(np.float32), generator.permutation(600) / 600
    for part, ids in enumerate(np.split(np.arange(600), 2)):
        write_shard(folder, part, pa.array(ids), shares[ids], vectors[ids])
    Catalogue(column="id", id_type="bigint", parts=(0, 1), size=600).write(f"{folder}/items.json")
    searcher = Searcher(folder, torch.device("cpu"))
    for shard in searcher.parts:
        write_index(shard, folder, np.ones(6, np.float32))
    return searcher, vectors, shares, FaissIndex(folder, probes=1000)


@given(
    seed=st.integers(0, 1000),
    top=st.integers(1, 12),
    caps=st.lists(st.integers(1, 3), max_size=2),
    factor=st.sampled_from([None, 0.1, 30]),
    pin_count=st.integers(0, 3),
    use_faiss=st.booleans(),
)
def test_a_search_under_rules_equals_a_walk_down_the_full_ranking(
    catalogue, seed, top, caps, factor, pin_count, use_faiss
):
    searcher, vectors, shares, index = catalogue
    generator = np.random.default_rng(seed)
    prices, budgets = generator.uniform(0, 100, 600), generator.choice([0.0, 1, 10, 100], 5)
    groups = {
        name: generator.choice([None, *"abcde"], 600, p=[0.005, 0.8, *[0.04875] * 4]) for name in ("brand", "kind")
    }
    queries, is_cold = generator.normal(size=(5, 6)).astype(np.float32), (generator.random(5) < 0.3) & (factor is None)
    seen = generator.integers(600, size=(5, 40)).tolist()
    pins = dict(
        zip(generator.permutation(600).tolist(), (1 + generator.permutation(top)[:pin_count]).tolist(), strict=False)
    )
    boosts = {"item.brand = 'b'": factor} if factor else None
    rules = Rules.of("item.price < query.budget", dict(zip(groups, caps, strict=False)), boosts, pins)
    ids = searcher.ids.to_numpy()
    columns = {name: pa.array(values[ids]) for name, values in {"price": prices, **groups}.items()}

    results = searcher.search_within(
        AppliedRules(rules, columns, searcher.ids),
        {query_column("budget"): pa.array(budgets)},
        queries,
        top,
        seen=pa.array(seen),
        by_popularity=is_cold,
        approximate=index if use_faiss and not factor else None,
    )

    for query in range(5):
        logits = vectors @ queries[query] + np.log(factor or 1) * (groups["brand"] == "b")
        ranking = np.argsort(-(shares if is_cold[query] else logits))
        is_allowed = (prices < budgets[query]) & ~np.isin(np.arange(600), seen[query])
        expected = filtered_by_hand(
            ranking, top, is_allowed.__getitem__, list(zip(groups.values(), caps, strict=False)), pins
        )
        assert results.ids.to_numpy()[results.queries == query].tolist() == expected
        assert results.ranks[results.queries == query].tolist() == list(range(1, len(expected) + 1))


@pytest.mark.core
def test_a_keyed_store_joins_as_spark_does_across_shards_spellings_and_chains_of_keys(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("rec_spark.lake.keyed_tables._ROWS_PER_SHARD", 10)
    items = spark.createDataFrame(
        [(item, f"b{item % 3}", [item] * (item % 2)) for item in range(40)],
        "item long, `the brand` string, tags array<long>",
    )
    pairs = spark.createDataFrame(
        [("b1", "1.0", 0.5), ("b1", "1", 1.5)], "`the brand` string, version string, rate double"
    )
    tables = [SideTable("items", items, ["item"], ["item"]), SideTable("pairs", pairs, ["the brand", "version"])]
    write_keyed_store(tables, str(tmp_path / "store"), scratch=str(tmp_path / "scratch"))
    request = {"item": pa.array(["7.0", "37", None, "007", "2"]), "version": pa.array(["1.0", "1", "1", "1", "1"])}

    joined = KeyedStore(str(tmp_path / "store")).joined_to(request, ["rate", "tags"])

    assert joined["rate"].to_pylist() == [0.5, 1.5, None, None, None]
    assert joined["tags"].to_pylist() == [[7], [37], None, None, []]


@pytest.mark.parametrize("boost", ["item.price >= 20", "item.price != 20", "item.price > 20"])
def test_a_boost_whose_factor_is_forgotten_is_refused(boost):
    with pytest.raises(RecSparkError, match="CONDITION=FACTOR"):
        Rules.of(None, None, boost)
