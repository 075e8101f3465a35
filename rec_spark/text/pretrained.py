"""A pretrained model's files, copied into the workspace, since executors may have no way to the Hub."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from rec_spark import storage
from rec_spark.config.text import TextOptions
from rec_spark.errors import RecSparkError
from rec_spark.text.tokens import FILE_NAME, TextSpec

_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


def write_spec(
    options: TextOptions,
    columns: tuple[str, ...],
    classes: tuple[int, ...] | tuple[str, ...],
    *,
    folder: str,
    cache: str,
) -> None:
    """Store the tokenizer and the network's settings in `folder`, and the weights in `cache`."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    name, source = options.pretrained, Path(options.pretrained).expanduser()
    try:
        if not source.is_dir():
            patterns = [*_WEIGHTS, "*.json", "*.txt", "*.model"]
            source = Path(
                huggingface_hub.snapshot_download(
                    name, revision=options.revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        labels = dict(enumerate(map(str, classes)))
        settings = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, id2label=labels, label2id={own: number for number, own in labels.items()}
        )
    except Exception as error:
        # The Hub's client and transformers raise errors of many unrelated types.
        cause = str(error).strip().splitlines()[0]
        raise RecSparkError(
            f"model.pretrained is {name}, which is no folder or Hub model that loads: {cause}"
        ) from error
    weights = sorted(path for pattern in _WEIGHTS for path in source.glob(pattern))
    if not weights:
        raise RecSparkError(f"{name} has no model.safetensors. Weights that are pickled are never loaded.")

    identity = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime) for path in weights]
    copy = storage.join(cache, hashlib.sha256(repr(identity).encode()).hexdigest()[:16])
    for path in (path for path in weights if not storage.exists(storage.join(copy, path.name))):
        with path.open("rb") as file, storage.replacing(storage.join(copy, path.name)) as target:
            shutil.copyfileobj(file, target)

    # A decoder has no token for padding, and finds each row's end by the one that it is given.
    settings.pad_token_id = next(own for own in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if own is not None)
    with tempfile.TemporaryDirectory() as local:
        tokenizer.backend_tokenizer.save(f"{local}/tokenizer.json")
        settings.save_pretrained(local)
        storage.copy_folder(local, folder)
    limits = (options.max_length, tokenizer.model_max_length, getattr(settings, "max_position_embeddings", None))
    TextSpec(
        columns=columns,
        classes=classes,
        max_length=min(filter(None, limits)),
        pad=settings.pad_token_id,
        has_segments="token_type_ids" in tokenizer.model_input_names,
        pretrained=copy,
    ).write(storage.join(folder, FILE_NAME))
