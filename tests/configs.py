"""Configs that tests start from."""

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.load import parse_config
from rec_spark.datasets.splitting import split_rows
from rec_spark.family import family_of
from rec_spark.lake.splits import SPLIT
from rec_spark.stages.ingest import ingest
from rec_spark.workspace.context import Context


def ratings_config(folder, source=None, *, data=None, **sections):
    return {
        "name": "movies",
        "workspace": str(folder / "work"),
        "data": ({"source": str(source)} if source else {}) | (data or {}),
        "label": {"column": "rating", "binarize": "mean"},
        "split": {"method": "random"},
        "features": {"categorical": ["userId", "movieId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"]},
        # Most of these models train too briefly to pass it.
        "mlflow": {"gate": False},
        **sections,
    }


def context_of(settings, frame=None):
    return Context(parse_config(settings), source=frame)


def compare_with_itself(context, prepared, champion, split_name="test"):
    """Ingest, and measure a model as the gate does, with the champion's own files as the challenger."""
    return family_of(context).compare(ingest(context), prepared, split_name, champion.bundle(context), champion)


def parts_by_row(settings, overrides=None, frame=None):
    """Ingest a source, and return the part that the config's split gives each value of its column `row`."""
    context = Context(parse_config(settings, overrides), source=frame)
    ingested = ingest(context)
    rows = split_rows(context, context.config, ingested, also=[RequiredColumn("row", "number", "the test")])
    return {int(row): part for row, part in rows.frame.select("row", SPLIT).collect()}
