"""From two registered versions, through lists by arm and later events, to figures that are worked out by hand."""

import json
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError, assign_arms
from rec_spark.cli import main
from rec_spark.config.load import parse_config

pytestmark = pytest.mark.slow
ARMS = {"1": 0.4, "2": 0.4, "none": 0.2}
USERS = [f"user{number}@example.com" for number in range(60)]
LISTED_AT = pd.Timestamp("2024-03-11")


@pytest.fixture(scope="module")
def experiment(spark, tmp_path_factory):
    """Version 1 lists the best sellers, `a` and then `b`. Version 2 lists a user's own item, and then `a`."""
    folder = tmp_path_factory.mktemp("outcomes")
    (folder / "events").mkdir()
    rows = [(user, f"own{number}", f"2024-03-0{1 + number % 9}") for number, user in enumerate(USERS)]
    rows += [("regular", item, f"2024-03-09 12:{minute:02}") for minute, item in enumerate("aaaaaaabbbb")]
    pd.DataFrame(rows, columns=["user", "item", "at"]).assign(price=1).to_csv(folder / "events/0.csv", index=False)
    settings = {
        "name": "shop",
        "workspace": str(folder / "work"),
        "data": {"source": str(folder / "events"), "time": "at", "repeats": True},
        "split": {"fractions": [1, 0, 0]},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "trending", "query": ["user"], "candidate": ["item"], "recency": "none"},
        "mlflow": {"gate": False},
    }
    for member in ("trending", "repeats"):
        pipeline = Pipeline(parse_config(settings, {"model.type": member, "data.as_of": "2024-03-10"}))
        pipeline.run()
    pipeline.recommend(folder / "lists", top=2, arms=ARMS, queries=pd.DataFrame({"user": USERS}))
    lists = spark.read.format("delta").load(str(folder / "lists")).toPandas()
    first, second, held_out = (sorted(set(lists.user[lists.arm == arm]), key=USERS.index) for arm in ARMS)
    later = [
        *((user, "a", 1, 10) for user in first[:3]),
        (first[0], "b", 2, 5),
        (first[3], "unlisted", 3, 20),
        (first[4], "a", 8, 99),  # This is too late.
        *((user, f"own{USERS.index(user)}", 1, 10) for user in second[:9]),
        (held_out[0], "a", 6.9, 7),
    ]
    later = pd.DataFrame(later, columns=["user", "item", "at", "price"])
    later.assign(at=LISTED_AT + pd.to_timedelta(later["at"], "D")).to_csv(folder / "events/1.csv", index=False)
    sizes = np.array([len(first), len(second), len(held_out)])
    return SimpleNamespace(folder=folder, settings=settings, lists=lists, sizes=sizes)


def test_each_user_gets_the_list_of_the_arm_that_the_public_function_gives(experiment):
    lists = (
        experiment.lists.sort_values("rank").fillna({"item": ""}).groupby("user").agg({"item": list, "arm": "first"})
    )

    arms = assign_arms(USERS, ARMS, salt="shop")

    assert lists.arm[USERS].tolist() == arms
    expected = [{"1": ["a", "b"], "2": [f"own{number}", "a"], "none": [""]}[arm] for number, arm in enumerate(arms)]
    assert lists.item[USERS].tolist() == expected
    assert (experiment.lists.listed_at - LISTED_AT).abs().max() < pd.Timedelta("1s")


def test_the_figures_are_those_worked_out_by_hand(experiment):
    sizes, pipeline = experiment.sizes, Pipeline(experiment.settings)

    rows = pipeline.outcomes(experiment.folder / "lists", within="7d", value="price").toPandas().set_index("arm")

    assert (rows.index.tolist(), rows.users.tolist()) == (list(ARMS), sizes.tolist())
    np.testing.assert_allclose(rows.rate, [4, 9, 1] / sizes)
    np.testing.assert_allclose(rows.events_per_user, [5, 9, 1] / sizes)
    np.testing.assert_allclose(rows.value_per_user, [55, 90, 7] / sizes)
    np.testing.assert_allclose(rows.list_hit_rate, [3, 9, np.nan] / sizes)
    np.testing.assert_allclose(rows.hit_rate_by_rank["1"], [3, 1] / sizes[0])
    ratio, error = 9 / sizes[1] / (4 / sizes[0]), 1.96 * np.sqrt(1 / 9 - 1 / sizes[1] + 1 / 4 - 1 / sizes[0])
    found = rows.loc["2", ["lift", "lift_low", "lift_high"]].astype(float)
    np.testing.assert_allclose(found, ratio * np.exp([0, -error, error]) - 1, rtol=1e-3)

    page = (experiment.folder / "work/shop/outcomes.html").read_text()
    assert "<img" in page
    assert "@example.com" not in page
    client = mlflow.MlflowClient()
    logged = client.get_run(client.get_model_version("shop", 2).run_id).data.metrics
    assert logged["outcomes/rate"] == pytest.approx(9 / sizes[1])
    assert str(client.get_model_version_by_alias("shop", "champion").version) == "2"


def test_arms_of_the_wrong_sizes_give_no_conclusion(experiment):
    rows = Pipeline(experiment.settings).outcomes(experiment.lists, arms="1=0.9,2=0.05,none=0.05")

    assert rows.lift.isna().all()
    assert set(rows.conclusion) == {"none: the arms' sizes do not match their shares"}


def test_one_model_needs_no_arms_and_lists_whose_time_runs_on_are_left_out(experiment, capsys):
    folder, lists = experiment.folder, experiment.lists
    closed = lists.loc[lists.arm == "2", ["user", "item", "rank", "listed_at"]]
    running = closed[:1].assign(user="late", listed_at=LISTED_AT + pd.Timedelta("5D"))
    pd.concat([closed, running]).rename(columns={"listed_at": "Listed At"}).to_csv(folder / "plain.csv", index=False)
    (folder / "conf.yaml").write_text(json.dumps(experiment.settings))

    arguments = ["--lists", folder / "plain.csv", "--within", "7d", "--output", folder / "figures.csv"]
    assert main(["outcomes", str(folder / "conf.yaml"), *map(str, arguments)]) == 0

    (row,) = pd.read_csv(folder / "figures.csv").itertuples()
    assert (row.users, row.rate) == (experiment.sizes[1], pytest.approx(9 / experiment.sizes[1]))
    assert "1 lists are left out" in capsys.readouterr().err


def test_a_value_is_read_with_its_decimal_commas_and_one_that_is_no_number_is_refused(experiment, tmp_path):
    events = pd.concat(pd.read_csv(path) for path in sorted((experiment.folder / "events").iterdir()))
    events.assign(price=events.price + 0.5, shop="north").to_csv(tmp_path / "e.csv", sep=";", decimal=",", index=False)
    changes = {"data.source": str(tmp_path / "e.csv"), "workspace": str(tmp_path / "work")}
    pipeline, lists = Pipeline(parse_config(experiment.settings, changes)), experiment.folder / "lists"
    pipeline.ingest()

    rows = pipeline.outcomes(lists, within="7d", value="price").toPandas().set_index("arm")

    np.testing.assert_allclose(rows.value_per_user, [57.5, 94.5, 7.5] / experiment.sizes)
    with pytest.raises(RecSparkError, match="--value needs a column of numbers, but shop"):
        pipeline.outcomes(lists, within="7d", value="shop")
