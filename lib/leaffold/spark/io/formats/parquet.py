"""Parquet, with or without Spark."""

from typing import TYPE_CHECKING

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.sources import LocalTable
from leaffold.spark.io.formats.base import InputFormat, ReadResult, SourceFiles

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class ParquetFormat(InputFormat):
    name = "parquet"
    title = "Parquet"
    suffixes = ("parquet", "parq", "pq")

    def read(self, spark: "SparkSession", files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> ReadResult:
        from leaffold.spark.io.parquet import read_parquet

        return read_parquet(spark, files), {}

    def open_local(self, files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> LocalTable | None:
        from leaffold.io.parquet import LocalParquet

        return LocalParquet.open(files.source, files.paths, files.base_directory)
