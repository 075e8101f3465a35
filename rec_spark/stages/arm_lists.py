"""`recommend --arms`: each user's list from the model of their arm."""

import time
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField

from rec_spark.arms import HOLDOUT, assign_arms
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import VERSION
from rec_spark.datasets.ingested import union
from rec_spark.errors import RecSparkError
from rec_spark.family import CanRetrieve, ListRequest
from rec_spark.lake.columns import column
from rec_spark.lake.inference import with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.lake.parquet import materialized
from rec_spark.lake.workers import ALL_WORKERS
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest
from rec_spark.workspace.model_copies import model_for_inference

ARM, LISTED_AT, ARM_SHARES = "arm", "listed_at", "arms"
_ARM = "_rec_spark_arm"


def lists_by_arm(context: Context, family: CanRetrieve, request: ListRequest, shares: Mapping[str, float]) -> DataFrame:
    """Every user has a row. One who is held out, or for whom the rules leave no item, has a row with no item."""
    config = context.config
    assert isinstance(config, RecommenderConfig)
    models = {name: model_for_inference(context, name) for name in shares if name != HOLDOUT}
    if not models:
        raise RecSparkError(f"Give an arm with a model, beside {HOLDOUT}.")
    queries, user = family.queries_of(next(iter(models.values()))[0], request)
    salt, arms = config.serving.experiment or config.name, dict(shares)
    assigned = with_predictions(
        queries,
        {user: user},
        lambda columns: [pa.array(assign_arms(columns[user], arms, salt=salt), pa.string())],
        keep=queries.columns,
        added=[StructField(_ARM, StringType())],
        workers=ALL_WORKERS,
    )
    assigned = materialized(assigned, context.new_scratch())
    lists = [
        family.recommend(bundle, replace(request, queries=assigned.where(F.col(_ARM) == name).drop(_ARM)))
        for name, (bundle, _) in models.items()
    ]
    listed = SideTable("the lists", union(lists), [user], context.ingested_for_inference().any_spelling([user]))
    users = assigned.select(column(user), _ARM).distinct()
    rows = listed.joined_to(users, [name for name in listed.frame.columns if name != user])
    versions = F.create_map(*(F.lit(each) for name, (_, version) in models.items() for each in (name, version)))
    added = {
        VERSION: F.try_element_at(versions, F.col(_ARM)),
        ARM: F.col(_ARM),
        LISTED_AT: F.timestamp_micros(F.lit(listing_time(context))),
        ARM_SHARES: F.lit(",".join(f"{name}={share:g}" for name, share in shares.items())),
    }
    return rows.withColumns(added).drop(_ARM)


def listing_time(context: Context) -> int:
    """Lists are made now, or with `data.as_of` at the end of that day."""
    return context.result_of(IngestManifest).period.end if context.config.data.as_of else int(time.time()) * 10**6
