# Databricks notebook source
# MAGIC %md
# MAGIC # Two towers on ratings
# MAGIC
# MAGIC A tower for the user and a tower for the item learn whether a rating is above the mean.
# MAGIC Put GroupLens's `learning-from-sets-2019.zip`, or any file with `userId`, `movieId` and `rating`, in the volume.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "learning-from-sets-2019.zip", "The ratings, within the volume")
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
    "mlflow.model_name": f"{schema}.two_tower",
}
pipeline = Pipeline.from_yaml("../conf/two_tower.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Ingest, prepare, train, evaluate and register. Running this again skips what has not changed.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC The registered model takes raw ids.

# COMMAND ----------

import mlflow

mlflow.pyfunc.load_model(result.model_uri).predict({"userId": [1, 1], "movieId": [31, 7]})

# COMMAND ----------

# MAGIC %md
# MAGIC Each user's ten best unseen items go to a catalog table.

# COMMAND ----------

pipeline.recommend(f"{schema}.recommendations", top=10)
display(spark.table(f"{schema}.recommendations"))
