"""Raw columns to scores."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.features import layout
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import Columns
from rec_spark.models.network import Embeddings, build_network, tables_with_weights
from rec_spark.serving.devices import torch_device
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.store import StoredTable, TieredTable
from rec_spark.tasks import task_for


class Scorer:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.encoder = Encoder(bundle.features)
        self._columns = self.encoder.features.columns
        self.device, self.batch_size = torch_device(runtime.device), runtime.batch_size
        folder = storage.local_copy(bundle.weights)
        weights = Weights.read(str(folder / MANIFEST))
        network_type = stored_class(weights.model["type"], bundle.code)
        self.network = build_network(weights.model, self.encoder.features, network_type=network_type)
        self.network.load_state_dict(read_tensors(str(folder / DENSE)))
        self.network.to(self.device).eval()
        share = runtime.cache_share if self.device.type == "cuda" else 0.0
        self.tables = {
            name: TieredTable(
                StoredTable(folder, table, weights.tables[name], weights.kind), self.device, cache_share=share
            )
            for name, table in tables_with_weights(self.network.tables).items()
        }

    def scores(self, columns: Columns) -> np.ndarray:
        """Probabilities, or under a ranking loss the network's own scores, which only order a list."""
        return self.from_logits(self.logits(columns)) if len(next(iter(columns.values()))) else np.empty(0)

    def from_logits(self, logits: np.ndarray) -> np.ndarray:
        return task_for(self.network.options.loss).link(logits.astype(np.float64))

    def logits(self, columns: Columns) -> np.ndarray:
        return self.apply(self.network, columns)

    @torch.inference_mode()
    def apply(self, part: Callable[[Embeddings, Tensor], Tensor], columns: Columns) -> np.ndarray:
        """The network, or a part of it, on raw columns, a batch at a time."""
        rows, columns, results = len(next(iter(columns.values()))), self.completed(columns), []
        for start in range(0, rows, self.batch_size):
            size = min(self.batch_size, rows - start)
            batch = columns if size == rows else {name: values.slice(start, size) for name, values in columns.items()}
            results.append(part(*self.inputs(self.encoder.encode(batch), size)).cpu().numpy())
        return np.concatenate(results)

    def completed(self, columns: Columns) -> Columns:
        """The model's columns, with nulls for those that are not given, such as the other tower's."""
        rows = len(next(iter(columns.values())))
        return {name: columns[name] if name in columns else pa.nulls(rows) for name in self._columns}

    def inputs(self, encoded: layout.Encoded, rows: int) -> tuple[Embeddings, Tensor]:
        """The network's arguments for encoded rows."""
        embeddings = {
            name: self.tables[table.shares or name].look_up(
                encoded[layout.ids_column(table.position)], encoded.get(layout.lengths_column(table.position))
            )
            for name, table in self.network.tables.items()
        }
        return embeddings, torch.from_numpy(layout.numeric_matrix(encoded, self.encoder.features, rows)).to(self.device)
