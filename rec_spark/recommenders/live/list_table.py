"""`stream --output`: a Delta table with one row for each user, which a platform can sync to its online store."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.datasets.inference_inputs import with_version
from rec_spark.lake import tables
from rec_spark.lake.spark_versions import from_arrow_table
from rec_spark.lake.tables import quoted
from rec_spark.recommenders.stored import PREDICTOR, StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.destination import Destination
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import new_id

_USERS_PER_REQUEST = 10_000


@dataclass
class ListTable:
    context: Context
    destination: Destination
    top: int
    is_ours: bool
    """False while the destination has another's rows, which the first merge replaces."""
    _loaded: tuple[str, Any] | None = None

    def merge(self, model: StoredRecommender, version: str, users: pa.Array) -> None:
        """Give these users the lists that the registered model now gives them."""
        if self._loaded is None or self._loaded[0] != version:
            self._loaded = version, resolve_name(PREDICTOR)(model.bundle, Runtime())
        predictor, spark = self._loaded[1], self.context.spark
        predictor.catch_up()
        ids = users.filter(pc.invert(pc.starts_with(users, "_rec_spark_"))).to_pylist()
        answers = [
            answer
            for start in range(0, len(ids), _USERS_PER_REQUEST)
            for answer in predictor.answer(
                {model.user: ids[start : start + _USERS_PER_REQUEST]}, {"top": self.top, "scores": True}
            )
        ]
        if not answers and self.is_ours:
            return
        columns = {
            "user": pa.array(ids, pa.string()),
            "items": pa.array([list(map(str, each["items"])) for each in answers], pa.list_(pa.string())),
            "scores": pa.array([each["scores"] for each in answers], pa.list_(pa.float64())),
        }
        rows = with_version(from_arrow_table(spark, pa.table(columns)).withColumnRenamed("user", model.user), version)
        self._write(rows.withColumn("listed_at", F.current_timestamp()), model.user)

    def _write(self, rows: DataFrame, user: str) -> None:
        spark, destination = self.context.spark, self.destination
        if not self.is_ours:
            destination.write(rows, scratch=self.context.new_scratch())
            self.is_ours = True
            return
        view, key = f"rec_spark_{new_id()}", quoted(user)
        rows.createOrReplaceTempView(view)
        try:
            spark.sql(
                f"MERGE INTO {tables.identifier(destination.location, destination.in_catalog)} AS stored "
                f"USING {view} AS new ON stored.{key} = new.{key} "
                "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
            )
        finally:
            spark.catalog.dropTempView(view)
