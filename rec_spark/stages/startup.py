"""What a command may do for its own speed, since its process and any local Spark end with it."""

import os

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.family import family_of
from rec_spark.lake.session import expect_small_job, would_start_local_session
from rec_spark.machine import usable_cores
from rec_spark.stages import forking
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import TrainManifest

_SMALL_SOURCES_BYTES = 16 * 2**20


def suit_spark_to_sources(config: Config) -> None:
    """Have a local session start for a short job if all the sources are small files on this machine."""
    data = config.data
    sources = list(filter(None, [data.source, data.validation, data.test, *(join.source for join in data.joins)]))
    # Each query has hundreds of candidates, so a small source may still mean much work.
    if not sources or getattr(config, "candidates", None) or not all(map(os.path.isfile, sources)):
        return
    if sum(map(os.path.getsize, sources)) <= _SMALL_SOURCES_BYTES:
        expect_small_job()


def start_imports_of_ranks(config: Config, *, force: bool) -> None:
    """Import what local ranks need while the data is prepared, if a core is free for it and they will surely run."""
    if usable_cores() == 1 or config.train.on_driver is False or not would_start_local_session():
        return
    if isinstance(config, RecommenderConfig) and config.portfolio and not config.portfolio.may_have_network:
        return
    context = Context(config)
    manifest = context.path(f"{TrainManifest.STAGE}.json")
    if force or (storage.is_on_disk(manifest) and not os.path.exists(manifest)):
        forking.preload(family_of(context).learner)
