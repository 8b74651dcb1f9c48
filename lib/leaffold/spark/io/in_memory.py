"""Converts a pandas DataFrame to a Spark one."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from leaffold.core.data.frames import to_arrow, validate_case_insensitive_names
from leaffold.errors import LeaffoldError
from leaffold.spark.cluster.platform import get_partition_count, is_local_master
from leaffold.spark.io.arrow_types import adapt_schema_for_spark, to_spark_schema
from leaffold.spark.io.parquet import NO_REBASE_OPTIONS

_UPLOAD_SLICE_BYTES = 2**23
_FILE_SLICE_BYTES = 2**26


@contextmanager
def create_spark_dataframe(spark: SparkSession, frame: pd.DataFrame) -> Iterator[DataFrame]:
    """Yield `frame` in Spark. A local master reads it from temporary files, which are deleted on exit."""
    table = to_arrow(frame)
    if not table.num_columns:
        raise LeaffoldError("The frame has no columns.")
    validate_case_insensitive_names(table.column_names)
    schema = adapt_schema_for_spark(table.schema)
    if not is_local_master(spark):
        slice_count = table.nbytes // _UPLOAD_SLICE_BYTES + 1
        yield _upload_slices(spark, _slice_table(table, schema, slice_count), schema)
        return
    slice_count = max(get_partition_count(spark), table.nbytes // _FILE_SLICE_BYTES)
    with tempfile.TemporaryDirectory(prefix="leaffold-") as directory:
        for index, table_slice in enumerate(_slice_table(table, schema, slice_count)):
            pq.write_table(table_slice, f"{directory}/{index:05}.parquet", compression="none", write_statistics=False)
        yield spark.read.options(**NO_REBASE_OPTIONS).schema(to_spark_schema(schema)).parquet(f"file:{directory}")


def _slice_table(table: pa.Table, schema: pa.Schema, slice_count: int) -> Iterator[pa.Table]:
    rows_per_slice = max(math.ceil(len(table) / slice_count), 1)
    for start in range(0, len(table), rows_per_slice):
        # The unsafe cast truncates nanoseconds to Spark's microseconds.
        yield table.slice(start, rows_per_slice).cast(schema, safe=False)


def _upload_slices(spark: SparkSession, slices: Iterable[pa.Table], schema: pa.Schema) -> DataFrame:
    """Send Parquet bytes, because the conversions of `createDataFrame` vary with Spark's version and settings."""

    def decode_slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for content in batch["parquet"]:
                table = pq.ParquetFile(pa.BufferReader(content.as_buffer())).read()
                yield from table.cast(schema).to_batches(10_000)

    rows = []
    for table_slice in slices:
        sink = pa.BufferOutputStream()
        pq.write_table(table_slice, sink)
        rows.append((sink.getvalue().to_pybytes(),))
    return spark.createDataFrame(rows, "parquet binary").mapInArrow(decode_slices, to_spark_schema(schema))
