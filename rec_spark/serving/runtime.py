"""The options of inference. The driver validates them without importing torch."""

import re
from dataclasses import dataclass

from rec_spark.errors import RecSparkError

# The column of item ids that are left out of a query's results.
SEEN = "seen"
# The column of item ids that a query has had since the past that the model carries, oldest first.
EVENTS = "events"
MAX_TOP = 10_000


def check_top(top: int) -> None:
    if not 1 <= top <= MAX_TOP:
        raise RecSparkError(f"top must be from 1 to {MAX_TOP:,}, and is {top:,}.")


@dataclass(frozen=True)
class Runtime:
    device: str = "auto"
    batch_size: int = 4096
    cache_share: float = 0.1
    """The share of each embedding table's rows that is cached in GPU memory, if the device is a GPU."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise RecSparkError(f"The device is auto, cpu, cuda or cuda:N, and not {self.device!r}.")
        if self.batch_size < 1:
            raise RecSparkError(f"The batch size must be at least 1, and is {self.batch_size}.")
        if not 0 <= self.cache_share <= 1:
            raise RecSparkError(f"The cache share must be from 0 to 1, and is {self.cache_share}.")
