"""The entry points for reading a user's table into Spark. pyspark is imported only when one is called."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.hints import ColumnHints
from leaffold.spark.io.formats.base import ReadResult

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame, SparkSession


def read_table(
    spark: "SparkSession", source: str, options: ReadConfig, hints: ColumnHints | None = None
) -> "DataFrame":
    """Read a file, directory, glob, URI or catalog table. `hints` guide the type inference for CSV."""
    from leaffold.spark.io.tables import read_source

    df, _ = read_source(spark, source, options, hints or ColumnHints())
    return df


def read_training_table(
    spark: "SparkSession", source: str, options: ReadConfig, raw_string_columns: Collection[str]
) -> ReadResult:
    """Read as `read_table` does, and also return the CSV conventions, which the model saves."""
    from leaffold.spark.io.tables import read_source

    return read_source(spark, source, options, ColumnHints(raw_string_columns))


def from_pandas(spark: "SparkSession", frame: "pd.DataFrame") -> AbstractContextManager["DataFrame"]:
    """Convert `frame` to a Spark DataFrame, which is valid until the context exits."""
    from leaffold.spark.io.in_memory import create_spark_dataframe

    return create_spark_dataframe(spark, frame)
