"""Sets up Lightning in a process that a launcher has started, and trains."""

import os
import pkgutil
from contextlib import closing

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from rec_spark import storage
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.installation import has_nvidia_driver, installed_versions, torchrec_fault
from rec_spark.training.checkpoints import Restore, SaveAndExport
from rec_spark.training.events import EventWriter
from rec_spark.training.hosts import keep_freed_memory
from rec_spark.training.job import JOB, Job
from rec_spark.training.learner import Learner
from rec_spark.training.module import TrainingModule
from rec_spark.training.progress import Progress
from rec_spark.training.reporting import EventLogger, MetricEvents, ProgressEvents
from rec_spark.training.stopping import Stopping
from rec_spark.training.user_callbacks import callback_class


def fit(run: str) -> None:
    """Train the job in the folder `run`, from its last checkpoint if it has one."""
    keep_freed_memory()
    # Lightning sets this for processes that fork. With it, the optimizer loads NVIDIA's library anew in every step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    job = Job.read(storage.join(run, JOB))
    on_gpu = _uses_gpu(job.train)
    ranks, local_ranks = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    learner: Learner = _learner_class(job)(job)
    in_bfloat16 = uses_bfloat16(job, on_gpu=on_gpu) and not (on_gpu and learner.needs_float32_on_gpu)
    resumed = Progress.of_run(run)
    strategy = learner.strategy(
        cluster_environment=TorchElasticEnvironment(),
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        find_unused_parameters=learner.has_unused_parameters,
    )
    user_callbacks: list[Callback] = [
        callback_class(callback, job.callback_code)(**callback.init_args) for callback in job.train.callbacks
    ]
    with closing(EventWriter(run, rank=int(os.environ["RANK"]))) as events:
        trainer = Trainer(
            accelerator="cuda" if on_gpu else "cpu",
            devices=local_ranks,
            num_nodes=ranks // local_ranks,
            strategy=strategy,
            precision="bf16-mixed" if in_bfloat16 else "32-true",
            callbacks=[
                Restore(run, user_callbacks),
                MetricEvents(events),
                *user_callbacks,
                ProgressEvents(events),
                Stopping(run),
                SaveAndExport(run, user_callbacks),
            ],
            logger=EventLogger(events) if user_callbacks else False,
            default_root_dir=run,
            max_epochs=-1,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            # A warm start is measured before its first step.
            num_sanity_val_steps=-1 if job.warm_start and resumed.step == 0 else 0,
            limit_val_batches=None if job.validation_rows else 0,
            inference_mode=False,
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in user_callbacks),
            enable_model_summary=False,
        )
        _leave_sigterm_alone(trainer)
        trainer.fit(TrainingModule(job, learner, resumed))


def _learner_class(job: Job) -> type[Learner]:
    try:
        return pkgutil.resolve_name(job.learner)
    except Exception as error:
        # A missing or mismatched FBGEMM fails in many ways.
        fault = torchrec_fault(installed_versions(), has_driver=has_nvidia_driver())
        if fault and "recommenders" in job.learner:
            raise RecSparkError(str(fault)) from error
        raise


def _leave_sigterm_alone(trainer: Trainer) -> None:
    """Let SIGTERM end a rank at once. Lightning has no public switch for this.

    Its handler never runs in a rank that is waiting in CUDA for a failed peer, so that rank would outlive the job. It
    also broadcasts a flag and reads it back before every step, which makes the host wait for the GPU.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def _uses_gpu(train: Train) -> bool:
    if train.accelerator == "gpu" and not torch.cuda.is_available():
        raise RecSparkError("train.accelerator is gpu, but torch finds no GPU on this rank. Run `rec-spark doctor`.")
    return train.accelerator != "cpu" and torch.cuda.is_available()


def uses_bfloat16(job: Job, *, on_gpu: bool) -> bool:
    if job.train.precision != "auto":
        return job.train.precision == "bfloat16"
    # A CPU compiles its bfloat16 kernels anew for each shape, and batches of whole lists all differ in size.
    return has_bfloat16(on_gpu=on_gpu) and (on_gpu or not job.label.list_length)


def has_bfloat16(*, on_gpu: bool) -> bool:
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
