"""The `serving` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from rec_spark.config.section import Section, as_list


def _as_parts(carry: Any) -> Any:
    if carry is True:
        return ("joins", "past")
    return as_list(carry or ())


class Serving(Section):
    """This section says what a registered recommender holds besides its weights."""

    carry: Annotated[tuple[Literal["joins", "past"], ...], BeforeValidator(_as_parts)] = ()
    """`joins` carries the side tables, with all their columns. `past` carries the seen items, the histories, the counts
    and what the sources of candidates need. A request then needs only ids. Both put personal data in the registry."""
