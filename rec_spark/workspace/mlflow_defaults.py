"""MLflow's default stores, which belong to the whole process: which the user has chosen, and which a pipeline has set.

MLflow's setters also write to the environment, where a child process would take our stores for the user's. So this
module sets the two variables behind them.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlflow.tracking._model_registry import utils as registry_state
from mlflow.tracking._tracking_service import utils as tracking_state

_TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"
_REGISTRY_VARIABLE = "MLFLOW_REGISTRY_URI"
_PROGRESS_VARIABLE = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"


class Stores(NamedTuple):
    tracking: str | None = None
    registry: str | None = None


# Without it, a pipeline in another thread would see, or undo, the stores that this one has set for a block.
_lock = threading.RLock()
# What the last pipeline has left as MLflow's defaults.
_left = Stores()


def users_stores() -> Stores:
    """Return the stores that the user or the platform has chosen, through MLflow itself or through the environment."""
    with _lock:
        tracking, registry = (None if uri == ours else uri for uri, ours in zip(_defaults(), _left, strict=True))
        tracking = tracking or os.environ.get(_TRACKING_VARIABLE) or None
        return Stores(tracking, registry or os.environ.get(_REGISTRY_VARIABLE) or None)


def registry_of(tracking_uri: str) -> str:
    """Return the registry that MLflow uses with a tracking store, if none is chosen."""
    is_databricks = tracking_uri.startswith("databricks")
    return tracking_uri.replace("databricks", "databricks-uc", 1) if is_databricks else tracking_uri


def leave_as_default(tracking_uri: str, registry_uri: str) -> None:
    """Make these MLflow's default stores from now on, unless the user has chosen others."""
    global _left
    with _lock:
        users = users_stores()
        # A registry that is not set follows the tracking store, also to one that the user chooses later.
        own_registry = None if registry_uri == registry_of(tracking_uri) else registry_uri
        _left = Stores(None if users.tracking else tracking_uri, None if users.registry else own_registry)
        if users.tracking not in (None, tracking_uri) or users.registry not in (None, registry_uri):
            _left = Stores()
        # What the user has set in the environment alone stays there, where they may change it.
        kept = (now if now == theirs else None for now, theirs in zip(_defaults(), users, strict=True))
        _set_defaults(Stores(*(ours or theirs for ours, theirs in zip(_left, kept, strict=True))))


@contextmanager
def using(tracking_uri: str, registry_uri: str, *, verbose: bool) -> Iterator[None]:
    """Point MLflow's own functions at these stores for a block, and silence them. All is then put back as it was."""
    logger = logging.getLogger("mlflow")
    with _lock:
        defaults, level = _defaults(), logger.level
        variables = {
            name: os.environ.get(name) for name in (_TRACKING_VARIABLE, _REGISTRY_VARIABLE, _PROGRESS_VARIABLE)
        }
        try:
            _set_defaults(Stores(tracking_uri, registry_uri))
            if not verbose:
                logger.setLevel(logging.ERROR)
                os.environ.setdefault(_PROGRESS_VARIABLE, "false")
            yield
        finally:
            _set_defaults(defaults)
            logger.setLevel(level)
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def _defaults() -> Stores:
    return Stores(tracking_state._tracking_uri, registry_state._registry_uri)


def _set_defaults(stores: Stores) -> None:
    tracking_state._tracking_uri, registry_state._registry_uri = stores
