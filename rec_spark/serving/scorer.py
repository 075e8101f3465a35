"""Raw columns to scores."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.bundle.code import use_code
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import Columns
from rec_spark.models.network import build_network
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.store import StoredTable, TieredTable


class Scorer:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.encoder = Encoder(bundle.features)
        self.device, self.batch_size = _device(runtime.device), runtime.batch_size
        folder = storage.local_copy(bundle.weights)
        weights = Weights.read(str(folder / MANIFEST))
        if bundle.code:
            use_code(bundle.code)
        self.network = build_network(weights.model, self.encoder.features)
        self.network.load_state_dict(read_tensors(str(folder / DENSE)))
        self.network.to(self.device).eval()
        share = runtime.cache_share if self.device.type == "cuda" else 0.0
        self.tables = {
            name: TieredTable(
                StoredTable(folder, table, weights.tables[name], weights.kind), self.device, cache_share=share
            )
            for name, table in self.network.tables.items()
        }

    def scores(self, columns: Columns) -> np.ndarray:
        """Probabilities, or under a ranking loss the network's own scores, which only order a list."""
        return self.from_logits(self.logits(columns))

    def from_logits(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.astype(np.float64)
        return np.exp(-np.logaddexp(0, -logits)) if self.network.options.loss == "bce" else logits

    @torch.inference_mode()
    def logits(self, columns: Columns) -> np.ndarray:
        rows = len(next(iter(columns.values())))
        logits = np.empty(rows, np.float32)
        for start in range(0, rows, self.batch_size):
            size = min(self.batch_size, rows - start)
            batch = columns if size == rows else {name: values.slice(start, size) for name, values in columns.items()}
            logits[start : start + size] = self.forward(self.encoder.encode(batch), size).cpu().numpy()
        return logits

    def forward(self, encoded: layout.Encoded, rows: int) -> Tensor:
        """Encoded rows -> logits [B]."""
        embeddings = {
            name: self.tables[name].look_up(
                encoded[layout.ids_column(table.position)], encoded.get(layout.lengths_column(table.position))
            )
            for name, table in self.network.tables.items()
        }
        numeric = torch.from_numpy(layout.numeric_matrix(encoded, self.encoder.features, rows))
        return self.network(embeddings, numeric.to(self.device))


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and not torch.cuda.is_available():
        raise RecSparkError(f"The device is {name}, but torch finds no GPU where the model runs.")
    return torch.device(name)


@lru_cache(maxsize=2)
def shared_scorer(bundle: Bundle, runtime: Runtime) -> Scorer:
    """A model, loaded once in a Spark worker for all its tasks."""
    return Scorer(bundle, runtime)
