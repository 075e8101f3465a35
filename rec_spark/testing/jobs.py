"""Writing a training job without Spark, and running it in this process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.distributed as dist

from rec_spark.config.model import parse_options
from rec_spark.config.train import Train
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.metrics.definitions import SOFTMAX_LOSS
from rec_spark.readers.parquet import row_groups
from rec_spark.readers.plan import RowGroup
from rec_spark.tasks import task_for
from rec_spark.tasks.task import LabelStatistics
from rec_spark.testing.rows import FEATURES, random_rows, write_rows
from rec_spark.training import rank
from rec_spark.training.job import JOB, OUTCOME, Job, Outcome
from rec_spark.training.rank import free_port as free_port

_VALIDATION_SEED = 1000
_TRAIN = {"epochs": 2, "batch_size": 64, "accelerator": "cpu", "precision": "float32"}


def make_job(
    run: Path,
    *,
    features: FittedFeatures = FEATURES,
    sizes: Sequence[int] = (600,),
    validation: int = 200,
    model: dict[str, Any] | None = None,
    list_length: int | None = None,
    make_rows: Callable[..., Encoded] = random_rows,
    weighted: bool = False,
    warm_start: Path | None = None,
    **train: Any,
) -> Job:
    """Write a job, its features and its rows into the folder `run`. `sizes` are the rows of each training file."""
    features.write(str(run / "features" / FILE_NAME))
    options = parse_options(model or {"type": "wide_deep", "dim": 8, "layers": [16]})
    task = task_for(options.loss, has_lists=bool(list_length), is_sequential=options.IS_SEQUENTIAL)

    def write_file(name: str, row_count: int, seed: int) -> list[RowGroup]:
        lists = None
        if list_length:
            lists = np.random.default_rng(seed).integers(1, 2 * list_length, row_count // list_length)
            row_count = int(lists.sum())
        return row_groups([write_rows(run / name, make_rows(features, row_count, seed=seed), features, lists=lists)])

    # A job for implicit feedback has no top-k problem here. Otherwise a metric that should be high is easy to judge.
    default_monitor = SOFTMAX_LOSS
    if task.has_label:
        default_monitor = next(metric for metric in task.validation_metrics if metric.higher_is_better)
    job = Job(
        learner=task.learner,
        features=str(run / "features"),
        label=LabelStatistics(mean=0.5, list_length=list_length, weighted=weighted),
        model=options.model_dump(mode="json"),
        train=Train.model_validate(_TRAIN | train),
        monitor=train.get("monitor") or default_monitor.name,
        training_rows=tuple(
            group for seed, size in enumerate(sizes) for group in write_file(f"{seed}.parquet", size, seed)
        ),
        validation_rows=tuple(write_file("validation.parquet", validation, _VALIDATION_SEED) if validation else ()),
        warm_start=str(warm_start) if warm_start else None,
    )
    job.write(str(run / JOB))
    return job


def validation_rows(features: FittedFeatures, row_count: int) -> Encoded:
    """Return the rows that `make_job` validates on by default."""
    return random_rows(features, row_count, seed=_VALIDATION_SEED)


def train_here(run: Path | str) -> Outcome:
    """Be the only rank of the job in `run`."""
    with mock.patch.dict(os.environ, rank.only_rank_variables()):
        try:
            rank.main(str(run))
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    return Outcome.read(f"{run}/{OUTCOME}")
