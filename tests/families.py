"""A small job of each family, as files in a folder."""

import yaml

from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from tests.shop import write_shop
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
