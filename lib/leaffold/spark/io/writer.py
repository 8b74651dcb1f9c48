"""Writes tables as Parquet. The executors write the staged files, and the driver commits them."""

import uuid
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from leaffold.errors import LeaffoldError, find_disk_full_message
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.parquet import SPARK_SCHEMA_KEY
from leaffold.io.sources import escape_glob
from leaffold.io.storage import Location
from leaffold.spark.cluster.failures import get_root_cause
from leaffold.spark.cluster.platform import is_local_master
from leaffold.spark.execution.arrow_map import ArrowMapPlan, Batches, LazyTable, to_dataframe
from leaffold.spark.io.arrow_types import to_arrow_schema

_PROBE_TASK_COUNT = 16
_ROW_GROUP_BYTES = 2**25


def write_parquet(table: LazyTable, directory: Location) -> None:
    """Write `table` to `directory`, replacing its content."""
    try:
        if isinstance(table, ArrowMapPlan) and _is_driver_disk(table.df.sparkSession, directory):
            _write_with_pyarrow(table, directory)
        else:
            df = to_dataframe(table)
            df.write.mode("overwrite").parquet(get_spark_uri(df.sparkSession, directory))
    except Exception as error:
        # A worker's LeaffoldError already names the directory that is full.
        if "LeaffoldError" not in str(error) and (message := find_disk_full_message(error)):
            raise LeaffoldError(f"Cannot write {directory}: {message}, either there or in spark.local.dir.") from error
        raise
    if not directory.list_names():  # Even a table without rows has a file.
        raise LeaffoldError(
            f"Spark wrote {directory} on a file system where the driver does not find it. Give the output as a URI."
        )


def get_spark_uri(spark: SparkSession, location: Location) -> str:
    """Return the URI to give Spark, which resolves a plain path against fs.defaultFS even on a local master."""
    # Databricks resolves a volume's plain path itself.
    if _is_driver_disk(spark, location) and not location.path.startswith("/Volumes/"):
        return f"file:{location.path}"
    return location.uri


def _is_driver_disk(spark: SparkSession, directory: Location) -> bool:
    return directory.is_local and directory.uri == directory.path and is_local_master(spark)


def _write_with_pyarrow(plan: ArrowMapPlan, directory: Location) -> None:
    """Write from the Python workers. The JVM would convert the batches to rows and back, at several times the cost."""
    # The closures are pickled, so they must not capture `plan`, which holds a DataFrame.
    function = plan.function
    path = directory.path
    job_id = uuid.uuid4().hex
    spark_schema_json = plan.schema.json()
    schema = to_arrow_schema(plan.schema)

    def open_writer(partition_index: int) -> pq.ParquetWriter:
        # A retried task overwrites the file of its earlier attempt.
        file = pq.ParquetWriter(f"{path}/part-{partition_index:05d}-{job_id}.parquet", schema, store_schema=False)
        file.add_key_value_metadata({SPARK_SCHEMA_KEY: spark_schema_json})
        return file

    def write_partition(batches: Batches) -> Batches:
        with open_writer(TaskContext.get().partitionId()) as file:  # type: ignore[union-attr]
            for group in _group_batches(function(batches)):
                file.write_table(group.cast(schema))
        yield from ()

    directory.delete()
    directory.filesystem.create_dir(path)
    placeholder_schema = T.StructType([T.StructField("placeholder", T.IntegerType())])
    ArrowMapPlan(plan.df, write_partition, placeholder_schema, plan.barrier).to_dataframe().collect()
    if not directory.list_names():  # A table without partitions still has columns.
        open_writer(0).close()
    (directory / "_SUCCESS").write(b"")


def _group_batches(batches: Batches) -> Iterator[pa.Table]:
    group = []
    size_bytes = 0
    for batch in batches:
        group.append(pa.table(batch))
        size_bytes += batch.nbytes
        if size_bytes > _ROW_GROUP_BYTES:
            yield pa.concat_tables(group)
            group = []
            size_bytes = 0
    if group:
        yield pa.concat_tables(group)


def commit_table(df: DataFrame, output_directory: OutputDirectory) -> None:
    """Replace the content of a validated `output_directory` with `df`."""
    with output_directory.stage_replacement() as staging:
        validate_shared_storage(df.sparkSession, output_directory)
        write_parquet(df, staging)


def validate_shared_storage(spark: SparkSession, output_directory: OutputDirectory) -> None:
    """Raise unless the executors can read a file that the driver writes in `output_directory`.

    Spark would otherwise write to each executor's local disk without an error, and the driver would find no table.
    """
    if _is_driver_disk(spark, output_directory.root):
        return
    token = uuid.uuid4().hex
    file = output_directory.work / f"{token}.txt"
    file.write(token.encode())
    try:
        # Each copy is one task, and Spark distributes the tasks over the executors.
        copies = [spark.read.text(escape_glob(file.uri))] * _PROBE_TASK_COUNT
        reduce(lambda left, right: left.union(right), copies).collect()
    except Exception as error:
        if "cancelled" in str(error):
            raise
        raise LeaffoldError(
            f"Spark cannot see what the driver writes in {output_directory.root}. Choose a URI that the cluster has a "
            f"connector for, or a directory that every machine mounts. Spark said: {get_root_cause(error)}"
        ) from error
    finally:
        file.delete()
