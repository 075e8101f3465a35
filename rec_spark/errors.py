"""The error that users see, and the wording shared by its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class RecSparkError(ValueError):
    """A fault in the configuration, the data or the environment. Its message says how to mend it."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """` Did you mean 'x'?` for the valid name nearest to `name`, or nothing where none is near."""
    by_folded = {option.casefold(): option for option in valid}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[str], *, most: int = 20) -> str:
    """The names, comma-separated and cut short, for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
