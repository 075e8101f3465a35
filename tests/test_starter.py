"""`rec-spark init`."""

import pytest
import yaml

from rec_spark.cli import main
from rec_spark.synthetic.criteo import write_criteo
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand

RATINGS = generate_ratings(2000, users=30, items=30)


@pytest.fixture
def here(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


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
    assert settings["label"] == {"column": "Rating", "binarize": "mean"}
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
            {"model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"], "loss": "softmax"}},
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
