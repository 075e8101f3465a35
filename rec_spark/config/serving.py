"""The `serving` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from rec_spark.config.data import Duration
from rec_spark.config.section import DefaultRule, Section, as_list


def _as_parts(carry: Any) -> Any:
    if carry is True:
        return ("joins", "past")
    return as_list(carry or ())


class Serving(Section):
    """This section says what a registered recommender holds besides its weights, and how fresh that is."""

    carry: Annotated[tuple[Literal["joins", "past"], ...], BeforeValidator(_as_parts)] = ()
    """`joins` carries the side tables, with all their columns. `past` carries the seen items, the histories, the counts
    and what the sources of candidates need. A request then needs only ids. Both put personal data in the registry."""
    every: Duration = "1d"
    """How long a list is served before the past is brought up to date. Validation and `evaluate` replay the held-out
    events in steps of this length, and `stream` triggers this often. Unless it is set, two stages are judged on their
    whole horizon."""
    live: bool = False
    """Whether the registered model follows what `stream` writes. It then carries the past and any side tables."""
    context: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """More columns that a request may have, for its rules to name as `query.COLUMN`."""
    experiment: Annotated[str | None, DefaultRule("`name`")] = None
    """The salt by which `recommend --arms` assigns users. Change it for each new experiment, to deal them afresh."""
