"""A served text classifier. All that it needs is in its bundle, so it never uses the network."""

from typing import Any

import numpy as np
import pandas as pd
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

_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}


class TextPredictor:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.tokenizer, self.device, self.batch_size = (
            Tokenizer(bundle.features),
            torch_device(runtime.device),
            runtime.batch_size,
        )
        self.classes = self.tokenizer.spec.classes
        folder = storage.local_copy(bundle.weights)
        Weights.read(str(folder / MANIFEST))
        settings = transformers.AutoConfig.from_pretrained(storage.local_copy(bundle.features))
        self.network = transformers.AutoModelForSequenceClassification.from_config(settings, dtype=torch.float32)
        self.network.load_state_dict(read_tensors(str(folder / DENSE)))
        self.network.to(self.device).eval()

    def answer(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        predictions, scores = self.classify(request_columns(request, self.tokenizer.spec.columns))
        return pd.DataFrame({"prediction": predictions, "score": scores})

    def classify(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Each row's likeliest class, and its probability."""
        logs = self.log_probabilities(columns)
        return np.array(self.classes)[logs.argmax(axis=1)], np.exp(logs.max(axis=1).astype(np.float64))

    @torch.inference_mode()
    def log_probabilities(self, columns: Columns) -> np.ndarray:
        """[B, classes]. Rows of like length are run together, so that little is padding."""
        tokens, segments, lengths = self.tokenizer.encode(columns)
        starts, waiting = np.cumsum(lengths) - lengths, np.argsort(-lengths, kind="stable")
        logs = np.empty((len(lengths), len(self.classes)), np.float32)
        while len(waiting):
            size = min(max(_TOKENS_AT_ONCE[self.device.type] // lengths[waiting[0]], 1), self.batch_size)
            rows, waiting = waiting[:size], waiting[size:]
            places = np.concatenate([np.arange(starts[row], starts[row] + lengths[row]) for row in rows])
            arrays = padded(self.tokenizer.spec, tokens[places], segments[places], lengths[rows])
            logits = self.network(
                **{name: torch.from_numpy(own).to(self.device) for name, own in arrays.items()}
            ).logits
            logs[rows] = logits.log_softmax(1).cpu().numpy()
        return logs
