"""`auto` and the forecasters that need no training."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

from rec_spark import Pipeline

pytestmark = pytest.mark.slow
QUANTILES = [0.1, 0.5, 0.9]


@pytest.fixture(scope="module")
def chronos(tmp_path_factory):
    """A tiny Chronos-Bolt with random weights."""
    from chronos.chronos_bolt import ChronosBoltModelForForecasting
    from transformers import T5Config

    sizes = {"context_length": 64, "prediction_length": 8, "input_patch_size": 4, "input_patch_stride": 4}
    config = T5Config(d_model=16, d_ff=16, d_kv=8, num_heads=2, num_layers=1, decoder_start_token_id=0, vocab_size=2)
    config.chronos_config, config.chronos_pipeline_class = sizes | {"quantiles": QUANTILES}, "ChronosBoltPipeline"
    torch.manual_seed(0)
    ChronosBoltModelForForecasting(config).save_pretrained(folder := tmp_path_factory.mktemp("chronos"))
    return str(folder)


def weekly_rows():
    generator, steps = np.random.default_rng(0), np.arange(84)
    values = 100 + 30 * generator.normal(size=(12, 7))[:, steps % 7] + generator.normal(size=(12, 84))
    return pd.DataFrame(
        {"unique_id": np.repeat(list("abcdefghijkl"), 84), "ds": np.tile(steps, 12), "y": values.ravel()}
    )


def run(folder, series, **model):
    settings = {
        "name": "sales",
        "workspace": str(folder),
        "series": {"frequency": 1, "season": 7, "horizon": 7, **series},
        "model": model,
        "train": {"max_steps": 3},
        "mlflow": {"gate": False},
    }
    pipeline = Pipeline(settings, source=weekly_rows())
    result = pipeline.run()
    batch = pipeline.forecast().toPandas().sort_values(["unique_id", "ds"], ignore_index=True)
    served = pd.DataFrame(mlflow.pyfunc.load_model(result.model_uri).predict(weekly_rows().to_dict("list")))
    np.testing.assert_allclose(served.sort_values(["unique_id", "ds"]).forecast, batch.forecast, rtol=1e-4)
    return result, batch


def test_auto_finds_the_seasonal_methods_and_holds_no_other(tmp_path, in_process, chronos):
    result, _ = run(tmp_path, {"quantiles": QUANTILES}, type="auto", pretrained=chronos)

    weights = {each.member: each.weight for each in result.members if each.figure is not None}
    assert weights["seasonal_naive"] + weights["seasonal_quantiles"] == 1
    assert weights["chronos"] == weights["nhits"] == 0
    assert result.metrics["wql"] <= result.metrics["baseline_wql"]
    stored = tmp_path / "stored"
    mlflow.artifacts.download_artifacts(result.model_uri, dst_path=str(stored))
    assert not list(stored.rglob("chronos/model.safetensors"))


def test_chronos_as_the_model_gives_the_librarys_own_forecasts(tmp_path, spark, chronos):
    from chronos import BaseChronosPipeline

    _, batch = run(tmp_path, {}, type="chronos", pretrained=chronos)

    contexts = torch.tensor(weekly_rows().y.to_numpy().reshape(12, 84), dtype=torch.float32)
    expected, _ = BaseChronosPipeline.from_pretrained(chronos).predict_quantiles(contexts, 7, [0.5])
    np.testing.assert_allclose(batch.forecast, expected.ravel().clip(min=0), rtol=1e-3)
