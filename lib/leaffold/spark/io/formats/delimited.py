"""CSV and TSV, with or without Spark."""

from typing import TYPE_CHECKING

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.sources import LocalTable, find_local_matches
from leaffold.spark.io.formats.base import InputFormat, ReadResult, SourceFiles

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class DelimitedFormat(InputFormat):
    """Delimited text. Without `read.delimiter` or a `default_delimiter`, the delimiter is detected."""

    default_delimiter: str | None = None

    def read(self, spark: "SparkSession", files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> ReadResult:
        from leaffold.spark.io.delimited import read_delimited

        return read_delimited(spark, files, self._apply_defaults(options), hints)

    def open_local(self, files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> LocalTable | None:
        """Open the source only if it is a single file whose last suffix is a delimited one, so it is uncompressed."""
        path = files.paths[0]
        suffixes = CsvFormat.suffixes + TsvFormat.suffixes + TextFormat.suffixes
        if find_local_matches(files.source) != [path] or path.lower().rpartition(".")[2] not in suffixes:
            return None
        from leaffold.io.csv.reader import LocalCsv

        return LocalCsv(path, self._apply_defaults(options), hints)

    def _apply_defaults(self, options: ReadConfig) -> ReadConfig:
        return options.model_copy(update={"delimiter": options.delimiter or self.default_delimiter})


class CsvFormat(DelimitedFormat):
    name = "csv"
    title = "CSV"
    suffixes = ("csv",)


class TsvFormat(DelimitedFormat):
    name = "tsv"
    title = "TSV"
    suffixes = ("tsv", "tab")
    default_delimiter = "\t"


class TextFormat(DelimitedFormat):
    """A .txt file is delimited data on its own, but documentation when it is beside other data files."""

    name = "text"
    title = "text"
    suffixes = ("txt",)
    is_fallback = True
