# Databricks notebook source
# MAGIC %md
# MAGIC # Wide & Deep on Criteo clicks
# MAGIC
# MAGIC The classic recipe, on raw tab-separated logs. The source may be a glob, such as `criteo/day_*.gz`.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "criteo/day_0.gz", "The logs, within the volume")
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
    "mlflow.model_name": f"{schema}.criteo_wide_deep",
}
pipeline = Pipeline.from_yaml("../conf/criteo_wide_deep.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC These two stages need no GPU. They report each feature's cardinality, and the memory that the tables will need.

# COMMAND ----------

pipeline.ingest()
pipeline.prepare()

# COMMAND ----------

# MAGIC %md
# MAGIC Click models overfit within two epochs, so the best checkpoint is the one exported.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC Scoring maps the tables from disk, so they may be larger than an executor's memory.

# COMMAND ----------

pipeline.score(locations["data.source"], f"{schema}.click_scores")
display(spark.table(f"{schema}.click_scores"))
