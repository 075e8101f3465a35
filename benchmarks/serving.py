"""Scoring on Spark and one request, against what neither can avoid."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlflow
import pandas as pd
import torch
from mlflow.models import infer_signature

from benchmarks import generated
from benchmarks.bench import Bench
from benchmarks.comparing import Comparison, in_turn, rate, steady_rate
from rec_spark.lake.session import get_session
from rec_spark.serving.runtime import Runtime
from rec_spark.synthetic.criteo import criteo_rows
from rec_spark.terminal import say

_MOST_SCORED_ROWS = 1_000_000
_NOTHING = """
import mlflow

class Nothing(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return [0.0]

mlflow.models.set_model(Nothing())
"""


def empty_pyfunc(request: pd.DataFrame) -> mlflow.pyfunc.PyFuncModel:
    with tempfile.TemporaryDirectory() as folder:
        code, saved = Path(folder, "nothing.py"), Path(folder, "model")
        code.write_text(_NOTHING)
        signature = infer_signature(request, [0.0])
        mlflow.pyfunc.save_model(saved, python_model=str(code), signature=signature, pip_requirements=[])
        return mlflow.pyfunc.load_model(str(saved))


def score(bench: Bench) -> Iterator[Comparison]:
    """Ours reads a Delta table, encodes its rows, looks their ids up, and writes a Delta table."""
    rows = min(bench.rows, _MOST_SCORED_ROWS)
    rates = bench.kept(f"score-{bench.rows}-{bench.device}-{bench.rounds}", partial(_score_rates, bench, rows))
    yield Comparison("score on Spark", "the dense layers' forward pass", rates["ours"], rates["limit"])


def _score_rates(bench: Bench, rows: int) -> dict[str, float]:
    network, size = _registered(bench).unwrap_python_model().predictor.network, Runtime.batch_size
    source, output = str(bench.folder / "to_score"), bench.folder_of() / "scores"
    clicks = get_session().read.parquet(str(generated.typed_clicks(bench.folder, bench.rows)))
    clicks.limit(rows).repartition(4).write.format("delta").mode("overwrite").save(source)
    few = get_session().read.format("delta").load(source).sample(0.001, seed=0)
    say(f"Start-up took {1 / rate(1, lambda: bench.criteo.score(few, output, device=bench.device)):.0f} s.")
    ready = {name: torch.randn(size, table.width, device=bench.device) for name, table in network.tables.items()}
    numeric = torch.randn(size, len(network.numeric_features), device=bench.device)
    forward = torch.inference_mode()(lambda: network(ready, numeric).cpu())
    sides = {
        "ours": partial(rate, rows, lambda: bench.criteo.score(source, output, device=bench.device)),
        "limit": partial(steady_rate, size, forward),
    }
    return in_turn(sides, rounds=bench.rounds)


def _registered(bench: Bench) -> mlflow.pyfunc.PyFuncModel:
    bench.criteo.prepare()
    bench.criteo.train()
    return mlflow.pyfunc.load_model(bench.criteo.register().model_uri, model_config={"device": bench.device})


def predict(bench: Bench) -> Iterator[Comparison]:
    model = _registered(bench)
    request = (
        criteo_rows(1).drop_columns("label").to_pandas().fillna(0.0).astype({f"I{n}": float for n in range(1, 14)})
    )
    request = request.astype({name: str for name in request if name.startswith("C")})
    nothing = empty_pyfunc(request)
    # With fixed types, MLflow takes a dict of one row only if its values are not lists.
    row = request.iloc[0].to_dict()
    sides = {
        name: partial(steady_rate, 1, partial(pyfunc.predict, row), seconds=1)
        for name, pyfunc in (("ours", model), ("nothing", nothing))
    }
    rates = in_turn(sides, rounds=3 * bench.rounds)
    yield Comparison("predict on one row", "a typed pyfunc that does nothing", rates["ours"], rates["nothing"])
