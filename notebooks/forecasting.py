# Databricks notebook source
# MAGIC %md
# MAGIC # Forecasting demand
# MAGIC
# MAGIC NHITS and an LSTM are trained on stores' daily sales, and compared with simple baselines. Then a shop's
# MAGIC transactions give quantiles to order from. This needs the extra `forecast`. `conf/forecast.yaml` and
# MAGIC `conf/shop_sales.yaml` name the columns.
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
from rec_spark.synthetic.series import generate_shop

widget = dbutils.widgets.get
schema = f"{widget('catalog')}.{widget('schema')}"
volume = f"{widget('volumes_root')}/{widget('catalog')}/{widget('schema')}/{widget('volume')}"
locations = {
    "workspace": volume,
    "data.source": f"{volume}/{widget('source')}",
    "mlflow.model_name": f"{schema}.demand",
}
settings = yaml.safe_load(widget("settings"))
pipeline = Pipeline.from_yaml("../conf/forecast.yaml", overrides=locations | settings)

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

# COMMAND ----------

# MAGIC %md
# MAGIC ## A shop's sales
# MAGIC
# MAGIC A till's log has a row for each sale, and none for a day on which a product did not sell. These rows are
# MAGIC generated, with a table of the products' departments and a calendar of fairs. The last product is five days old.

# COMMAND ----------

for name, rows in generate_shop(products=40, days=182).items():
    rows.to_csv(f"{volume}/shop_{name}.csv", index=False)
shop_locations = {
    "workspace": volume,
    "data.source": f"{volume}/shop_transactions.csv",
    "data.joins": [
        {"source": f"{volume}/shop_products.csv", "key": "product", "static": True},
        {"source": f"{volume}/shop_holidays.csv", "key": "time"},
    ],
    "mlflow.model_name": f"{schema}.shop_sales",
}
train_settings = {key: value for key, value in settings.items() if key.startswith("train.")}
shop = Pipeline.from_yaml("../conf/shop_sales.yaml", overrides=shop_locations | train_settings)
shop_result = shop.run()
shop_result

# COMMAND ----------

# MAGIC %md
# MAGIC `shop_result.chosen` says whether the network or a baseline did better on validation, and the report draws the
# MAGIC bands. A stock of `forecast_q90` lasts through nine days in ten. Quantiles of several days do not add up.

# COMMAND ----------

shop.forecast(output=f"{schema}.shop_forecasts")
display(spark.table(f"{schema}.shop_forecasts"))
