"""How far a run has come. Each checkpoint holds this, so that training resumes at the very next row."""

from rec_spark import storage
from rec_spark.metrics.definitions import Metric
from rec_spark.readers.plan import Position
from rec_spark.records import Document
from rec_spark.training.job import checkpoint_folder, complete_checkpoints

PROGRESS = "progress.json"


class Progress(Document):
    """The learning rates and the random numbers follow from the step, so they need not be stored."""

    step: int = 0
    position: Position = Position()
    validations: dict[int, dict[str, float]] = {}
    """The metrics at each step that had a validation."""
    is_stopped: bool = False
    """Whether the run has ended. It is recorded only for a user's callbacks, whose decision cannot be derived."""

    @classmethod
    def of_run(cls, run: str) -> "Progress":
        """Read the progress of a run's last complete checkpoint, or return that of a new run."""
        steps = complete_checkpoints(run)
        return cls.read(storage.join(checkpoint_folder(run, steps[-1]), PROGRESS)) if steps else cls()

    def steps_best_first(self, monitor: Metric) -> list[int]:
        """Return the validated steps from best to worst. Of two that are equal, the earlier comes first."""
        return sorted(self.validations, key=lambda step: (-monitor.merit(self.validations[step][monitor.name]), step))
