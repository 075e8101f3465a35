# Databricks notebook source
# MAGIC %md
# MAGIC # Fine-tuning a text classifier
# MAGIC
# MAGIC BERT is fine-tuned on a file with `sentence` and `label`. This needs the extra `text`.
# MAGIC Only the driver has to reach the Hugging Face Hub.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "reviews.csv", "The texts, within the volume")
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
    "mlflow.model_name": f"{schema}.reviews",
}
pipeline = Pipeline.from_yaml("../conf/text.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Spark tokenizes, and the ranks train data-parallel.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC The registered model holds its tokenizer.

# COMMAND ----------

import mlflow

mlflow.pyfunc.load_model(result.model_uri).predict({"sentence": ["the plot was dull", "a superb book"]})

# COMMAND ----------

# MAGIC %md
# MAGIC Scoring adds `prediction` and its probability, `score`.

# COMMAND ----------

pipeline.score(locations["data.source"], f"{schema}.classified")
display(spark.table(f"{schema}.classified"))
