# Databricks notebook source
# MAGIC %md
# MAGIC # Two towers on serverless GPUs
# MAGIC
# MAGIC This takes a table of ratings to a retriever in Unity Catalog, and writes each user's best unseen items.
# MAGIC Attach it to serverless GPU compute, with environment version 6. Training starts one rank for each of the
# MAGIC notebook's GPUs. The next cell installs rec_spark from the folder above this one.

# COMMAND ----------

# MAGIC %pip install --quiet "..[torch212]"

# COMMAND ----------

# MAGIC %restart_python

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "ratings", "A table in the schema, with userId, movieId, rating and timestamp")
dbutils.widgets.text("settings", "{}", "More keys, such as {model.dim: 128}")

# COMMAND ----------

import yaml

from rec_spark import Pipeline

widget = dbutils.widgets.get
schema = f"{widget('catalog')}.{widget('schema')}"
locations = {
    "workspace": f"{widget('volumes_root')}/{widget('catalog')}/{widget('schema')}/{widget('volume')}",
    "data.source": f"{schema}.{widget('source')}",
    "mlflow.model_name": f"{schema}.retriever",
}
# The baseline ALS needs Spark ML, which not every serverless environment has.
settings = locations | {"evaluate.als": False} | yaml.safe_load(widget("settings"))
pipeline = Pipeline.from_yaml("../conf/retrieval.yaml", overrides=settings)

# COMMAND ----------

# MAGIC %md
# MAGIC Serverless Spark ingests and prepares the rows in the volume, and this machine's GPUs train on them.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC Spark's workers have 1 GB here, so a large model makes its lists on this machine, from a stream of their rows.

# COMMAND ----------

pipeline.recommend(f"{schema}.recommendations", top=10)
display(spark.table(f"{schema}.recommendations"))
