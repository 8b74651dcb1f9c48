"""Files and storage. Nothing here imports pyspark."""
