"""Configs that tests start from."""

import uuid

from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.load import parse_config
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.family import family_of
from rec_spark.lake import tables
from rec_spark.lake.columns import column
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.recommenders.point_in_time import with_counts
from rec_spark.stages.ingest import ingest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import SplitParameters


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


def sequence_config(folder, *, data=None, **sections):
    return {
        "name": "next",
        "workspace": str(folder / "work"),
        "data": {"source": str(folder / "rows.csv")} | (data or {}),
        "features": {"categorical": ["item"], "history": {"column": "item", "by": "user"}},
        "model": {"type": "sasrec", "dim": 32},
        "train": {"max_steps": 100, "learning_rate": 0.01, "refit": False, "reader": "arrow"},
        "evaluate": {"top": 10, "als": False},
        **sections,
    }


def sequences_of(settings):
    """Ingest, and return each user's items in order, with a letter for each: `t`rain, `v`alidation or `T`est."""
    context = context_of(settings)
    config, sequences = context.config, {}
    history, letters = config.features.history, {"train": "t", "validation": "v", "test": "T"}
    for row in (
        split_rows(context, config, ingest(context)).frame.orderBy(column(config.time_column), ROW_HASH).collect()
    ):
        items, parts = sequences.get(str(row[history.by]), ([], ""))
        sequences[str(row[history.by])] = ([*items, row[history.column]], parts + letters[row[SPLIT]])
    return sequences


def compare_with_itself(context, prepared, champion, split_name="test"):
    """Ingest, and measure a model as the gate does, with the champion's own files as the challenger."""
    return family_of(context).compare(ingest(context), prepared, split_name, champion.bundle(context), champion)


def parts_by_row(settings, overrides=None, frame=None):
    """Ingest a source, and return the part that the config's split gives each value of its column `row`."""
    context = Context(parse_config(settings, overrides), source=frame)
    ingested = ingest(context)
    rows = split_rows(context, context.config, ingested, also=[RequiredColumn("row", "number", "the test")])
    return {int(row): part for row, part in rows.frame.select("row", SPLIT).collect()}


def overwrite_delta(frame, path, **options):
    """Write a user's own Delta table, and return its new version."""
    frame.write.format("delta").mode("overwrite").options(**options).save(str(path))
    return tables.latest(frame.sparkSession, str(path))


def with_counts_of(frame, is_event, counts, folder, *, time):
    """Give each of a frame's rows its counts over those that meet an SQL condition."""
    rows = SplitRows(frame.withColumn(SPLIT, F.expr(f"if({is_event}, 'train', 'test')")), [], SplitParameters(), None)
    return with_counts(rows, counts, str(folder / uuid.uuid4().hex), time=time).frame
