# Databricks notebook source
# MAGIC %md
# MAGIC # A shop's recommender, in two stages
# MAGIC
# MAGIC Four sources propose products, and a ranker with counting features orders them.
# MAGIC Put two files in the volume: the purchases, with `userId`, `itemId` and `timestamp`, and `items.csv`, with
# MAGIC `itemId`, `brand`, `price` and `in_stock`.
# MAGIC
# MAGIC Install rec_spark on the cluster first, as `docs/install.md` says.

# COMMAND ----------

dbutils.widgets.text("catalog", "main")
dbutils.widgets.text("schema", "default")
dbutils.widgets.text("volume", "rec_spark")
dbutils.widgets.text("volumes_root", "/Volumes")
dbutils.widgets.text("source", "purchases.csv", "The purchases, within the volume")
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
    "mlflow.model_name": f"{schema}.shop",
}
pipeline = Pipeline.from_yaml("../conf/shop.yaml", overrides=locations | yaml.safe_load(widget("settings")))

# COMMAND ----------

# MAGIC %md
# MAGIC This trains a retriever for each cut-off, and then the ranker. The metrics compare it with each source alone.

# COMMAND ----------

result = pipeline.run()
result

# COMMAND ----------

# MAGIC %md
# MAGIC The registered model carries the products and the past, so a customer's id is enough.

# COMMAND ----------

import mlflow

mlflow.pyfunc.load_model(result.model_uri).predict({"userId": [1]}, params={"top": 10, "where": "item.in_stock"})

# COMMAND ----------

# MAGIC %md
# MAGIC Each customer's five best products in stock, with at most two of a brand, go to a catalog table.

# COMMAND ----------

pipeline.recommend(f"{schema}.best_products", top=5, where="item.in_stock", max_per={"brand": 2})
display(spark.table(f"{schema}.best_products"))
