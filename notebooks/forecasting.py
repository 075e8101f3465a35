# Databricks notebook source
# MAGIC %md
# MAGIC # Forecasting demand
# MAGIC
# MAGIC NHITS and an LSTM are trained on daily sales, and compared with a seasonal naive forecast.
# MAGIC This needs the extra `forecast`. `conf/forecast.yaml` names the columns.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "demand.csv", "The series, within the volume")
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
    "mlflow.model_name": f"{schema}.demand",
}
pipeline = Pipeline.from_yaml("../conf/forecast.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC Each model has its own MLflow run. The best one's `report.html` plots a few series.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC There is a column for each model, and `forecast` is the best on validation.

# COMMAND ----------

pipeline.forecast(output=f"{schema}.forecasts")
display(spark.table(f"{schema}.forecasts"))
