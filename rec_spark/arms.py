"""Giving each user to one arm of an experiment. It needs no Spark, so a service can call it before any endpoint."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rec_spark.errors import RecSparkError
from rec_spark.features.hashing import HASH_BITS, hash_keys, salt_of
from rec_spark.features.keys import canonical, id_text
from rec_spark.serving.request import request_columns

HOLDOUT = "none"


def checked_shares(arms: Mapping[Any, float] | str) -> dict[str, float]:
    """Return each arm's share, in their order. They may be written as `champion=0.9,challenger=0.1`."""
    pairs = [each.rpartition("=")[::2] for each in arms.split(",")] if isinstance(arms, str) else list(arms.items())
    try:
        shares = {str(name).strip(): float(share) for name, share in pairs}
    except (TypeError, ValueError):
        shares = {}
    is_valid = len(shares) == len(pairs) and all(name and share > 0 for name, share in shares.items())
    if not is_valid or not math.isclose(sum(shares.values()), 1, abs_tol=0.011):
        raise RecSparkError(
            "Each arm needs a name of its own and a share above 0, and the shares must add up to 1, "
            f"as in champion=0.9,challenger=0.1. These are {str(arms)[:200]}."
        )
    return {name: share / sum(shares.values()) for name, share in shares.items()}


def assign_arms(users: Iterable[Any], arms: Mapping[Any, float] | str, *, salt: str) -> list[str]:
    """Return each user's arm, as `recommend --arms` assigns it.

    A user keeps their arm while the shares stay the same, in whatever order the arms are written. If the shares change,
    as few users as possible move.

    Args:
        users: The users' ids. 7, 7.0 and "7" are the same user.
        arms: Each arm's share of the users, such as `{"champion": 0.9, "challenger": 0.1}`.
        salt: The config's `name`, or its `serving.experiment` if that is set.

    Returns:
        The name of each user's arm.
    """
    ids = users if isinstance(users, pa.Array) else request_columns({"user": list(users)}, ["user"])["user"]
    shares, keys = checked_shares(arms), canonical(id_text(ids, "The user")).fill_null("")
    # Each arm draws a waiting time at the rate of its share, and the first to arrive gets the user.
    draws = [(hash_keys(keys, salt_of(f"{salt} {name}")) + 1.0) / 2.0**HASH_BITS for name in shares]
    winners = np.argmin([-np.log(draw) / share for draw, share in zip(draws, shares.values(), strict=True)], axis=0)
    return np.array(list(shares), object)[winners].tolist()
