"""A model with 4 GB of tables and vocabularies: each rank's peak memory, then the time and memory to serve it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import typer
import yaml

from benchmarks.watching import rec_spark

_SERVE = """
import json, sys, time
import mlflow, numpy, psutil, torch, rec_spark.serving.scorer
mlflow.set_tracking_uri(sys.argv[1])
started = time.perf_counter()
model = mlflow.pyfunc.load_model(sys.argv[2])
seconds = time.perf_counter() - started
for ids in numpy.random.default_rng(0).integers(int(sys.argv[3]), size=(200, 2, 1000)):
    model.predict({"userId": ids[0], "movieId": ids[1]})
memory = psutil.Process().memory_info()
print(json.dumps([seconds, memory.rss - memory.shared]))
"""


def train(folder: Path, ids: int, width: int) -> list[int]:
    """Each rank's peak, through training, a checkpoint and the export."""
    generator = np.random.default_rng(0)
    rows = {"userId": np.arange(ids), "movieId": generator.permutation(ids), "liked": generator.integers(2, size=ids)}
    pd.DataFrame(rows).to_parquet(folder / "rows.parquet")
    settings = {
        "name": "large",
        "data": {"source": "rows.parquet"},
        "label": {"column": "liked"},
        "mlflow": {"gate": False},
        "split": {"fractions": [0.998, 0.001, 0.001]},
        "features": {"categorical": ["userId", "movieId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"], "dim": width},
        "train": {"processes": 2, "max_steps": 100, "accelerator": "cpu"},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings))
    rec_spark("run", "conf.yaml", cwd=folder)
    return json.loads((folder / "work/large/train.json").read_text())["fits"]["model"]["outcome"]["peak_memory"]


def main(ids: int = 2_000_000, width: int = 256) -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        idle, peaks = train(Path(small), 20_000, 4), train(Path(large), ids, width)
        summary = json.loads(Path(large, "work/large/summary.json").read_text())
        size = sum(file.stat().st_size for file in Path(large, "work/_artifacts").rglob("*") if file.is_file())
        command = [sys.executable, "-c", _SERVE, summary["tracking_uri"], summary["model_uri"], str(ids)]
        seconds, private = json.loads(subprocess.check_output(command).splitlines()[-1])
    print(f"The model has {size / 1e9:.2f} GB.")
    for rank, (peak, base) in enumerate(zip(peaks, idle, strict=True)):
        more = f"{base / 1e9:.2f} GB with tiny tables: {(peak - base) / size:.0%} of the model more"
        print(f"Rank {rank} peaks at {peak / 1e9:.2f} GB, and at {more}.")
    print(f"It loads in {seconds:.2f} s, and after 200 requests of 1,000 rows has {private / 1e9:.2f} GB private.")


if __name__ == "__main__":
    typer.run(main)
