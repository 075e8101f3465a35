"""Text to tokens. Spark and the served model run the same code, from the same stored tokenizer."""

from functools import lru_cache
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.features.fitted import Columns
from rec_spark.features.keys import id_text
from rec_spark.records import Document

FILE_NAME, TOKENS, SEGMENTS = "text.json", "tokens", "segments"
# A token is rarely longer than this, so what lies past it would be cut anyway, and is not tokenized.
_CHARACTERS_PER_TOKEN = 100


class TextSpec(Document):
    """It lies beside the tokenizer's files and the network's `config.json`."""

    columns: tuple[str, ...]
    classes: tuple[int, ...] | tuple[str, ...]
    max_length: int
    pad: int
    has_segments: bool
    """Whether the network is told which of a pair's texts a token is from."""
    pretrained: str
    """The folder of the weights that training starts from."""

    @classmethod
    def read(cls, path: str) -> Self:
        """A spec in `<workspace>/<name>/features/<id>` gets that workspace's weights, wherever it has been moved to."""
        spec = super().read(path)
        workspace = path.rsplit("/", 4)[0]
        pretrained = storage.join(workspace, *spec.pretrained.split("/")[-2:])
        return spec.model_copy(update={"pretrained": pretrained}) if storage.exists(pretrained) else spec


class Tokenizer:
    def __init__(self, folder: str) -> None:
        # The small library, which a Spark worker imports in a moment.
        import tokenizers

        local = storage.local_copy(folder)
        self.spec = TextSpec.read(str(local / FILE_NAME))
        self._tokenizer = tokenizers.Tokenizer.from_file(str(local / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.spec.max_length)

    def encode(self, columns: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All the rows' tokens and their segments, flat, and each row's length. Null is the empty text."""
        most = _CHARACTERS_PER_TOKEN * self.spec.max_length
        texts = [[text[:most] for text in _texts(columns[name], name)] for name in self.spec.columns]
        rows = self._tokenizer.encode_batch_fast(texts[0] if len(texts) == 1 else list(zip(*texts, strict=True)))
        # Some tokenizers add no special tokens, and a network needs at least one.
        ids, segments = [row.ids or [self.spec.pad] for row in rows], [row.type_ids or [0] for row in rows]
        flat_ids, flat_segments = (np.fromiter(chain.from_iterable(own), np.int32) for own in (ids, segments))
        return flat_ids, flat_segments, np.fromiter(map(len, ids), np.int32)


@lru_cache(maxsize=2)
def shared_tokenizer(folder: str) -> Tokenizer:
    return Tokenizer(folder)


def padded(spec: TextSpec, tokens: np.ndarray, segments: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
    """The network's arguments, [B, L], where L is these rows' longest."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    arrays = {"input_ids": np.full(mask.shape, spec.pad, np.int64), "attention_mask": mask.astype(np.int64)}
    arrays["input_ids"][mask] = tokens
    if spec.has_segments:
        arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
        arrays["token_type_ids"][mask] = segments
    return arrays


def _texts(values: pa.Array, name: str) -> list[str]:
    return id_text(values, name).fill_null("").to_pylist()
