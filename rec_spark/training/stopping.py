"""The callback that ends a run."""

from collections.abc import Sequence

from lightning.pytorch import Callback, Trainer

from rec_spark import storage
from rec_spark.training.hosts import all_gather
from rec_spark.training.job import STOP
from rec_spark.training.module import TrainingModule

# These are in standard errors. Two checkpoints are measured on the same rows, so their difference is far less noisy.
_NOISE = 0.1
_CLEARLY_WORSE = 2


class Stopping(Callback):
    """Ends a run at its last step, when validation has stopped improving, or when the driver prunes it.

    Lightning's `EarlyStopping` keeps a counter. This reads the validations that every checkpoint holds, so it decides
    alike after a resume.
    """

    def __init__(self, run: str) -> None:
        self._run = run

    def on_fit_start(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        if module.resumed.is_stopped or _is_finished(module):
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        is_pruned = trainer.is_global_zero and storage.exists(storage.join(self._run, STOP))
        # A callback of the user's may have asked to stop on one rank only.
        votes = all_gather([int(is_pruned or trainer.should_stop)], module.root_device)
        trainer.should_stop = any(vote for (vote,) in votes) or _is_finished(module)


def _is_finished(module: TrainingModule) -> bool:
    job, learner, monitor = module.job, module.learner, module.monitor
    if module.global_step >= module.schedule.last_step:
        return True
    if job.train.patience is None or module.global_step < job.train.min_steps or not module.validations:
        return False
    history = [module.validations[step] for step in sorted(module.validations)]
    merits = [monitor.merit(metrics[monitor.name]) for metrics in history]
    error = learner.standard_error(monitor, monitor.merit(max(merits)))
    may_gain_again = module.global_step < job.plateau_steps and learner.may_be_on_plateau(history[-1])
    return has_stopped_gaining(merits, patience=job.train.patience, error=error, may_gain_again=may_gain_again)


def has_stopped_gaining(merits: Sequence[float], *, patience: int, error: float, may_gain_again: bool) -> bool:
    """Judge a run by its validations, of which the greater is the better. `error` is the standard error of one."""
    if len(merits) <= patience or max(merits[-patience:]) > max(merits[:-patience]) + _NOISE * error:
        return False
    is_overfitting = merits[-1] < max(merits) - _CLEARLY_WORSE * error
    return is_overfitting or not may_gain_again
