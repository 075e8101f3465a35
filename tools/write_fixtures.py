"""Writes a small workspace, with its registry and a model of each family, which every later release must open.

Run it when a format gets a new version, and give it a new file: those that are there never change. It uses only the
public interface, so it also runs against an earlier release of the package.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import typer

from rec_spark import Pipeline
from rec_spark.config.data import Join
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from rec_spark.synthetic.shop import generate_shop
from tests.tiny_bert import write_tiny_bert

TRAIN = {"max_steps": 4, "eval_every": 2, "precision": "float32"}
STATIC = {"static": True} if "static" in Join.model_fields else {}


def cases() -> list[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Return each pipeline's config, its rows and a request."""
    ratings = generate_ratings(300, users=20, items=30).assign(age=lambda rows: rows.userId * 3, tags="a|b")
    features = {
        "categorical": ["userId", "movieId"],
        "crosses": [{"columns": ["movieId", "tags"], "hash_buckets": 5}],
        "multi_hot": ["tags"],
        "numeric": [{"column": "age", "buckets": 3}],
        "history": {"column": "movieId", "by": "userId"},
    }
    sides = {"query": ["userId", "age", "history"], "candidate": ["movieId", "tags", "movieId_x_tags"]}
    towers = {
        "name": "towers",
        "split": {"method": "time"},
        "features": features,
        "model": {"type": "two_tower", "dim": 4, **sides},
        "train": TRAIN | {"export": "int8", "refit": True},
    }
    many_ratings = generate_ratings(4000, users=100, items=100).assign(exported="monday")
    # It keeps both checkpoints, so that a test can take away the later one and resume from the earlier.
    ranker = {
        "name": "ranker",
        "label": {"column": "rating", "binarize": 3.5},
        "split": {"fractions": [0.5, 0.1, 0.4]},
        "features": {"categorical": ["userId", "movieId"]},
        "model": {"type": "dcn", "dim": 4, "layers": [4]},
        "train": TRAIN | {"max_steps": 40, "eval_every": 20, "keep": 2, "batch_size": 128},
    }
    demand = generate_demand(stores=2, days=20, ahead=0)
    series = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "horizon": 2, "static": ["size"]}
    models = {kind: {"type": kind, "width": 4} for kind in ("nhits", "lstm")}
    forecasters = {"name": "demand", "series": series, "models": models, "train": TRAIN}
    reviews = generate_reviews(60)
    classifier = {
        "name": "reviews",
        "label": {"column": "label"},
        "features": {"text": "sentence"},
        "model": {"type": "text_classifier", "pretrained": write_tiny_bert("bert")},
        "train": TRAIN,
    }
    # Its split, its gate and its side table are left to the defaults of the release.
    pd.DataFrame({"movieId": range(101), "year": range(1900, 2001)}).to_parquet("movies.parquet")
    timed = {
        "name": "timed",
        "data": {"time": "timestamp", "joins": [{"source": "movies.parquet", "key": "movieId", **STATIC}]},
        "label": {"column": "rating", "binarize": "mean"},
        "features": {"categorical": ["userId", "movieId"], "numeric": ["year"]},
        "model": ranker["model"],
        "train": TRAIN | {"max_steps": 40, "eval_every": 20, "batch_size": 128},
    }
    return [
        (towers, ratings, ratings[:4]),
        (ranker, many_ratings, many_ratings[:4]),
        (timed, many_ratings, many_ratings[:4].assign(year=1950)),
        (forecasters, demand, demand.astype({"day": str})),
        (classifier, reviews, reviews[:4]),
    ]


