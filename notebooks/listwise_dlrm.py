# Databricks notebook source
# MAGIC %md
# MAGIC # DLRM with a listwise loss
# MAGIC
# MAGIC Rows that share a `userId` form one list, which stays in one batch on one rank while the tables are sharded.
# MAGIC `docs/sharding.md` shows why that reorders nothing.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "ratings.csv", "Graded rows, within the volume")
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
    "mlflow.model_name": f"{schema}.listwise_dlrm",
}
pipeline = Pipeline.from_yaml("../conf/listwise_dlrm.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Once the features are fitted, the planner can say where each table would go on any set of GPUs.

# COMMAND ----------

pipeline.ingest()
pipeline.prepare()
print(pipeline.plan(gpus=8))

# COMMAND ----------

# MAGIC %md
# MAGIC The baseline beside NDCG is a random order. A killed run resumes from its last checkpoint.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC Rank each user's rows, and keep the first five.

# COMMAND ----------

pipeline.score(locations["data.source"], f"{schema}.ranked", group="userId", top=5)
display(spark.table(f"{schema}.ranked"))
