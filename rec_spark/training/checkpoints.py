"""A run's checkpoints: weights that can be served as they are, and all else that training needs to go on."""

import torch
import torch.distributed as dist

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST
from rec_spark.bundle.tensors import read_tensors, write_tensors
from rec_spark.config.train import ExportType
from rec_spark.metrics import sign_of
from rec_spark.readers.plan import Position
from rec_spark.records import Document
from rec_spark.training.job import checkpoint_folder, checkpoint_steps, complete_checkpoints
from rec_spark.training.learner import Learner

_PROGRESS, _OPTIMIZER = "progress.json", "optimizer.safetensors"


class Progress(Document):
    """How far a run has come. The schedule and the random numbers follow from the step."""

    step: int = 0
    position: Position = Position()
    validations: dict[int, dict[str, float]] = {}
    """The metrics at each step that had a validation."""

    def ranked(self, monitor: str) -> list[int]:
        """The validated steps, best first, and the earlier of two equals first."""
        return sorted(self.validations, key=lambda step: (-sign_of(monitor) * self.validations[step][monitor], step))

    def validations_since_best(self, monitor: str) -> int:
        return sum(step > self.ranked(monitor)[0] for step in self.validations)


class Checkpoints:
    """Every method is called by all the ranks together."""

    def __init__(self, run: str, learner: Learner, *, monitor: str, keep: int) -> None:
        self._run, self._learner, self._monitor, self._keep = run, learner, monitor, keep

    def resume(self, optimizer: torch.optim.Optimizer) -> Progress:
        """Load the last complete checkpoint, if there is one."""
        steps = complete_checkpoints(self._run)
        if not steps:
            return Progress()
        folder = checkpoint_folder(self._run, steps[-1])
        self._learner.load(folder)
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in read_tensors(storage.join(folder, _OPTIMIZER)).items():
            parameter, name = key.split(".", 1)
            state.setdefault(int(parameter), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return Progress.read(storage.join(folder, _PROGRESS))

    def save(self, progress: Progress, optimizer: torch.optim.Optimizer) -> None:
        folder = checkpoint_folder(self._run, progress.step)
        if dist.get_rank() == 0:
            state = optimizer.state_dict()["state"]
            tensors = {f"{number}.{name}": value for number, own in state.items() for name, value in own.items()}
            write_tensors(storage.join(folder, _OPTIMIZER), {k: v for k, v in tensors.items() if v is not None})
            progress.write(storage.join(folder, _PROGRESS))
        self._write_weights(folder, progress.step, export=None)
        if dist.get_rank() == 0:
            kept = {progress.step, *progress.ranked(self._monitor)[: self._keep]}
            # Later steps are a killed run's leftovers, but other ranks may be writing the next one already.
            for step in (step for step in checkpoint_steps(self._run) if step < progress.step and step not in kept):
                _remove(checkpoint_folder(self._run, step))

    def export(self, step: int, folder: str, kind: ExportType) -> None:
        self._learner.load(checkpoint_folder(self._run, step))
        self._write_weights(folder, step, export=kind)

    def _write_weights(self, folder: str, step: int, *, export: ExportType | None) -> None:
        self._learner.save_own(folder, export=export)
        dist.barrier()
        if dist.get_rank() == 0:
            self._learner.write_manifest(folder, step=step, export=export)
        dist.barrier()


def _remove(folder: str) -> None:
    # The manifest goes first, so that half a checkpoint never passes for a whole one.
    storage.remove(storage.join(folder, MANIFEST))
    storage.remove(folder)
