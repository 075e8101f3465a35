"""Chronos, a pretrained model that forecasts a series from its own past, with no training."""

import shutil
from pathlib import Path

import numpy as np

from rec_spark import storage
from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.forecasting.windows import Cuts, Panel

CONTEXT_STEPS = 512
_FILES = ("config.json", "model.safetensors")
_WINDOWS_PER_BATCH = 64


def copy_pretrained(name: str, folder: str) -> None:
    """Copy the model into the workspace, since executors and endpoints may have no access to the Hub."""
    import huggingface_hub

    source = Path(name).expanduser()
    try:
        source = (
            source if source.is_dir() else Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_FILES)))
        )
    except Exception as error:
        # The Hub's client raises errors of many unrelated types.
        raise RecSparkError(
            f"model.pretrained is {name}, which is no folder or Hub model that loads: {error}"
        ) from error
    for file_name in _FILES:
        if not (source / file_name).exists():
            raise RecSparkError(f"{name} has no {file_name}. Weights that are pickled are never loaded.")
        with (source / file_name).open("rb") as original, storage.atomic_write(storage.join(folder, file_name)) as copy:
            shutil.copyfileobj(original, copy)


class Chronos:
    def __init__(self, folder: str, device: str) -> None:
        from chronos import BaseChronosPipeline

        self._pipeline = BaseChronosPipeline.from_pretrained(str(storage.local_copy(folder)), device_map=device)

    def forecast(self, series: Series, panel: Panel, cuts: Cuts) -> np.ndarray:
        """Return [W, H, Q]. A missing target stays missing, and covariates are not read."""
        import torch

        contexts = panel.targets(cuts, int(np.clip(cuts.steps.max(), 1, CONTEXT_STEPS)), 0).astype(np.float32)
        results = []
        for batch in torch.from_numpy(contexts).split(_WINDOWS_PER_BATCH):
            quantiles, _ = self._pipeline.predict_quantiles(
                list(batch), prediction_length=series.horizon, quantile_levels=list(series.levels)
            )
            results += [each.float().cpu().numpy().reshape(series.horizon, -1) for each in quantiles]
        return np.nan_to_num(np.stack(results))
