"""Training jobs without Spark, and ways to run them."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from rec_spark.bundle.manifest import MANIFEST, Tile, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.bundle.tiles import read_into
from rec_spark.config.model import parse_options
from rec_spark.config.train import Train
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature, NumericFeature
from rec_spark.readers.packing import pack
from rec_spark.readers.parquet import row_groups
from rec_spark.tasks.next_item import ITEM_SHARE
from rec_spark.tasks.task import LABEL, WEIGHT, LabelStatistics
from rec_spark.training.events import take_events
from rec_spark.training.job import JOB, OUTCOME, Job, Outcome

# The features are hashed, so that a served model needs no vocabulary. `tiny` has a table of four rows.
FEATURES = FittedFeatures(
    ids=(
        IdFeature(name="user", kind="categorical", columns=("user",), rows=42, hashed=True),
        IdFeature(name="item", kind="categorical", columns=("item",), rows=32, hashed=True),
        IdFeature(name="tiny", kind="categorical", columns=("tiny",), rows=4, hashed=True),
        IdFeature(name="tags", kind="multi_hot", columns=("tags",), rows=12, hashed=True),
    ),
    numeric=(NumericFeature(name="price"),),
)

WITH_HISTORY = FEATURES.model_copy(update={"ids": (*FEATURES.ids, FEATURES.ids[1].as_history())})
RETRIEVER = {
    "type": "two_tower",
    "loss": "softmax",
    "dim": 8,
    "query": ["user", "history"],
    "candidate": ["item", "tags"],
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def random_rows(features, rows, *, seed=0):
    """Encoded rows whose label follows from every feature, and a little noise."""
    generator, effects = np.random.default_rng(seed), np.random.default_rng(99)
    encoded, logits = {}, np.zeros(rows)
    for place, feature in enumerate(features.ids):
        lengths = generator.integers(1, 4, rows) if feature.kind == "multi_hot" else np.ones(rows, int)
        ids = encoded[layout.ids_column(place)] = generator.integers(2, feature.rows, lengths.sum(), dtype=np.int32)
        if feature.kind == "multi_hot":
            encoded[layout.lengths_column(place)] = lengths.astype(np.int32)
        logits += (
            np.bincount(np.repeat(np.arange(rows), lengths), effects.normal(size=feature.rows)[ids], rows) / lengths
        )
    for place in range(len(features.numeric)):
        encoded[layout.number_column(place)] = generator.normal(size=rows).astype(np.float32)
        logits += encoded[layout.number_column(place)]
    middle = np.median(logits) if rows else 0
    return encoded | {LABEL: (logits + 0.3 * generator.normal(size=rows) > middle).astype(np.float32)}


def weighted_rows(features, rows, *, seed=0):
    """Random rows with weights of 0, 1 and 2."""
    weights = np.random.default_rng([seed, 1]).integers(3, size=rows).astype(np.float32)
    return random_rows(features, rows, seed=seed) | {WEIGHT: weights}


def implicit_rows(features, rows, *, seed=0):
    """Weighted rows for a softmax, with a made-up share for each item, which is the second feature."""
    encoded = weighted_rows(features, rows, seed=seed)
    return encoded | {ITEM_SHARE: (0.3 / encoded[layout.ids_column(1)]).astype(np.float32)}


def write_rows(path, encoded, features, *, lists=None, row_group_size=None):
    """Store encoded rows as `prepare` does. `lists` are the lengths of the lists that they form."""
    bags = layout.bag_columns(features)
    columns = {}
    for name, values in encoded.items():
        lengths = encoded[bags[name]] if name in bags else None
        if lists is not None:
            lengths = np.asarray(lists) if lengths is None else np.add.reduceat(lengths, np.cumsum(lists) - lists)
        columns[name] = pa.array(values) if lengths is None else pack(values, lengths)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return str(path)


def make_job(
    run,
    *,
    features=FEATURES,
    sizes=(600,),
    validation=200,
    model=None,
    list_length=None,
    make_rows=random_rows,
    weighted=False,
    warm_start=None,
    **train,
):
    """Write a job, its features and its rows into the folder `run`."""
    is_softmax = (model or {}).get("loss") == "softmax"
    run = Path(run)
    features.write(str(run / "features" / FILE_NAME))

    def groups(name, rows, seed):
        lists = None
        if list_length:
            lists = np.random.default_rng(seed).integers(1, 2 * list_length, rows // list_length)
            rows = lists.sum()
        return row_groups([write_rows(run / name, make_rows(features, rows, seed=seed), features, lists=lists)])

    job = Job(
        learner="rec_spark.training." + ("retriever:Retriever" if is_softmax else "recommender:Recommender"),
        features=str(run / "features"),
        label=LabelStatistics(mean=0.5, list_length=list_length, weighted=weighted),
        model=parse_options(model or {"type": "wide_deep", "dim": 8, "layers": [16]}).model_dump(mode="json"),
        train=Train(**{"epochs": 2, "batch_size": 64, "accelerator": "cpu", "precision": "float32", **train}),
        monitor=train.get("monitor") or ("softmax_loss" if is_softmax else "ndcg_at_10" if list_length else "auroc"),
        training_rows=[group for seed, rows in enumerate(sizes) for group in groups(f"{seed}.parquet", rows, seed)],
        validation_rows=groups("validation.parquet", validation, 1000) if validation else (),
        warm_start=warm_start and str(warm_start),
    )
    job.write(str(run / JOB))
    return job


def train_here(run):
    """Be the one rank of the job in `run`."""
    from rec_spark.training.rank import main

    alone = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    with mock.patch.dict(os.environ, alone, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())):
        try:
            main(str(run))
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    return Outcome.read(f"{run}/{OUTCOME}")


def launch_here(run, placement, *, record, verbose=False):
    outcome = train_here(run)
    for events in take_events(run):
        record(events)
    return outcome


def torchrun(ranks, module, *arguments, check=True):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "--module", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def whole_weights(folder):
    """A folder's dense weights and its tables, each put together from its tiles."""
    weights = read_tensors(f"{folder}/dense.safetensors")
    for name, tiles in Weights.read(f"{folder}/{MANIFEST}").tables.items():
        rows, width = max(tile.row + tile.rows for tile in tiles), max(tile.column + tile.width for tile in tiles)
        weights[name] = torch.full((rows, width), torch.nan)
        read_into(weights[name], Tile(row=0, column=0, rows=rows, width=width), str(folder), name, tiles)
    return weights


def measurements(run, name):
    """The (step, value) pairs that a run has reported under `name`."""
    from rec_spark.training.events import Events

    files = sorted(Path(run, "events").glob("*.json"))
    reported = [own for file in files for own in Events.read(str(file)).measurements]
    return [(own.step, own.values[name]) for own in reported if name in own.values]
