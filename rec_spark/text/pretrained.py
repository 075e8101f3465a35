"""Copy a pretrained model's files into the workspace, since executors may have no access to the Hugging Face Hub."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from rec_spark import storage
from rec_spark.config.text import TextOptions
from rec_spark.errors import RecSparkError
from rec_spark.text.tasks import TextTask
from rec_spark.text.tokens import FILE_NAME, TextSpec

_WEIGHT_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")


def write_spec(options: TextOptions, columns: tuple[str, ...], task: TextTask, *, folder: str, cache: str) -> None:
    """Store the spec, the tokenizer and the network's config in `folder`, and the pretrained weights in `cache`."""
    import transformers

    transformers.logging.set_verbosity_error()
    id2label = dict(enumerate(task.output_names))
    label2id = {label: index for index, label in id2label.items()}
    try:
        source = _local_folder(options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model_config = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, id2label=id2label, label2id=label2id, problem_type=task.PROBLEM_TYPE
        )
    except Exception as error:
        # The Hub's client and transformers raise errors of many unrelated types.
        cause = str(error).strip().splitlines()[0]
        raise RecSparkError(
            f"model.pretrained is {options.pretrained}, which is no folder or Hub model that loads: {cause}"
        ) from error
    weight_files = sorted(path for pattern in _WEIGHT_PATTERNS for path in source.glob(pattern))
    if not weight_files:
        raise RecSparkError(
            f"{options.pretrained} has no model.safetensors. Weights that are pickled are never loaded."
        )
    weights_folder = _copy_to_cache(weight_files, cache)

    # A decoder has no padding token, but finds the end of each row by the one that its config names.
    pad_candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    model_config.pad_token_id = next(token for token in pad_candidates if token is not None)
    with tempfile.TemporaryDirectory() as local_folder:
        tokenizer.backend_tokenizer.save(f"{local_folder}/tokenizer.json")
        model_config.save_pretrained(local_folder)
        storage.copy_folder(local_folder, folder)
    limits = (options.max_length, tokenizer.model_max_length, getattr(model_config, "max_position_embeddings", None))
    TextSpec(
        columns=columns,
        classes=task.classes,
        label=task.label,
        max_length=min(limit for limit in limits if limit),
        pad=model_config.pad_token_id,
        has_segments="token_type_ids" in tokenizer.model_input_names,
        pretrained=weights_folder,
    ).write(storage.join(folder, FILE_NAME))


def _local_folder(options: TextOptions) -> Path:
    """Return the folder that `model.pretrained` names, or else download the Hub model of that name."""
    import huggingface_hub

    folder = Path(options.pretrained).expanduser()
    if folder.is_dir():
        return folder
    patterns = [*_WEIGHT_PATTERNS, "*.json", "*.txt", "*.model"]
    snapshot = huggingface_hub.snapshot_download(
        options.pretrained, revision=options.revision, allow_patterns=patterns, ignore_patterns="*/*"
    )
    return Path(snapshot)


def _copy_to_cache(files: list[Path], cache: str) -> str:
    """Copy the files once into a folder that is named for their paths, sizes and times, and return that folder."""
    identity = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime) for path in files]
    folder = storage.join(cache, hashlib.sha256(repr(identity).encode()).hexdigest()[:16])
    for path in files:
        destination = storage.join(folder, path.name)
        if not storage.exists(destination):
            with path.open("rb") as source, storage.atomic_write(destination) as target:
                shutil.copyfileobj(source, target)
    return folder
