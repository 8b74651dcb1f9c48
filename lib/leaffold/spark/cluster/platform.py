"""Where a session's tasks run, and on how many cores. These functions also work over Spark Connect."""

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from leaffold.spark.cluster.settings import LOCAL_MASTER, get_setting


def is_local_master(spark: SparkSession) -> bool:
    """Return True if the tasks run on this machine, in the JVM that this process is attached to."""
    return not is_connect(spark) and bool(LOCAL_MASTER.fullmatch(get_setting(spark, "spark.master")))


def count_cluster_cores(spark: SparkSession) -> int:
    if not is_connect(spark):
        return spark.sparkContext.defaultParallelism
    # Spark Connect has no `sparkContext`, but a range has one partition per core, and its last row is in the last.
    rows = spark.range(2**16).select(F.spark_partition_id().alias("partition_id"), "id")
    (last_row,) = rows.where("id = 65535").collect()
    return last_row.partition_id + 1


def get_partition_count(spark: SparkSession) -> int:
    """Return the partition count for a repartition. Each costs a Python task, so Spark's default of 200 is slow."""
    return max(2, count_cluster_cores(spark))


def is_connect(spark: SparkSession) -> bool:
    return ".connect." in type(spark).__module__
