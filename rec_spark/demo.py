"""`rec-spark demo`: the whole pipeline, run on generated ratings."""

import shlex
import sys
from pathlib import Path

import yaml

from rec_spark.pipeline import Pipeline
from rec_spark.stages.startup import start_imports_of_ranks, suit_spark_to_sources
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.terminal import say
from rec_spark.workspace.layout import claim_folder

_ROWS = 100_000
_USERS = 1_000
_ITEMS = 500


def run_demo(workspace: str, *, verbose: bool = False) -> None:
    folder = Path(workspace).absolute() / "demo"
    claim_folder(str(folder))
    ratings_file = folder / "generated_ratings.csv"
    if not ratings_file.exists():
        draft = ratings_file.with_suffix(".draft")
        generate_ratings(_ROWS, users=_USERS, items=_ITEMS).to_csv(draft, index=False)
        draft.rename(ratings_file)
    settings = {
        "name": "demo",
        "workspace": str(folder.parent),
        "data": {"source": str(ratings_file)},
        "label": {"column": "rating", "binarize": "mean"},
        "features": {"categorical": ["userId", "movieId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"]},
        # Two ranks need two GPUs or none, and the demo must run on a machine with one.
        "train": {"processes": 2, "accelerator": "cpu", "epochs": 10},
    }
    config_file = folder / "demo.yaml"
    config_file.write_text(yaml.safe_dump(settings, sort_keys=False, default_flow_style=None), encoding="utf-8")
    say(f"These {_ROWS:,} ratings are generated, and not real, with a planted signal.\nThe config is {config_file}.\n")

    pipeline = Pipeline.from_yaml(config_file, verbose=verbose)
    suit_spark_to_sources(pipeline.config)
    start_imports_of_ranks(pipeline.config, force=False)
    result = pipeline.run()

    import mlflow

    request = {"userId": [1, 1, 2], "movieId": [31, 7, 31]}
    scores = mlflow.pyfunc.load_model(result.model_uri).predict(request)
    print("Test metrics on the generated ratings:")
    for name, value in result.metrics.items():
        print(f"  {name:18} {value:.4f}")
    print(f"model.predict({request})\n  {[round(score, 4) for score in scores]}")
    command = [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", result.tracking_uri]
    print(f"To see the run and the model:\n  {shlex.join(command)}")
