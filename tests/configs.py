"""Configs that tests start from."""

from rec_spark.config.load import parse_config
from rec_spark.stages.context import Context


def ratings_config(folder, source=None, *, data=None, **sections):
    return {
        "name": "movies",
        "workspace": str(folder / "work"),
        "data": ({"source": str(source)} if source else {}) | (data or {}),
        "label": {"column": "rating", "binarize": "mean"},
        "features": {"categorical": ["userId", "movieId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"]},
        **sections,
    }


def context_of(settings, frame=None):
    return Context(parse_config(settings), source=frame)
