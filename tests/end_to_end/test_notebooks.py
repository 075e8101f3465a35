"""Each notebook on small data. Only what Databricks itself gives a notebook is stood in for."""

import json
import runpy
from types import SimpleNamespace

import pytest

from rec_spark.synthetic.criteo import write_criteo
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from rec_spark.synthetic.shop import generate_shop
from tests.commands import CHECKOUT
from tests.tiny_bert import write_tiny_bert

pytestmark = pytest.mark.slow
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
    "criteo_wide_deep": ("day_0", {"model.layers": [8]}, 600),
    "listwise_dlrm": ("ratings.csv", {}, 20 * 5),
    "forecasting": (
        "demand.csv",
        {"models": {"nhits": {"type": "nhits", **TINY}, "lstm": {"type": "lstm", **TINY}}},
        40 * 14,
    ),
    "text_classifier": ("reviews.csv", {"model.pretrained": "{volume}/bert"}, 100),
}


@pytest.mark.parametrize("path", sorted((CHECKOUT / "notebooks").glob("*.py")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_fills_its_catalog_table(spark, in_process, tmp_path, monkeypatch, path):
    (source, settings, rows), volume = RUNS[path.stem], tmp_path / "spark_catalog/default/rec_spark"
    write_tiny_bert(volume / "bert")
    write_criteo(volume / "day_0", 600)
    generate_ratings(600, users=20, items=90).to_csv(volume / "ratings.csv", index=False)
    generate_demand(stores=3, days=60, ahead=7).to_csv(volume / "demand.csv", index=False)
    shop = generate_shop(1500, users=20, items=40)
    shop.purchases.to_csv(volume / "purchases.csv", index=False)
    shop.items.to_csv(volume / "items.csv", index=False)
    generate_reviews(100).to_csv(volume / "reviews.csv", index=False)
    text = json.dumps(settings | {"train.max_steps": 3, "train.refit": False}).replace("{volume}", str(volume))
    values, shown = {"catalog": "spark_catalog", "volumes_root": str(tmp_path), "source": source, "settings": text}, []
    widgets = SimpleNamespace(text=lambda name, default, *_: values.setdefault(name, default), get=values.get)
    monkeypatch.chdir(path.parent)

    names = runpy.run_path(path, {"dbutils": SimpleNamespace(widgets=widgets), "spark": spark, "display": shown.append})

    assert path.read_text().startswith("# Databricks notebook source\n")
    assert shown[-1].count() == rows
    assert "<b>models:/spark_catalog.default." in names["result"]._repr_html_()
