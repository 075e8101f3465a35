"""Shuffled batches, ready for the device, against decoding alone."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow.parquet as pq
import torch

from benchmarks.bench import Bench, prepared_of
from benchmarks.comparing import Comparison, in_turn, rate
from rec_spark.readers.plan import Position
from rec_spark.stages.placement import Placement
from rec_spark.stages.runs import job_for
from rec_spark.terminal import say
from rec_spark.training.recommenders.scoring_learner import ScoringLearner
from rec_spark.training.schedule import Schedule

_BATCH_SIZE = 16_384


def readers(bench: Bench) -> Iterator[Comparison]:
    context, prepared = prepared_of(bench.criteo)
    job = job_for(context, prepared, context.config.variants()["model"], Placement(1, True, False, False))
    epochs, cores = 3, os.cpu_count() or 1

    def ours(reader: str, cores: int) -> None:
        settings = {"reader": reader, "epochs": epochs, "max_steps": None, "batch_size": _BATCH_SIZE}
        reading_job = job.model_copy(update={"train": job.train.model_copy(update=settings)})
        learner = ScoringLearner(reading_job)
        learner.device = torch.device(bench.device)
        for _ in Schedule(reading_job, learner, rank=0, ranks=1, step=0, position=Position(), cores=cores).steps:
            pass

    def row_groups_alone() -> None:
        for group in job.training_rows * epochs:
            pq.ParquetFile(group.file).read_row_group(group.number)

    sides: dict[str, Callable[[], object]] = {
        "petastorm": partial(ours, "petastorm", cores),
        "arrow": partial(ours, "arrow", cores),
        "one thread": partial(ours, "arrow", 1),
        "limit": row_groups_alone,
    }
    rows = epochs * prepared.rows["train"]
    rates = in_turn({name: partial(rate, rows, work) for name, work in sides.items()}, rounds=max(bench.rounds, 3))
    say(f"With one reading thread in place of {cores}, Arrow gives {rates['one thread']:,.0f} rows a second.")
    yield Comparison("batches through Arrow", "pyarrow's row groups alone", rates["arrow"], rates["limit"])
    yield Comparison("batches through Petastorm", "our Arrow reader", rates["petastorm"], rates["arrow"])
