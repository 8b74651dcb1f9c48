# Databricks notebook source
# ruff: noqa: E402, F821
# MAGIC %md
# MAGIC # leaffold on a generated product table
# MAGIC Attach a cluster with an ML runtime, and fill in the widgets with a schema and a volume that exist.

# COMMAND ----------

# MAGIC %pip install ..

# COMMAND ----------

dbutils.widgets.text("schema", "main.leaffold_dev")
dbutils.widgets.text("folder", "/Volumes/main/leaffold_dev/leaffold/example")
schema = dbutils.widgets.get("schema")
output_directory = dbutils.widgets.get("folder")

# COMMAND ----------

# MAGIC %md The features go to a table. The model, the metrics and the report go to `folder`, and to MLflow.

# COMMAND ----------

import leaffold
from leaffold.demo import products

train = spark.createDataFrame(products(5000))
model = leaffold.fit(
    train, label="clicked", out=f"{schema}.example_features", folder=output_directory, overwrite=True, mlflow=True
)
display(spark.table(f"{schema}.example_features"))

# COMMAND ----------

# MAGIC %md The saved model scores a Spark frame on the cluster, and a pandas frame on the driver.

# COMMAND ----------

loaded_model = leaffold.load(f"{output_directory}/model")
new_products = products(1000, seed=10).drop(columns="clicked")
display(loaded_model.predict(spark.createDataFrame(new_products)))
display(loaded_model.predict(new_products))