def served_cases() -> list[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Return the models that store more than weights: several labels, two stages, carried tables and quantiles."""
    shop = generate_shop(1500, users=30, items=32)
    shop.items.to_parquet("items.parquet")
    purchases = shop.purchases.assign(click=lambda rows: rows.itemId % 2, seconds=lambda rows: rows.userId * 1.5)
    joins = [{"source": "items.parquet", "key": "itemId", **STATIC}]
    carrying = {
        "data": {"time": "timestamp", "repeats": True, "joins": joins},
        "features": {"categorical": ["userId", "brand"], "numeric": ["price"], "counts": [["userId", "itemId"]]},
        "serving": {"carry": ["joins", "past"]},
        "train": TRAIN,
    }
    feed = carrying | {
        "name": "feed",
        "labels": ["click", {"column": "seconds", "task": "regression"}],
        "model": {"type": "mmoe", "dim": 4, "layers": [4], "tower_layers": [4], "private_experts": 1},
    }
    sasrec = {"type": "sasrec", "model": {"dim": 4, "layers": [4]}, "train": {"max_steps": 2}}
    sources = ["repeats", "trending", "neighbours", sasrec]
    two_stages = carrying | {
        "name": "shop",
        "candidates": {"query": "userId", "item": "itemId", "horizon": "14d", "cutoffs": 1, "from": sources},
        "model": {"type": "dcn", "dim": 4, "layers": [4]},
    }
    demand = generate_demand(stores=2, days=40, ahead=0)
    series = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "horizon": 2, "gaps": "zero"}
    quantiles = {
        "name": "sales",
        "series": series
        | {"quantiles": [0.1, 0.5, 0.9], "static": ["size"], "categorical": ["size"], "fallback": False},
        "model": {"type": "lstm", "width": 4},
        "train": TRAIN,
    }
    pairs = purchases[["userId", "itemId"]][:4]
    return [
        (feed, purchases, pairs),
        (two_stages, purchases, pairs),
        (quantiles, demand, demand.astype({"day": str})),
        *network_cases(),
    ]


def network_cases() -> list[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Return a model of each network and each kind of label that the other cases lack."""
    ratings = generate_ratings(400, users=20, items=30)
    ratings["title"] = [f"film {item % 7} part {item % 3}" for item in ratings.movieId]
    ratings["poster"] = [[item % 2 + 0.5, item % 5 + 0.5] for item in ratings.movieId]
    ids, liked = ["userId", "movieId"], {"column": "rating", "binarize": 3.5}
    history = {"column": "movieId", "by": "userId", "length": 5}
    small = {"dim": 4, "layers": [4]}
    sections: dict[str, dict[str, Any]] = {
        "wide_deep": {
            "label": liked,
            "features": {"categorical": [{"column": "userId", "hash_buckets": 50}, "movieId"], "counts": ["userId"]},
            "model": {"type": "wide_deep", **small},
        },
        "lists": {
            "label": {"column": "rating", "group": "userId"},
            "features": {"categorical": ids},
            "model": {"type": "dlrm", "loss": "listnet", **small},
        },
        "din": {
            "label": {"column": "rating", "task": "regression"},
            "features": {"categorical": ids, "history": history},
            "model": {"type": "din", "attention_layers": [4], **small},
        },
        "hstu": {
            "split": {"method": "last_n"},
            "features": {"categorical": ["movieId"], "history": history},
            "model": {"type": "hstu", "dim": 4},
            "evaluate": {"als": False},
        },
        "content": {
            "split": {"method": "time"},
            "features": {"categorical": ids, "text": ["title"], "vector": ["poster"]},
            "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId", "title", "poster"], **small},
            "evaluate": {"als": False},
        },
    }
    request = ratings[:4].assign(history=[[1, 2, 3], [4], [], [5, 6]])
    return [({"name": name, "train": TRAIN} | settings, ratings, request) for name, settings in sections.items()]


def run_case(settings: dict[str, Any], rows: pd.DataFrame, request: pd.DataFrame) -> dict[str, Any]:
    """Run one pipeline in the current directory, and return what later releases must reproduce."""
    name = settings["name"]
    rows.to_parquet(f"{name}.parquet")
    pipeline = Pipeline(settings, source=pd.read_parquet(f"{name}.parquet"))
    result = pipeline.run()
    mlflow.artifacts.download_artifacts(result.model_uri, dst_path=f"models/{name}")
    model = mlflow.pyfunc.load_model(result.model_uri)
    if "features" in settings and "serving" not in settings:
        # A model that carries no past must be told that its users are new.
        inputs = model.metadata.get_input_schema().input_names()
        request = request.assign(**{each: None for each in inputs if each not in (*request, "events")})
    answer = pd.DataFrame(model.predict(request)).select_dtypes("float")
    expected = {
        "config": settings,
        "request": request.to_dict("list"),
        "answer": answer.to_numpy().tolist(),
        "metrics": result.metrics,
    }
    if name in ("towers", "shop", "hstu", "content"):
        expected["served_lists"] = model.predict(request, params={"top": 3, "scores": True})
    if name == "towers":
        expected["lists"] = pipeline.recommend(top=3).toPandas().to_dict("list")
    return expected


def main(archive: Path, served: bool = False) -> None:
    """With --served, write only the registered models of `served_cases`."""
    archive = archive.absolute()
    if archive.exists():
        raise typer.BadParameter(f"{archive} exists, and a fixture is never written again.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        expected = {case[0]["name"]: run_case(*case) for case in (served_cases() if served else cases())}
        if served:
            shutil.rmtree("work")
        Path("expected.json").write_text(json.dumps(expected))
        for description in list(Path().rglob("MLmodel")):
            # A process that has imported rec_spark runs its own copy, and that is what must keep reading these files.
            shutil.rmtree(description.parent / "code/rec_spark")
            (description.parent / "code/removed").touch()
            description.write_text(re.sub(r"(model_code_path: ).*/", r"\1", description.read_text()))
        for path in [*Path().rglob("report.html"), *Path().rglob("*.crc")]:
            path.unlink()
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", folder)


if __name__ == "__main__":
    typer.run(main)
