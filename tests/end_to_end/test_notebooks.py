"""Each notebook on small data."""

import pytest

from rec_spark.synthetic.criteo import write_criteo
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from rec_spark.synthetic.shop import generate_shop, generate_visits
from tests.commands import CHECKOUT
from tests.notebooks import run_notebook
from tests.tiny_bert import write_tiny_bert

pytestmark = pytest.mark.slow
# tests/end_to_end/test_serverless.py runs the other.
NOTEBOOKS = sorted(path for path in (CHECKOUT / "notebooks").glob("*.py") if path.stem != "serverless_two_tower")
TINY = {"width": 8, "windows": 8}
# The source, more settings, and the rows of the table that is displayed.
RUNS = {
    "two_tower": ("ratings.csv", {}, 20 * 10),
    "next_item": ("ratings.csv", {"evaluate.als": False}, 20 * 10),
    "shop": (
        "purchases.csv",
        {"candidates.from": ["repeats", "trending"], "evaluate.als": False},
        20 * 5,
    ),
    # No event arrives after the run, so no user has a new list.
    "stream": ("visits", {"model.members": ["trending", "neighbours"], "data.basket": None, "serving.every": "7d"}, 0),
    "criteo_wide_deep": ("day_0", {"model.layers": [8]}, 600),
    "listwise_dlrm": ("ratings.csv", {}, 20 * 5),
    "forecasting": (
        "demand.csv",
        {"models": {"nhits": {"type": "nhits", **TINY}, "lstm": {"type": "lstm", **TINY}}},
        40 * 14,
    ),
    "text_classifier": ("reviews.csv", {"model.pretrained": "{volume}/bert"}, 100),
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_fills_its_catalog_table(spark, in_process, tmp_path, path):
    (source, settings, rows), volume = RUNS[path.stem], tmp_path / "spark_catalog/default/rec_spark"
    write_tiny_bert(volume / "bert")
    write_criteo(volume / "day_0", 600)
    generate_ratings(600, users=20, items=90).to_csv(volume / "ratings.csv", index=False)
    generate_demand(stores=3, days=60, ahead=7).to_csv(volume / "demand.csv", index=False)
    shop = generate_shop(1500, users=20, items=40)
    shop.purchases.to_csv(volume / "purchases.csv", index=False)
    (volume / "visits").mkdir()
    generate_visits(shop.purchases, items=40).to_csv(volume / "visits/1.csv", index=False)
    shop.items.to_csv(volume / "items.csv", index=False)
    generate_reviews(100).to_csv(volume / "reviews.csv", index=False)

    result, shown = run_notebook(path, spark, volumes_root=tmp_path, source=source, settings=settings)

    assert shown.count() == rows
    assert "<b>models:/spark_catalog.default." in result._repr_html_()
