"""Shuffled batches, ready for the device, against the readers' own loaders."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow.parquet as pq
import torch

from benchmarks.bench import Bench, prepared_of
from benchmarks.comparing import Comparison, in_turn, rate
from rec_spark.readers.plan import Position
from rec_spark.stages.placement import Placement
from rec_spark.stages.runs import job_for
from rec_spark.training.recommenders.scoring_learner import ScoringLearner
from rec_spark.training.schedule import Schedule


def readers(bench: Bench) -> Iterator[Comparison]:
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    context, prepared = prepared_of(bench.criteo)
    job = job_for(context, prepared, context.config.variants()["model"], Placement(1, True, False, False))
    rows, files = prepared.rows["train"], sorted({group.file for group in job.training_rows})
    learner, size = ScoringLearner(job), job.train.batch_size
    learner.device = torch.device(bench.device)

    def ours(reader: str) -> None:
        train = job.train.model_copy(update={"reader": reader, "epochs": 1, "max_steps": None})
        for _ in Schedule(
            job.model_copy(update={"train": train}), learner, rank=0, ranks=1, step=0, position=Position()
        ).steps:
            pass

    def petastorms_loader() -> None:
        reader = make_batch_reader(
            [f"file://{file}" for file in files], schema_fields=list(learner.column_types), reader_pool_type="dummy"
        )
        with BatchedDataLoader(reader, batch_size=size, shuffling_queue_capacity=100_000) as batches:
            for _ in batches:
                pass

    def row_groups_alone() -> None:
        for group in job.training_rows:
            pq.ParquetFile(group.file).read_row_group(group.number)

    sides: dict[str, Callable[[], object]] = {
        "petastorm": partial(ours, "petastorm"),
        "loader": petastorms_loader,
        "arrow": partial(ours, "arrow"),
        "limit": row_groups_alone,
    }
    rates = in_turn({name: partial(rate, rows, work) for name, work in sides.items()}, rounds=bench.rounds)
    yield Comparison("batches through Petastorm", "its BatchedDataLoader", rates["petastorm"], rates["loader"], 3)
    yield Comparison("batches through Arrow", "pyarrow's row groups alone", rates["arrow"], rates["limit"], 0.5)
