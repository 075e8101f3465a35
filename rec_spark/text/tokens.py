"""Tokenize text. Spark and the served model run the same code, with the same stored tokenizer."""

from functools import lru_cache
from itertools import chain

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from rec_spark import storage
from rec_spark.features.fitted import Columns
from rec_spark.features.keys import id_text
from rec_spark.records import Document
from rec_spark.text.tasks import Classes, LabelSpec, TextTask, task_of

FILE_NAME = "text.json"
# These are the columns of the encoded table.
TOKENS, SEGMENTS = "tokens", "segments"
# A token is rarely longer than this. Text beyond `max_length` such tokens would be truncated, so it is not tokenized.
_CHARACTERS_PER_TOKEN = 100


class TextSpec(Document):
    """How text is encoded. The spec is stored beside the tokenizer's files and the network's `config.json`."""

    columns: tuple[str, ...]
    classes: Classes
    """A regression has none."""
    label: LabelSpec = LabelSpec()
    max_length: int
    pad: int
    """The id of the padding token."""
    has_segments: bool
    """Whether the network takes `token_type_ids`, which tell it which text of a pair a token is from."""
    pretrained: str
    """The folder of the weights that training starts from."""

    @property
    def task(self) -> TextTask:
        return task_of(self.classes, self.label)

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a spec. One in `<workspace>/<name>/features/<id>` uses that workspace's weights, even after a move."""
        spec = super().read(path)
        workspace = path.rsplit("/", 4)[0]
        path_in_workspace = spec.pretrained.split("/")[-2:]
        pretrained = storage.join(workspace, *path_in_workspace)
        return spec.model_copy(update={"pretrained": pretrained}) if storage.exists(pretrained) else spec


def read_spec(folder: str) -> TextSpec:
    return TextSpec.read(storage.join(folder, FILE_NAME))


class Tokenizer:
    def __init__(self, folder: str) -> None:
        # A Spark worker imports this library much faster than it would import transformers.
        import tokenizers

        local_folder = storage.local_copy(folder)
        self.spec = TextSpec.read(str(local_folder / FILE_NAME))
        self._tokenizer = tokenizers.Tokenizer.from_file(str(local_folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.spec.max_length)

    def encode(self, columns: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return all the rows' token ids and segment ids, flat, and each row's length. Null counts as empty text."""
        max_characters = _CHARACTERS_PER_TOKEN * self.spec.max_length
        texts = [[text[:max_characters] for text in _texts(columns[name], name)] for name in self.spec.columns]
        texts_or_pairs = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
        encodings = self._tokenizer.encode_batch_fast(texts_or_pairs)
        # Some tokenizers add no special tokens, but a network needs at least one token in each row.
        ids = [encoding.ids or [self.spec.pad] for encoding in encodings]
        segments = [encoding.type_ids or [0] for encoding in encodings]
        flat_ids = np.fromiter(chain.from_iterable(ids), np.int32)
        flat_segments = np.fromiter(chain.from_iterable(segments), np.int32)
        return flat_ids, flat_segments, np.fromiter(map(len, ids), np.int32)


@lru_cache(maxsize=2)
def shared_tokenizer(folder: str) -> Tokenizer:
    """Return a folder's tokenizer, which a Spark worker loads once for all its tasks."""
    return Tokenizer(folder)


def padded(spec: TextSpec, tokens: np.ndarray, segments: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Return the network's arguments as [B, L], where L is the length of the longest of these rows."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    arrays = {"input_ids": np.full(mask.shape, spec.pad, np.int64), "attention_mask": mask.astype(np.int64)}
    arrays["input_ids"][mask] = tokens
    if spec.has_segments:
        arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
        arrays["token_type_ids"][mask] = segments
    return arrays


def _texts(values: pa.Array, name: str) -> list[str]:
    return id_text(values, name).fill_null("").to_pylist()
