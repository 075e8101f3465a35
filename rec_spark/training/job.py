"""The files through which the driver gives the ranks their job, and the ranks report its outcome."""

from typing import Any

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST
from rec_spark.config.train import Train
from rec_spark.readers.plan import RowGroup
from rec_spark.records import Document
from rec_spark.tasks.task import LabelStatistics

JOB, OUTCOME, FAILURES, CHECKPOINTS = "job.json", "outcome.json", "failures", "checkpoints"
# A file of this name in a run's folder ends the run at its next validation.
STOP = "stop"


class Job(Document):
    """One training run. Its folder, which holds this file, also takes its checkpoints and results."""

    learner: str
    """The import path of the family's `Learner`."""
    features: str
    code: str | None = None
    """The folder with the source of a user's network."""
    callback_code: str | None = None
    """The folder with the source of a user's callbacks."""
    label: LabelStatistics
    model: dict[str, Any]
    train: Train
    monitor: str
    training_rows: tuple[RowGroup, ...]
    validation_rows: tuple[RowGroup, ...]
    catalogue_rows: tuple[RowGroup, ...] = ()
    """One encoded row for each item, from which uniform negatives are sampled."""
    query_rows: tuple[RowGroup, ...] = ()
    candidate_rows: tuple[RowGroup, ...] = ()
    """With `query_rows`, the top-k problem on which a retriever is validated."""
    time_bandwidth: float | None = None
    """For a retriever with a trend, how far apart in time quantiles a row and its negatives typically are."""
    stop_at_share: float | None = None
    """For a refit, the share of the learning rate schedule at which the chosen checkpoint was taken."""
    plateau_steps: int = 0
    """Before this step, a run whose validation has only stalled goes on."""
    warm_start: str | None = None
    """The weights that the run starts from."""


class Outcome(Document):
    """A finished run."""

    weights: str
    """The exported model's folder, relative to the run's."""
    steps: int
    schedule_length: int
    """The number of steps over which the learning rates were scheduled. A refit follows the same schedule."""
    best_step: int
    metrics: dict[str, float]
    """The best checkpoint's metrics on the validation split."""
    peak_memory: tuple[int, ...]
    """Each rank's peak resident size, in bytes."""


class Failure(Document):
    """Why a rank stopped. The launcher keeps only the end of its output, which is mostly other ranks' noise."""

    rank: int
    time: float
    message: str
    trace: str


def checkpoint_folder(run: str, step: int) -> str:
    return storage.join(run, CHECKPOINTS, f"step-{step:09}")


def checkpoint_steps(run: str) -> list[int]:
    """Return the steps that have a checkpoint folder, whether or not it is complete."""
    names = storage.children(storage.join(run, CHECKPOINTS))
    return [int(name.removeprefix("step-")) for name in names if name.startswith("step-")]


def complete_checkpoints(run: str) -> list[int]:
    return [
        step for step in checkpoint_steps(run) if storage.exists(storage.join(checkpoint_folder(run, step), MANIFEST))
    ]
