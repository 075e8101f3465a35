"""The time after which a row's date counts as a mistake."""

import time

_MICROS_PER_DAY = 86_400 * 10**6


def tomorrow() -> int:
    """Return the time a day from now, in microseconds since 1970. No time zone explains a row that is dated later."""
    return int(time.time() * 10**6) + _MICROS_PER_DAY
