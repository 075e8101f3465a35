"""The served text classifier. Its bundle holds all that it needs, so it never downloads anything."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import transformers

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.features.fitted import Columns
from rec_spark.serving.devices import torch_device
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import Runtime
from rec_spark.text.tokens import Tokenizer, padded

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}


class TextPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.tokenizer = Tokenizer(bundle.features)
        self.device = torch_device(runtime.device)
        self.batch_size = runtime.batch_size
        self.task = self.tokenizer.spec.task
        folder = storage.local_copy(bundle.weights)
        # Reading the manifest refuses weights that are incomplete, or in a newer format.
        Weights.read(str(folder / MANIFEST))
        model_config = transformers.AutoConfig.from_pretrained(storage.local_copy(bundle.features))
        self.network = transformers.AutoModelForSequenceClassification.from_config(model_config, dtype=torch.float32)
        self.network.load_state_dict(read_tensors(str(folder / DENSE)))
        self.network.to(self.device).eval()

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        return pa.table(self.predict(request_columns(request, self.tokenizer.spec.columns))).to_pandas()

    def predict(self, columns: Columns) -> dict[str, pa.Array]:
        return self.task.answer(self.outputs(columns))

    @torch.inference_mode()
    def outputs(self, columns: Columns) -> np.ndarray:
        """Return the task's outputs. Rows of similar length are batched together, so that there is little padding."""
        tokens, segments, lengths = self.tokenizer.encode(columns)
        starts = np.cumsum(lengths) - lengths
        pending_rows = np.argsort(-lengths, kind="stable")
        results = np.empty((len(lengths), len(self.task.output_names)))
        while len(pending_rows):
            longest = lengths[pending_rows[0]]
            batch_size = min(max(_TOKENS_PER_BATCH[self.device.type] // longest, 1), self.batch_size)
            rows, pending_rows = pending_rows[:batch_size], pending_rows[batch_size:]
            positions = np.concatenate([np.arange(starts[row], starts[row] + lengths[row]) for row in rows])
            arrays = padded(self.tokenizer.spec, tokens[positions], segments[positions], lengths[rows])
            arguments = {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}
            results[rows] = self.task.outputs(self.network(**arguments).logits)
        return results
