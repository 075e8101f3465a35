"""Callbacks as a user would write them, outside the package."""

from lightning.pytorch import Callback


class CountSteps(Callback):
    """Logs the steps that it has seen, in this process and before a resume. It can fail once, to force a resume."""

    def __init__(self, name, fail_at=None, api_token=None):
        self.name, self.fail_at = name, fail_at
        self.count, self.was_resumed = 0, False

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count += 1
        if trainer.global_step == self.fail_at and not self.was_resumed:
            raise RuntimeError("planned failure")

    def on_train_epoch_end(self, trainer, module):
        module.log(self.name, float(self.count))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.was_resumed = state["count"], True
