"""Sets up Lightning for the process that a launcher started, and trains."""

import os
import pkgutil
from contextlib import closing

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from rec_spark import storage
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.training.events import EventWriter
from rec_spark.training.hosts import keep_freed_memory
from rec_spark.training.job import JOB, Job, complete_checkpoints
from rec_spark.training.loop import TrainingModule


class TorchRecStrategy(DDPStrategy):
    """DDP's process group, for a model that places and synchronizes itself.

    DDP's wrapper would broadcast rank 0's shards over everyone's, and its moves would copy tables between devices.
    """

    def configure_ddp(self) -> None:
        pass

    def model_to_device(self) -> None:
        pass

    def teardown(self) -> None:
        pass


def fit(run: str) -> None:
    keep_freed_memory()
    # Lightning sets this for processes that fork. With it, the optimizer loads NVIDIA's library anew in every step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    job = Job.read(storage.join(run, JOB))
    on_gpu = _uses_gpu(job.train)
    ranks, local_ranks = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    in_bfloat16 = has_bfloat16(on_gpu=on_gpu) if job.train.precision == "auto" else job.train.precision == "bfloat16"
    learner = pkgutil.resolve_name(job.learner)(job)
    is_warm = job.warm_start and not complete_checkpoints(run)
    trainer = Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=local_ranks,
        num_nodes=ranks // local_ranks,
        strategy=TorchRecStrategy(cluster_environment=TorchElasticEnvironment()),
        precision="bf16-mixed" if in_bfloat16 else "32-true",
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        # A warm start is measured before its first step.
        num_sanity_val_steps=-1 if is_warm else 0,
        limit_val_batches=None if job.validation_rows else 0,
        inference_mode=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with closing(EventWriter(run, rank=int(os.environ["RANK"]))) as events:
        loop = TrainingModule(job, run, learner, events)
        trainer.fit(loop)
        loop.export()


def _uses_gpu(train: Train) -> bool:
    if train.accelerator == "gpu" and not torch.cuda.is_available():
        raise RecSparkError("train.accelerator is gpu, but torch finds no GPU on this rank. Run `rec-spark doctor`.")
    return train.accelerator != "cpu" and torch.cuda.is_available()


def has_bfloat16(*, on_gpu: bool) -> bool:
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
