"""A small job of each family, as files in a folder."""

import mlflow
import pandas as pd
import yaml

from rec_spark import Pipeline
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from rec_spark.synthetic.shop import generate_shop, generate_visits
from tests.shop import assert_same_lists, lists_of, write_shop
from tests.tiny_bert import write_tiny_bert


def _write(folder, settings, **train):
    settings = settings | {"workspace": str(folder / "work"), "mlflow": {"gate": False}}
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings | {"train": {"refit": False, **train}}))
    return str(folder / "conf.yaml")


def write_retriever(folder, **train):
    _, settings = write_shop(folder, rows=3000, users=60, items=48)
    settings |= {
        "features": {"categorical": ["userId", "itemId", "brand"]},
        "model": {"type": "two_tower", "loss": "softmax", "query": ["userId"], "candidate": ["itemId", "brand"]},
        "evaluate": {"als": False},
    }
    return _write(folder, settings, epochs=5, **train)


def write_forecaster(folder, **train):
    demand = generate_demand(stores=4, days=120, ahead=0)
    demand.to_csv(folder / "demand.csv", index=False)
    series = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "season": 7, "horizon": 7}
    settings = {"name": "demand", "data": {"source": str(folder / "demand.csv")}, "series": series}
    return _write(folder, settings | {"model": {"type": "nhits", "width": 16}}, max_steps=20, **train)


def write_text_classifier(folder, **train):
    generate_reviews(600).to_csv(folder / "reviews.csv", index=False)
    settings = {
        "name": "reviews",
        "data": {"source": str(folder / "reviews.csv")},
        "label": {"column": "label"},
        "features": {"text": ["sentence"]},
        "model": {"type": "text_classifier", "pretrained": write_tiny_bert(folder / "bert")},
    }
    return _write(folder, settings, epochs=10, learning_rate=0.005, **train)


def check_storefront(spark, folder, members):
    """Train a blend on a Delta table, ask it each of a shop's questions, and follow later events to their outcomes."""
    visits, source = (
        generate_visits(generate_shop(1200, users=40, items=32).purchases, items=32),
        str(folder / "events"),
    )
    visits = visits.fillna({"orderId": -1}).astype({"orderId": int})
    spark.createDataFrame(visits).write.format("delta").save(source)
    kinds = {"column": "event", "target": "purchase", "weights": {"view": 0.2}}
    settings = {
        "name": "storefront",
        "data": {"source": source, "time": "timestamp", "repeats": True, "events": kinds, "basket": "orderId"},
        "split": {"validation": "14d", "test": "0d"},
        "features": {"categorical": ["userId", "itemId"]},
        "model": {"type": "auto", "members": members},
        "serving": {"live": True, "every": "7d"},
    }
    pipeline = Pipeline.from_yaml(_write(folder, settings))
    result = pipeline.run()
    model, newest = mlflow.pyfunc.load_model(result.model_uri), int(visits.timestamp.max())
    assert [each.member for each in result.members if each.figure is None] == []
    assert result.omitted == {}

    rows = pipeline.recommend(top=3, arms={"champion": 1}, pin={5: 2}, reasons=True).toPandas()
    lists = lists_of(rows)
    assert_same_lists(model.predict({"userId": list(lists)}, {"top": 3, "scores": True, "pin": "5=2"}), lists.values())
    assert pipeline.complete(pd.DataFrame({"orderId": [1], "itemId": [4]}), top=1).itemId.tolist() == [5]
    assert len(pipeline.audience(pd.DataFrame({"itemId": [4]}), top=5)) == 5

    later = pd.DataFrame(
        {"userId": range(10), "itemId": 99, "timestamp": newest + 60, "orderId": 0, "event": "purchase"}
    )
    spark.createDataFrame(later).write.format("delta").mode("append").save(source)
    pipeline.stream(once=True, output=folder / "live", top=40)
    assert ["99" in row["items"] for row in spark.read.format("delta").load(str(folder / "live")).collect()] == [
        True
    ] * 10
    figures = pipeline.outcomes(rows.assign(listed_at=pd.Timestamp(newest, unit="s")), within="1m")
    assert figures.rate.tolist() == [10 / 40]
