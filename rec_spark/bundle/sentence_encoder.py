"""A frozen sentence encoder from Hugging Face, kept in a model's own folder."""

import tempfile
from functools import lru_cache
from typing import Any

import numpy as np

from rec_spark import storage
from rec_spark.errors import RecSparkError

_MAX_TOKENS = 256
_TEXTS_PER_BATCH = 64


def store_encoder(name: str, folder: str) -> int:
    """Copy a Hub model or a local one into `folder`, and return the length of its vectors."""
    try:
        tokenizer, model = _load(name)
    except ImportError as error:
        raise RecSparkError("A `pretrained` text feature needs rec_spark's extra `text`.") from error
    except Exception as error:
        # The Hub's client and transformers raise errors of many unrelated types.
        cause = str(error).strip().splitlines()[0]
        raise RecSparkError(
            f"features.text names {name}, which is no folder or Hub model that loads: {cause}"
        ) from error
    with tempfile.TemporaryDirectory() as local_folder:
        tokenizer.save_pretrained(local_folder)
        model.save_pretrained(local_folder)
        storage.copy_folder(local_folder, folder)
    return model.config.hidden_size


def embed_texts(folder: str, texts: list[str]) -> np.ndarray:
    """Return the mean of each text's last hidden states, as [texts, length]."""
    import torch

    tokenizer, model = _stored(folder)
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    max_length = min(_MAX_TOKENS, getattr(model.config, "max_position_embeddings", _MAX_TOKENS))
    # Texts of like lengths need little padding.
    order = np.argsort([len(text) for text in texts])
    for start in range(0, len(texts), _TEXTS_PER_BATCH):
        rows = order[start : start + _TEXTS_PER_BATCH]
        batch = [texts[row] for row in rows]
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        with torch.inference_mode():
            states, mask = model(**tokens).last_hidden_state, tokens["attention_mask"][:, :, None]
        vectors[rows] = ((states * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).float().numpy()
    return vectors


@lru_cache(maxsize=2)
def _stored(folder: str) -> tuple[Any, Any]:
    return _load(str(storage.local_copy(folder)))


def _load(source: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    model = transformers.AutoModel.from_pretrained(source, trust_remote_code=False, use_safetensors=True)
    return tokenizer, model.eval()
