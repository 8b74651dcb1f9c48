"""Reads a source from the catalog or through its `InputFormat`, and translates Spark's errors."""

import re

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from leaffold.config.reading import ReadConfig
from leaffold.core.data.frames import validate_case_insensitive_names
from leaffold.errors import LeaffoldError
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.sources import find_local_matches, is_uri
from leaffold.spark.cluster.failures import get_root_cause
from leaffold.spark.io.discovery import create_not_found_error, validate_source
from leaffold.spark.io.files import find_files
from leaffold.spark.io.formats.base import ReadResult
from leaffold.spark.io.formats.registry import CATALOG_TABLE


def read_source(spark: SparkSession, source: str, options: ReadConfig, hints: ColumnHints) -> ReadResult:
    try:
        df, conventions = _load_source(spark, source, options, hints)
        column_names = df.columns
    except Exception as error:
        # Py4J, which a Spark Connect client may lack, marks its errors with this attribute.
        if not isinstance(error, PySparkException | pa.ArrowException) and not hasattr(error, "java_exception"):
            raise
        raise LeaffoldError(f"Cannot read {source}: {get_root_cause(error)}") from error
    if not column_names:
        raise LeaffoldError(f"{source} is empty: it has no columns.")
    validate_case_insensitive_names(column_names)
    return df, conventions


def _load_source(spark: SparkSession, source: str, options: ReadConfig, hints: ColumnHints) -> ReadResult:
    if options.format == CATALOG_TABLE:
        return spark.table(source), {}
    validate_source(source, options.format)
    if not is_uri(source) and not find_local_matches(source):
        return _load_catalog_table(spark, source), {}
    input_format, files = find_files(spark, source, options.format)
    return input_format.read(spark, files, options, hints)


def _load_catalog_table(spark: SparkSession, name: str) -> DataFrame:
    try:
        df = spark.table(name)
        _ = df.schema  # Spark Connect resolves the name only on this access.
    except PySparkException as error:
        if re.search("NOT_FOUND|SINGLE_PART_NAMESPACE", str(error)):
            raise create_not_found_error(name) from error
        raise
    return df
