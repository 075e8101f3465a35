"""A plain LightningModule with TorchRec tables, as someone who uses only our strategy would write it."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from rec_spark.training.strategy import TorchRecStrategy

ROWS = {"user": 40, "item": 30}
BATCH_SIZE, STEPS_PER_EPOCH = 32, 5


def global_batch(step):
    generator = torch.Generator().manual_seed(step)
    users, items = (torch.randint(rows, (BATCH_SIZE,), generator=generator) for rows in ROWS.values())
    return users, items, ((users + items) % 2).float()


def first_weights(weight):
    return nn.init.constant_(weight, 0.1)


class Clicks(LightningModule):
    def __init__(self, device="meta"):
        super().__init__()
        torch.manual_seed(0)
        self.top = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))
        tables = [
            EmbeddingBagConfig(rows, 8, name=name, feature_names=[name], init_fn=first_weights)
            for name, rows in ROWS.items()
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device(device))
        if device == "meta":
            apply_optimizer_in_backward(torch.optim.Adagrad, self.tables.parameters(), {"lr": 0.1, "eps": 1e-3})

    def forward(self, users, items):
        lengths = torch.ones(2 * len(users), dtype=torch.long)
        embeddings = self.tables(KeyedJaggedTensor(list(ROWS), torch.cat([users, items]), lengths=lengths))
        return self.top(torch.cat([embeddings["user"], embeddings["item"]], dim=1))[:, 0]

    def loss(self, users, items, labels):
        return nn.functional.binary_cross_entropy_with_logits(self(users, items), labels)

    def training_step(self, batch, batch_idx):
        share = slice(self.global_rank, None, self.trainer.world_size)
        return self.loss(*(values[share] for values in global_batch(self.global_step)))

    def predict_step(self, batch, batch_idx):
        return self(*global_batch(1000)[:2])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def run(folder, *, ranks, epochs, resume_from=None):
    """Train, and store each rank's logits for one batch."""
    checkpoints = ModelCheckpoint(folder, filename="{epoch}")
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=TorchRecStrategy(),
        max_epochs=epochs,
        callbacks=[checkpoints],
        logger=False,
        enable_progress_bar=False,
    )
    module = Clicks()
    trainer.fit(module, list(range(STEPS_PER_EPOCH)), ckpt_path=resume_from)
    (logits,) = trainer.predict(module, [0])
    shards = sum(len(table.local_shards()) for table in module.tables.state_dict().values())
    save_file({"logits": logits, "shards": torch.tensor(shards)}, Path(folder, f"rank-{trainer.global_rank}.out"))


if __name__ == "__main__":
    run(sys.argv[1], ranks=2, epochs=2)
