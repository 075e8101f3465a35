"""`rec-spark init`."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from rec_spark import Pipeline
from rec_spark.cli import main
from rec_spark.config.load import load_config
from rec_spark.synthetic.criteo import write_criteo
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand

RATINGS = generate_ratings(2000, users=30, items=30)


@pytest.fixture
def here(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_config_for_a_spreadsheets_export_runs(here, in_process):
    rows = RATINGS.rename(columns={"userId": "User ID", "movieId": "product.id", "rating": "Rating"})
    rows = rows.assign(
        **{"prix (€)": RATINGS.movieId * 1.25, "zip": "0" + RATINGS.userId.astype(str), "tags: #": ["a|b", "c"] * 1000}
    )
    (here / "My ratings.csv").write_text(
        "Export\n\n" + rows.to_csv(sep=";", decimal=",", index=False), encoding="utf-8-sig"
    )

    assert main(["init", "My ratings.csv"]) == 0

    settings = yaml.safe_load((here / "My_ratings.yaml").read_text())
    threshold = RATINGS.rating[RATINGS.rating >= RATINGS.rating.mean()].min()
    assert settings["label"] == {"column": "Rating", "binarize": threshold}
    assert settings["features"] == {
        "categorical": ["User ID", "product.id", "zip"],
        "numeric": ["prix (€)"],
        "multi_hot": ["tags: #"],
    }
    assert main(["run", "My_ratings.yaml"]) == 0
    assert main(["init", "My ratings.csv"]) == 1


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            RATINGS.drop(columns="rating"),
            {"model": {"type": "auto", "query": ["userId"], "candidate": ["movieId"], "loss": "softmax"}},
        ),
        (generate_reviews(300), {"features": {"text": ["sentence"]}, "label": {"column": "label"}}),
        (
            generate_demand(stores=3, days=50, ahead=0),
            {"series": {"id": "store", "time": "day", "target": "sales", "frequency": "D", "season": 7, "horizon": 7}},
        ),
    ],
    ids=["implicit feedback", "text", "series"],
)
def test_the_family_follows_from_the_columns(here, rows, expected):
    rows.to_parquet("rows.parquet")

    assert main(["init", "rows.parquet"]) == 0

    assert expected.items() <= yaml.safe_load((here / "rows.yaml").read_text()).items()


def test_criteos_logs_are_known_by_their_shape(here):
    write_criteo("day_0.gz", 500)

    assert main(["init", "day_0.gz"]) == 0

    settings = yaml.safe_load((here / "day_0.yaml").read_text())
    assert (settings["data"]["format"], *map(len, settings["features"].values())) == ("criteo", 13, 26)


def test_columns_that_tell_nothing_are_named(here, capsys):
    (here / "a.csv").write_text("p,q\n1,2\n3,4\n")

    assert main(["init", "a.csv"]) == 1
    assert "None of p, q reads as a label" in capsys.readouterr().err


def written(source, *options):
    assert main(["init", source, "--output", "conf.yaml", *options]) == 0
    return yaml.safe_load(Path("conf.yaml").read_text())


def test_recboles_types_are_followed_and_a_time_gives_a_split_by_time(here):
    names = {
        "userId": "user_id:token",
        "movieId": "item_id:token",
        "rating": "rating:float",
        "timestamp": "timestamp:float",
    }
    rows = RATINGS.rename(columns=names).assign(**{"tags:token_seq": ["a b", "c"] * 1000, "shop:token": [1, 2] * 1000})
    rows.to_csv("shop.inter", sep="\t", index=False)

    settings = written("shop.inter")

    assert (settings["data"]["time"], load_config("conf.yaml").split.method) == ("timestamp:float", "time")
    assert settings["features"] == {
        "categorical": ["user_id:token", "item_id:token", "shop:token"],
        "multi_hot": [{"column": "tags:token_seq", "separator": " "}],
    }


def test_nothing_of_a_review_but_who_wrote_it_about_what_is_a_feature(here):
    names = {"userId": "reviewerID", "movieId": "asin", "rating": "overall", "timestamp": "unixReviewTime"}
    texts = [f"it was as good as number {row}" for row in range(2000)]
    rows = RATINGS.rename(columns=names).assign(reviewText=texts, verified=[True, False] * 1000)
    rows.assign(style=[{"Size": "S"}, {"Size": "M"}] * 1000).to_json("reviews.json", orient="records", lines=True)

    settings = written("reviews.json")

    assert (settings["model"]["query"], settings["model"]["candidate"]) == (["reviewerID"], ["asin"])
    assert "# Left out, as part of the review: style.Size, verified." in Path("conf.yaml").read_text()


def test_letor_is_known_by_its_lines_and_ranked_by_its_queries(here):
    Path("train.txt").write_text("".join(f"{row % 3} qid:{row // 5} 1:0.{row} 2:{row % 7} #doc\n" for row in range(50)))

    settings = written("train.txt")

    assert settings["label"] == {"column": "label", "group": "qid"}
    assert (settings["features"], settings["model"]["loss"]) == ({"numeric": ["f1", "f2"]}, "listnet")


def test_a_stores_sales_are_forecast_by_store_and_a_store_with_a_gap_is_left_out(here):
    days = pd.date_range("2024-01-01", periods=40)[::-1]
    rows = pd.DataFrame([(store, day) for day in days for store in (1, 2, 3)], columns=["Store", "Date"])
    rows.assign(StateHoliday=["0", "0", "a", "0"] * 30, Sales=np.arange(120) % 11).drop(index=50).to_csv(
        "a.csv", index=False
    )

    settings = written("a.csv")

    assert settings["series"] == {
        "id": "Store",
        "time": "Date",
        "target": "Sales",
        "frequency": "D",
        "season": 7,
        "horizon": 7,
    }
    assert settings["data"]["where"] == "CAST(`Store` AS STRING) NOT IN ('3')"


def test_sales_that_mostly_have_gaps_and_never_a_zero_count_a_gap_as_zero(here):
    days = pd.date_range("2024-01-01", periods=40)
    rows = pd.DataFrame([(store, day) for day in days for store in (1, 2, 3)], columns=["Store", "Date"])
    rows.assign(Sales=1 + np.arange(120) % 11).drop(index=[50, 51]).to_csv("a.csv", index=False)

    settings = written("a.csv")

    assert (settings["series"]["gaps"], "where" in settings["data"]) == ("zero", False)


@pytest.mark.parametrize(
    "values", [["$61.32", "$2.00"], [6_559_559, 8_266_805], [1, 0]], ids=["prices", "large counts", "written zeros"]
)
def test_a_gap_among_other_values_is_missing(here, values):
    days = pd.bdate_range("2024-01-01", periods=41).delete(10).strftime("%m/%d/%Y")
    pd.DataFrame({"Date": days, " Close/Last": values * 20, " Open": values * 20}).to_csv("a.csv", index=False)

    series = written("a.csv")["series"]

    assert (series["target"], series["frequency"], series["gaps"]) == ("Close/Last", "B", "missing")


@pytest.mark.parametrize(
    ("times", "frequency"),
    [
        (pd.period_range("2012Q1", periods=30, freq="Q"), "Q"),
        (pd.period_range("2024-01-01", periods=30, freq="W"), "W"),
        (pd.period_range("2021-01", periods=30, freq="M").strftime("%b %Y"), "M"),
        (pd.date_range("2019-01-01", periods=30, freq="BME").strftime("%d.%m.%Y"), "M"),
        (pd.date_range("2019-01-01", periods=30, freq="28D"), "28D"),
    ],
    ids=["quarters", "weeks", "months", "last weekdays", "four weeks"],
)
def test_periods_are_found_under_any_name(here, times, frequency):
    amounts = [f"{900 + 11 * step:_} €".replace("_", ".") for step in range(30)]
    pd.DataFrame({"Zeitraum": times.astype(str), "Umsatz": amounts}).to_csv("a.csv", sep=";", index=False)

    series = written("a.csv")["series"]

    assert (series["time"], series["target"], series["frequency"]) == ("Zeitraum", "Umsatz", frequency)
    assert "gaps" not in series


def test_a_reports_title_is_skipped_and_its_odd_rows_are_named_and_can_be_allowed(here, capsys):
    lines = [f"{day:%Y-%m-%d},{store},5\n" for day in pd.date_range("2024-01-01", periods=30) for store in "ab"]
    Path("a.csv").write_text("".join(["Sales,,\n,,\nDate,Store,Sales\n", *lines, "2024-01-31,a,#REF!\nTotal,,300\n"]))

    assert main(["init", "a.csv"]) == 1
    assert "2 of the 62 rows" in capsys.readouterr().err
    series = written("a.csv", "--set", "data.max_rejected=0.05")["series"]

    assert (series["id"], series["time"], series["target"]) == ("Store", "Date", "Sales")


def test_an_order_log_is_not_a_forecast_and_its_repeats_are_noticed(here):
    names = {"userId": "CustomerID", "movieId": "StockCode", "rating": "Quantity", "timestamp": "InvoiceDate"}
    pd.concat([RATINGS, RATINGS]).rename(columns=names).to_csv("orders.csv", index=False)

    settings = written("orders.csv")

    assert (settings["data"]["repeats"], settings["model"]["loss"]) == (True, "softmax")


@pytest.mark.parametrize(("again", "repeats"), [("a day later", True), ("at once", None)])
def test_repeats_are_found_beyond_the_sample_but_a_duplicate_is_none(here, monkeypatch, again, repeats):
    monkeypatch.setattr("rec_spark.starter.sample.SAMPLE_SIZE", 100)
    rows = pd.DataFrame([(user, item) for user in range(20) for item in range(10)], columns=["user_id", "item_id"])
    rows["timestamp"] = 1_700_000_000 + 60 * np.arange(200)
    later = rows[:10].assign(timestamp=rows.timestamp + (86_400 if again == "a day later" else 0))
    pd.concat([rows, later]).to_parquet("orders.parquet")

    assert written("orders.parquet")["data"].get("repeats") == repeats


def test_a_threshold_is_a_number_and_each_join_says_how_it_changes(here):
    RATINGS.assign(rating=[1, 3, 4, 5] * 500).to_parquet("ratings.parquet")
    users = {"userId": [1, 1], "updated_at": ["2020-01-01", "2021-01-01"], "plan": ["free", "paid"]}
    pd.DataFrame(users).to_parquet("users.parquet")
    pd.DataFrame({"movieId": [1], "release_date": ["1999-03-31"]}).to_parquet("movies.parquet")
    joins = "data.joins=[{source: users.parquet, key: userId}, {source: movies.parquet, key: movieId}]"

    settings = written("ratings.parquet", "--set", joins)

    assert settings["label"] == {"column": "rating", "binarize": 4}
    assert settings["data"]["joins"] == [
        {"source": "users.parquet", "key": "userId", "time": "updated_at"},
        {"source": "movies.parquet", "key": "movieId", "static": True},
    ]


def test_the_task_and_the_roles_can_be_given(here, capsys):
    RATINGS.set_axis(["who", "what", "rating", "when"], axis=1).to_parquet("a.parquet")

    assert main(["init", "a.parquet", "--task", "retrieval", "--user", "who"]) == 1
    assert "--task retrieval needs --item" in capsys.readouterr().err
    settings = written("a.parquet", "--task", "retrieval", "--user", "who", "--item", "what", "--time", "when")

    assert "label" not in settings
    assert (settings["model"]["query"], settings["data"]["time"]) == (["who"], "when")


def drawn_table(draw, layout):
    """Return a table in a layout, with drawn names and spellings, holes, and columns that could trip a guess."""
    count = 240
    steps = [row // 4 if layout == "sales" else row for row in range(count)]
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(steps, draw.choice("Dh"))
    spelling = draw.choice(["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%y%m%d%H", "%s"])
    columns = {draw.choice(["timestamp", "Date", "event time"]): times.strftime(spelling)}

    def some(values, holes=0.0):
        return [None if draw.random() < holes else draw.choice(values) for _ in range(count)]

    if layout == "sales":
        columns |= {draw.choice(["Store", "site"]): [row % 4 for row in range(count)], "Sales": some(range(50))}
    elif layout == "lists":
        columns |= {"qid": [row // 8 for row in range(count)], "relevance": some(range(4))}
    else:
        columns[draw.choice(["user_id", "Customer ID"])] = some(range(12), draw.choice([0, 0.05]))
        columns[draw.choice(["item", "asin"])] = some(["007", "a-1", "b", "c", "d", "e"])
    if layout == "labelled":
        labels = draw.choice([(0, 1), (-1, 1), (True, False), (1, 2.5, 5), ("yes", "no")])
        columns[draw.choice(["click", "rating"])] = some(labels, draw.choice([0, 0.1]))
    extras = {
        "price (€)": some([1.5, 20, "NA"]),
        "member": some([True, False], 0.2),
        "tags": some([["a", "b"], [], ["c"]], 0.1),
        "embedding": some([[0.5, 0.25], [0.75, 1.5]]),
        "device": some([{"kind": "phone"}, {"kind": "desk"}]),
        "why?": some("ab"),
        "no: #": some(["1.0", "1.10", "x y z w v"]),
        "empty": [None] * count,
        "row": range(count),
        "${HOME}": some("ab"),
    }
    return pd.DataFrame(columns | {name: extras[name] for name in ["member", *draw.sample(sorted(extras), 5)]})


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 16))])
def test_whatever_init_writes_ingest_and_prepare_accept(here, seed):
    draw = random.Random(seed)
    table = drawn_table(draw, ["labelled", "events", "sales", "lists"][seed % 4])
    source = f"rows.{['csv', 'jsonl', 'parquet'][seed % 3]}"
    if source.endswith("csv"):
        table.to_csv(source, index=False, sep=draw.choice(",;\t"))
    elif source.endswith("jsonl"):
        table.to_json(source, orient="records", lines=True)
    else:
        table.astype({name: str for name in ["price (€)"] if name in table}).to_parquet(source)

    written(source)
    pipeline = Pipeline.from_yaml("conf.yaml")
    pipeline.ingest()
    pipeline.prepare()

    assert json.loads(Path("work/rows/prepare.json").read_text())["rows"]["train"]


@pytest.mark.parametrize(
    ("name", "kinds", "target"),
    [
        ("event_type", ["View", "view", "cart", "Purchase"], "purchase"),
        ("type", ["pv", "pv", "fav", "buy"], "buy"),
        ("action", ["view", "order", "order", "purchase_cancelled"], "order"),
    ],
)
def test_kinds_of_event_are_found_and_a_view_is_never_the_target(here, name, kinds, target):
    RATINGS.drop(columns="rating").assign(**{name: kinds * 500}).to_csv("rows.csv", index=False)

    assert main(["init", "rows.csv"]) == 0

    config = load_config("rows.yaml")
    assert (config.data.events.column, config.data.events.target) == (name, target)
    assert name not in config.features.names


def test_the_place_at_which_a_row_was_shown_is_no_feature(here):
    RATINGS.assign(position=RATINGS.index % 5, price=RATINGS.movieId * 1.5).to_csv("rows.csv", index=False)

    assert main(["init", "rows.csv"]) == 0

    config = load_config("rows.yaml")
    assert (config.label.position, config.features.names) == ("position", ["userId", "movieId", "price"])
