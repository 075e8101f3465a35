"""A warm start against a cold one, on MovieLens's real ratings cut by time."""

import tempfile
from pathlib import Path

import mlflow
import typer

from rec_spark import Pipeline
from rec_spark.terminal import table_text


def main(ratings: Path, yesterday: str = "2016-12-31", today: str = "2017-12-31") -> None:
    """`ratings` is ml-latest-small's ratings.csv. Both of today's runs have the same rows and the same split."""
    table = []
    with tempfile.TemporaryDirectory() as workspace:
        for start, day, init_from in (("first", yesterday, None), ("warm", today, "champion"), ("cold", today, None)):
            settings = {
                "name": "ratings",
                "workspace": workspace,
                "data": {"source": str(ratings), "as_of": day},
                "label": {"column": "rating", "binarize": 4},
                "split": {"method": "random"},
                "features": {"categorical": ["userId", "movieId"]},
                "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"]},
                "train": {"init_from": init_from, "eval_every": 10, "patience": 10},
            }
            result = Pipeline(settings).run()
            client = mlflow.MlflowClient(result.tracking_uri)
            curve = {point.step: point.value for point in client.get_metric_history(result.run_id, "validation/auroc")}
            best = client.get_metric_history(result.run_id, "evaluation/auroc")[0].step
            table.append((start, *(curve.get(step) for step in (0, 10, 30, 60)), best, result.metrics["auroc"]))
    print(table_text(("start", "AUROC at 0", "at 10", "at 30", "at 60", "best step", "test AUROC"), table))


if __name__ == "__main__":
    typer.run(main)
