"""The callbacks that restore, save and export a run. A checkpoint's weights can be served as they are."""

import resource
import sys
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from itertools import count
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST
from rec_spark.bundle.tensors import read_tensors, write_tensors
from rec_spark.config.train import ExportType
from rec_spark.training.hosts import all_gather, wait_for_files
from rec_spark.training.job import OUTCOME, Outcome, checkpoint_folder, checkpoint_steps
from rec_spark.training.learner import Submit, write_now
from rec_spark.training.module import TrainingModule
from rec_spark.training.progress import PROGRESS
from rec_spark.training.state_files import has_state, read_state, write_state

_OPTIMIZER = "optimizer.safetensors"
_CALLBACK_STATES = "callbacks"
# The share of a rank's spare memory on its host that the copies for a checkpoint may take.
_SNAPSHOT_SHARE = 0.25
_checkpoint_numbers = count()


class Restore(Callback):
    """Gives the model its first weights, or restores the last checkpoint. It must be the first callback."""

    def __init__(self, run: str, user_callbacks: Sequence[Callback]) -> None:
        self._run = run
        self._user_callbacks = user_callbacks

    def on_fit_start(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        module.learner.initialize()
        if module.resumed.step > 0:
            self._restore(trainer, module)
        wait_for_files()

    def _restore(self, trainer: Trainer, module: TrainingModule) -> None:
        folder = checkpoint_folder(self._run, module.resumed.step)
        module.learner.load(folder)
        _load_optimizer(trainer.optimizers[0], storage.join(folder, _OPTIMIZER))
        if has_state(storage.join(folder, _CALLBACK_STATES)):
            states = read_state(storage.join(folder, _CALLBACK_STATES))
            for position, callback in enumerate(self._user_callbacks):
                if state := states.get(str(position)):
                    callback.load_state_dict(state)


class _Snapshot:
    """Copies of tensors on the host, to be written later. Those that would exceed the budget are written at once."""

    def __init__(self, *, budget: float) -> None:
        self._budget = budget
        self.writes: list[Callable[[], None]] = []

    def submit(self, write: Callable[[Any], None], values: torch.Tensor | dict[str, torch.Tensor]) -> None:
        tensors = values if isinstance(values, dict) else {"": values}
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > self._budget:
            write(values)
            return
        self._budget -= size
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self.writes.append(partial(write, copies if isinstance(values, dict) else copies[""]))


class SaveAndExport(Checkpoint):
    """Saves a checkpoint after each validation and every `train.checkpoint_every` steps, and exports the best.

    A thread writes each rank's files while training goes on, one checkpoint at a time. The last rank to finish writes
    the manifest, so no thread waits for another rank.
    """

    def __init__(self, run: str, user_callbacks: Sequence[Callback]) -> None:
        self._run = run
        self._user_callbacks = user_callbacks
        self._writing: futures.Future[None] | None = None

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: TrainingModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._writing and self._writing.done():
            self._finish_writing()
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        if trainer.global_step % module.job.train.checkpoint_every == 0 and not ends_epoch:
            self._save(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._save(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        """Finish the checkpoint from before the failure. An error in that must not hide the first."""
        if self._writing:
            futures.wait([self._writing])

    def on_fit_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        """Export the best checkpoint, or the last if nothing was validated, and write the outcome for the driver."""
        self._finish_writing()
        wait_for_files()
        progress, export_type = module.progress, module.job.train.export
        best_step = next(iter(progress.steps_best_first(module.monitor)), progress.step)
        weights = f"model-{export_type}"
        if best_step != progress.step:
            module.learner.load(checkpoint_folder(self._run, best_step))
        _write_weights(module, storage.join(self._run, weights), export=export_type, submit=write_now)
        wait_for_files()

        peak_memory = tuple(peak for (peak,) in all_gather([_peak_memory()], module.root_device))
        if trainer.is_global_zero:
            module.learner.manifest(step=best_step, export=export_type).write(
                storage.join(self._run, weights, MANIFEST)
            )
            metrics = progress.validations.get(best_step, {})
            outcome = Outcome(
                weights=weights,
                steps=progress.step,
                schedule_length=module.schedule.length,
                best_step=best_step,
                metrics=metrics,
                peak_memory=peak_memory,
            )
            outcome.write(storage.join(self._run, OUTCOME))

    def _save(self, trainer: Trainer, module: TrainingModule) -> None:
        # The last step's loss was computed before its update, so a finite loss does not prove finite weights.
        parameters = module.learner.network.parameters()
        module.require_finite(float(sum(parameter.detach().sum() for parameter in parameters)), "A weight")
        progress = module.progress
        if self._user_callbacks:
            progress = progress.model_copy(update={"is_stopped": trainer.should_stop})
        folder = checkpoint_folder(self._run, progress.step)
        self._finish_writing()
        spare_memory = module.learner.hardware.host_memory - psutil.Process().memory_info().rss
        snapshot = _Snapshot(budget=_SNAPSHOT_SHARE * spare_memory)
        if trainer.is_global_zero:
            states = {str(position): callback.state_dict() for position, callback in enumerate(self._user_callbacks)}
            if any(states.values()):
                write_state(storage.join(folder, _CALLBACK_STATES), states)
            write_optimizer = partial(write_tensors, storage.join(folder, _OPTIMIZER))
            snapshot.submit(write_optimizer, _optimizer_state(trainer.optimizers[0]))
            snapshot.writes.append(partial(progress.write, storage.join(folder, PROGRESS)))
        _write_weights(module, folder, export=None, submit=snapshot.submit)

        manifest = module.learner.manifest(step=progress.step, export=None)
        best_steps = progress.steps_best_first(module.monitor)[: module.job.train.keep]
        # A thread's collectives could pair up with those of training, so the ranks count themselves in the store.
        store, key = dist.distributed_c10d._get_default_store(), f"rec_spark/checkpoints/{next(_checkpoint_numbers)}"
        ranks = trainer.world_size

        def write_checkpoint() -> None:
            while snapshot.writes:
                snapshot.writes.pop()()
            if store.add(key, 1) == ranks:
                manifest.write(storage.join(folder, MANIFEST))
                for step in checkpoint_steps(self._run):
                    # A later step is a killed run's leftover, but other ranks may be writing the next one already.
                    if step < progress.step and step not in best_steps:
                        _remove_checkpoint(checkpoint_folder(self._run, step))

        pool = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing = pool.submit(write_checkpoint)
        pool.shutdown(wait=False)

    def _finish_writing(self) -> None:
        """Wait for this rank's files of the latest checkpoint, and raise any error in writing them."""
        if self._writing:
            self._writing.result()
            self._writing = None


def _write_weights(module: TrainingModule, folder: str, *, export: ExportType | None, submit: Submit) -> None:
    if module.trainer.is_global_zero:
        submit(partial(write_tensors, storage.join(folder, DENSE)), module.learner.network.state_dict())
    module.learner.save_shards(folder, export=export, submit=submit)


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    return {
        f"{parameter_index}.{name}": value
        for parameter_index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
        if value is not None
    }


def _load_optimizer(optimizer: torch.optim.Optimizer, path: str) -> None:
    states: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in read_tensors(path).items():
        parameter_index, name = key.split(".", 1)
        states.setdefault(int(parameter_index), {})[name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})


def _remove_checkpoint(folder: str) -> None:
    # The manifest goes first, so that half a checkpoint never passes for a whole one.
    storage.remove(storage.join(folder, MANIFEST))
    storage.remove(folder)


def _peak_memory() -> int:
    """Return this process's peak resident size in bytes. Linux reports it in kilobytes, and macOS in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
