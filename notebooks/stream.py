# Databricks notebook source
# MAGIC %md
# MAGIC # Lists that follow a stream
# MAGIC
# MAGIC The volume needs a folder of events, with `userId`, `itemId`, `timestamp`, `event` and `orderId`, and
# MAGIC `items.csv`, with `itemId` and `brand`.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "events", "The folder of events, within the volume")
dbutils.widgets.text("settings", "{}", "More keys, such as {train.processes: 4}")

# COMMAND ----------

import yaml

from rec_spark import Pipeline

widget = dbutils.widgets.get
schema = f"{widget('catalog')}.{widget('schema')}"
volume = f"{widget('volumes_root')}/{widget('catalog')}/{widget('schema')}/{widget('volume')}"
locations = {
    "workspace": volume,
    "data.source": f"{volume}/{widget('source')}",
    "data.joins": [{"source": f"{volume}/items.csv", "key": "itemId", "static": True}],
    "mlflow.model_name": f"{schema}.storefront",
}
pipeline = Pipeline.from_yaml("../conf/storefront.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Training tries several models, and registers their blend. Run it each night.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

import mlflow

model = mlflow.pyfunc.load_model(result.model_uri)
model.predict({"userId": [1]}, params={"top": 5, "reasons": True})

# COMMAND ----------

# MAGIC %md
# MAGIC This takes in the files that have arrived since, and the model above follows with no new version. The lists of
# MAGIC the users who had events are merged into a table, for endpoints that cannot reach the volume.
# MAGIC Schedule this cell, or leave out `once` to keep it running.

# COMMAND ----------

pipeline.stream(once=True, output=f"{schema}.live_lists", top=5)
display(spark.table(f"{schema}.live_lists"))
