"""The kinds of event in a log, such as views and purchases, as they are fitted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.records import Record

MAX_KINDS = 8


class EventKinds(Record):
    column: str
    target: str
    """The kind that counts as a success. Kinds are compared in lower case, and without surrounding spaces."""
    weights: dict[str, float]
    """What an event of each kind is worth. A kind that is not here is worth as much as the least of them."""
    spellings: dict[str, str] = {}
    """How the training rows most often write each kind."""

    @property
    def names(self) -> list[str]:
        """The target, and then the other kinds."""
        return [self.target, *sorted(set(self.weights) - {self.target})]

    def indices(self, kinds: pa.Array) -> np.ndarray:
        """Return each kind's place among `names`."""
        least = min(self.names[::-1], key=self.weights.__getitem__)
        return pc.index_in(kinds, pa.array(self.names)).fill_null(self.names.index(least)).to_numpy()

    @property
    def worths(self) -> np.ndarray:
        return np.array([self.weights[name] for name in self.names])


def kind_names(values: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(values))


ONE_KIND = EventKinds(column="", target="", weights={"": 1.0})
"""For a log whose events are all alike."""
