"""The first stage of a two-stage model, as it is stored: its sources, and the columns that they read and write."""

from typing import Literal

from rec_spark.config.candidates import FITTED_TYPES
from rec_spark.config.features import Numeric
from rec_spark.features.event_kinds import EventKinds
from rec_spark.records import Document, Record

# A query's items, with the most recent and frequent first, and their weights.
TAKEN, TAKEN_WEIGHTS = "_rec_spark_taken", "_rec_spark_taken_weights"
IS_FILLER = "_rec_spark_is_filler"
"""Marks an item that is proposed only so that a list can be filled under the rules. It ranks after the others."""
PROPOSALS_FILE = "proposals.json"
ITEM_STATE = "state"
"""The folder of the state, without its users, on which the fitted sources were fitted."""


class FittedSource(Record):
    name: str
    kind: Literal["repeats", "trending", "neighbours", "ease", "als", "content", "table", "retriever"]
    top: int

    @property
    def columns(self) -> list[str]:
        """The ranker's features: an item's rank in this source, and its score."""
        return [f"{self.name}_rank", f"{self.name}_score"]

    def own(self, name: str) -> str:
        """Name a column of a query's profile that only this source reads, such as a retriever's history."""
        return f"_rec_spark_{self.name}_{name}"

    def numeric_entries(self) -> list[Numeric]:
        rank, score = self.columns
        is_count = self.kind in ("repeats", "neighbours")
        return [
            Numeric(column=rank, fill=2 * self.top, log=True),
            Numeric(column=score, fill=0, log=True) if is_count else Numeric(column=score),
        ]


class FittedCandidates(Record):
    query: str
    item: str
    item_type: str
    """The Spark SQL type of the item ids."""
    horizon: int
    """In seconds."""
    repeats: bool
    sources: tuple[FittedSource, ...]
    query_columns: tuple[str, ...] = ()
    """The columns of the events that describe the query. Each is taken from the query's latest event."""
    item_columns: tuple[str, ...] = ()
    content_columns: tuple[str, ...] = ()
    """The columns of the items, in the events or in their side tables, by which `content` compares them."""
    kinds: EventKinds | None = None

    @property
    def columns(self) -> list[str]:
        return [name for source in self.sources for name in source.columns]

    def of_kind(self, *kinds: str) -> list[FittedSource]:
        return [source for source in self.sources if source.kind in kinds]

    @property
    def from_own_items(self) -> list[FittedSource]:
        """The sources that read `TAKEN`."""
        return self.of_kind("repeats", "neighbours", *FITTED_TYPES)


class Proposals(Document):
    """The manifest of a folder with what the sources know of the items at one cut-off."""

    candidates: FittedCandidates
    profile_columns: tuple[str, ...]
    """The columns of a query that the sources read."""
