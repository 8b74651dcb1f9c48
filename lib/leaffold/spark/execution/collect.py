"""Collecting a bounded sample to the driver as an Arrow table."""

import pyarrow as pa
from pyspark.sql import DataFrame

from leaffold.spark.cluster.platform import is_connect
from leaffold.spark.io.arrow_types import to_arrow_schema


def collect_arrow(df: DataFrame) -> pa.Table:
    """Return all rows of `df`. The caller must have limited their number."""
    if hasattr(type(df), "toArrow"):
        return df.toArrow()
    # Private API: Spark 3.5 has no `toArrow`, and these are the methods that its `toPandas` calls.
    if is_connect(df.sparkSession):
        return df._to_table()[0]  # type: ignore[operator]
    batches = df._collect_as_arrow()  # type: ignore[operator]
    return pa.Table.from_batches(batches) if batches else to_arrow_schema(df.schema).empty_table()
