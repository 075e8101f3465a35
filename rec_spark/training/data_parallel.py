"""The Lightning strategy for a model that every rank holds whole."""

from lightning.pytorch.strategies import DDPStrategy
from torch import nn


class DataParallelStrategy(DDPStrategy):
    """DDP, which wraps the module only if there are gradients to average. A single rank is spared the copies."""

    def configure_ddp(self) -> None:
        if self.world_size > 1 and any(parameter.requires_grad for parameter in self.replicated_parameters()):
            super().configure_ddp()

    def replicated_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of which every rank has a copy."""
        assert self.lightning_module is not None
        return list(self.lightning_module.parameters())
