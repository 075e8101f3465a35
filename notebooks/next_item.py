# Databricks notebook source
# MAGIC %md
# MAGIC # The next item
# MAGIC
# MAGIC SASRec reads a user's items in order, and predicts the next. It needs no user id, so it serves new visitors.
# MAGIC Put a file with `userId`, `movieId` and `timestamp` in the volume.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "ratings.csv", "The events, within the volume")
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
    "mlflow.model_name": f"{schema}.next_item",
}
pipeline = Pipeline.from_yaml("../conf/next_item.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Ingest, prepare, train, evaluate and register. Running this again skips what has not changed.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC The registered model takes a visit's items, oldest first.

# COMMAND ----------

import mlflow

mlflow.pyfunc.load_model(result.model_uri).predict({"history": [[31, 7]]}, params={"top": 10})

# COMMAND ----------

# MAGIC %md
# MAGIC Each user's ten best unseen items go to a catalog table.

# COMMAND ----------

pipeline.recommend(f"{schema}.next_items", top=10)
display(spark.table(f"{schema}.next_items"))
