"""JSON Lines."""

from typing import TYPE_CHECKING

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.hints import ColumnHints
from leaffold.spark.io.formats.base import InputFormat, ReadResult, SourceFiles

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class JsonLinesFormat(InputFormat):
    name = "json"
    title = "JSON Lines"
    suffixes = ("json", "jsonl", "ndjson")

    def read(self, spark: "SparkSession", files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> ReadResult:
        from leaffold.spark.io.json_lines import read_json_lines

        return read_json_lines(spark, files), {}
