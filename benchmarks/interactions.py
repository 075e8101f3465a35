"""Click networks beside a plain MLP, on generated rows in which pairs of ten fields decide the label."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import Tensor, nn

from rec_spark.config.model import parse_options
from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures, IdFeature
from rec_spark.features.layout import Encoded
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.tasks.task import LABEL
from rec_spark.terminal import table_text
from rec_spark.testing.jobs import make_job, train_here

_SIZES = (10, 20, 20, 50, 50, 100, 100, 200, 500, 1000)
_ROWS, _VALIDATION_ROWS, _BATCH_SIZE = 100_000, 20_000, 512
FEATURES = FittedFeatures(
    ids=tuple(
        IdFeature(name=f"f{field}", kind="categorical", columns=(f"f{field}",), rows=FIRST_INDEX + size, hashed=True)
        for field, size in enumerate(_SIZES)
    ),
    numeric=(),
)


def paired_rows(features: FittedFeatures, row_count: int, *, seed: int = 0) -> Encoded:
    """Each id has an effect and a vector. The dot products of eight pairs of fields add to the logit."""
    truth, generator = np.random.default_rng(7), np.random.default_rng(seed)
    vectors, effects = [truth.normal(size=(size, 4)) for size in _SIZES], [truth.normal(size=size) for size in _SIZES]
    ids = [(size * generator.random(row_count) ** 2).astype(np.int32) for size in _SIZES]
    logits = 0.25 * np.sum([effect[own] for effect, own in zip(effects, ids, strict=True)], axis=0) - 1
    for first, second in (truth.choice(len(_SIZES), 2, replace=False) for _ in range(8)):
        logits += 0.3 * (vectors[first][ids[first]] * vectors[second][ids[second]]).sum(axis=1)
    labels = (generator.random(row_count) < 1 / (1 + np.exp(-logits))).astype(np.float32)
    return {layout.ids_column(field): FIRST_INDEX + own for field, own in enumerate(ids)} | {LABEL: labels}


def our_auroc(model_type: str, folder: Path, *, epochs: int = 20) -> float:
    model = {"type": model_type}
    train = parse_options(model).train_defaults() | {"epochs": epochs, "batch_size": _BATCH_SIZE, "monitor": "log_loss"}
    make_job(
        folder,
        features=FEATURES,
        sizes=(_ROWS,),
        validation=_VALIDATION_ROWS,
        model=model,
        make_rows=paired_rows,
        **train,
    )
    return train_here(folder).metrics["auroc"]


def plain_auroc() -> float:
    """Embeddings and an MLP of our sizes under Adam, at the epoch with the best validation loss."""
    torch.manual_seed(0)
    starts = np.cumsum([0, *(feature.rows for feature in FEATURES.ids)])

    def tensors(rows: Encoded) -> tuple[Tensor, Tensor]:
        ids = np.column_stack([rows[layout.ids_column(field)] for field in range(len(_SIZES))]) + starts[:-1]
        return torch.from_numpy(ids), torch.from_numpy(rows[LABEL])

    ids, labels = tensors(paired_rows(FEATURES, _ROWS))
    held_out_ids, held_out_labels = tensors(paired_rows(FEATURES, _VALIDATION_ROWS, seed=1000))
    table = nn.Embedding(starts[-1], 16)
    nn.init.normal_(table.weight, std=0.05)
    layers = [nn.Linear(160, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)]
    network, results = nn.Sequential(table, nn.Flatten(), *layers, nn.Flatten(0)), []
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(10):
        for batch in torch.randperm(_ROWS).split(_BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(ids[batch]), labels[batch]).backward()
            optimizer.step()
        scores = network(held_out_ids).sigmoid().detach()
        results.append((log_loss(held_out_labels, scores), roc_auc_score(held_out_labels, scores)))
    return float(min(results)[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        figures = [(name, our_auroc(name, Path(scratch, name))) for name in ("wide_deep", "dcn", "dlrm")]
    print(table_text(("model", "validation AUROC"), [*figures, ("a plain MLP", plain_auroc())]))
