"""Writes a small workspace with a model of each family, which every later release must open.

Run it only when a format gets a new version, and give it a new file: those that are there never change.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import typer

from rec_spark import Pipeline
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.synthetic.series import generate_demand
from tests.tiny_bert import write_tiny_bert

TRAIN = {"max_steps": 4, "eval_every": 2, "precision": "float32"}


def cases(folder: Path) -> list[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Each one's config, its rows and a request."""
    ratings = generate_ratings(300, users=10, items=12).assign(age=lambda rows: rows.userId * 3, tags="a|b")
    features = {
        "categorical": ["userId", "movieId"],
        "crosses": [{"columns": ["movieId", "tags"], "hash_buckets": 5}],
        "multi_hot": ["tags"],
        "numeric": [{"column": "age", "buckets": 3}],
        "history": {"column": "movieId", "by": "userId"},
    }
    sides = {"query": ["userId", "age", "history"], "candidate": ["movieId", "tags", "movieId_x_tags"]}
    towers = {
        "features": features,
        "model": {"type": "two_tower", "dim": 4, **sides},
        "train": TRAIN | {"export": "int8"},
    }
    ranker = {"label": {"column": "rating", "binarize": 3}, "features": {"categorical": ["userId"], "numeric": ["age"]}}
    rankers = [
        {"name": kind, **ranker, "model": {"type": kind, "dim": 4, "layers": [4]}, "train": TRAIN}
        for kind in ("wide_deep", "dlrm", "dcn")
    ]
    demand, reviews = generate_demand(stores=2, days=20, ahead=0), generate_reviews(60)
    series = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "horizon": 2, "static": ["size"]}
    forecasters = {"series": series, "models": {kind: {"type": kind, "width": 4} for kind in ("nhits", "lstm")}}
    text = {"label": {"column": "label"}, "features": {"text": "sentence"}}
    bert = {"type": "text_classifier", "pretrained": write_tiny_bert(folder / "bert")}
    return [
        ({"name": "towers", **towers}, ratings, ratings[:4]),
        *((settings, ratings, ratings[:4]) for settings in rankers),
        ({"name": "demand", **forecasters, "train": TRAIN}, demand, demand.astype({"day": str})),
        ({"name": "reviews", **text, "model": bert, "train": TRAIN}, reviews, reviews[:4]),
    ]


def main(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected = Path(scratch, "fixture"), {}
        for settings, rows, request in cases(Path(scratch)):
            uri = Pipeline(settings | {"workspace": str(folder / "work")}, source=rows).run().model_uri
            model = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder / "models" / settings["name"])))
            answer = pd.DataFrame(mlflow.pyfunc.load_model(uri).predict(request)).select_dtypes("float")
            expected[settings["name"]] = {
                "config": settings,
                "request": request.to_dict("list"),
                "answer": answer.to_numpy().tolist(),
            }
            # A process that has imported rec_spark runs its own copy, and that is what must keep reading these files.
            shutil.rmtree(model / "code/rec_spark")
            (model / "code/removed").touch()
            description = model / "MLmodel"
            description.write_text(re.sub(r"(model_code_path: ).*/", r"\1", description.read_text()))
        (folder / "expected.json").write_text(json.dumps(expected))
        for bulky in ("_artifacts", "_downloads"):
            shutil.rmtree(folder / "work" / bulky)
        for path in (folder / "work/mlflow.db", *folder.rglob("report.html"), *folder.rglob("*.crc")):
            path.unlink()
        shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", folder)


if __name__ == "__main__":
    typer.run(main)
