"""The callback that ends a run."""

from lightning.pytorch import Callback, Trainer

from rec_spark import storage
from rec_spark.training.hosts import all_gather
from rec_spark.training.job import STOP
from rec_spark.training.module import TrainingModule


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
    train = module.job.train
    if module.global_step >= module.schedule.last_step:
        return True
    if train.patience is None or module.global_step < train.min_steps:
        return False
    return module.progress.validations_since_best(module.monitor) >= train.patience
