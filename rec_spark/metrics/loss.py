"""A loss as the only metric."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class MeanLoss:
    """The totals are the weighted sum of the losses, and the rows' weight."""

    name: str
    size = 2

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        return {self.name: float(totals[0] / totals[1])} if totals[1] else {}
