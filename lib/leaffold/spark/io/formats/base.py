"""The interface of an input format."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from leaffold.config.reading import ReadConfig
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.sources import LocalTable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession

# A table, and the convention that each CSV column was read with: "point", "comma", "day" or "month".
type ReadResult = tuple["DataFrame", dict[str, str]]


@dataclass(frozen=True)
class SourceFiles:
    """The data files of one source.

    Attributes:
        source: The path, glob or URI that the user gave.
        paths: The path or URI of each file.
        base_directory: The source, if it is one directory. Its KEY=VALUE subdirectories are partition columns.
        patterns: The glob patterns from which Spark loads `paths`.
    """

    source: str
    paths: list[str]
    base_directory: str | None
    patterns: list[str]

    def load(self, reader: "DataFrameReader") -> "DataFrame":
        if self.base_directory:
            reader = reader.option("basePath", self.base_directory)
        df = reader.load(self.patterns)
        _ = df.schema  # Spark Connect opens the files, and so fails, only on this access.
        return df


class InputFormat:
    """A stateless reader of one format. For one that Spark has a data source for, the attributes are enough.

    Sources are validated before Spark starts, and pyspark is optional, so a subclass imports it inside `read`.

    Attributes:
        name: The value of `read.format`.
        title: The name in error messages.
        suffixes: The file name suffixes, in lower case and without a dot.
        is_fallback: Whether its files count as data only if no other format has any. `read.format` cannot name it.
        log_pattern: For a table format, the glob of its transaction log, relative to the table's directory.
    """

    name: str
    title: str
    suffixes: tuple[str, ...] = ()
    is_fallback: bool = False
    log_pattern: str | None = None

    def read(self, spark: "SparkSession", files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> ReadResult:
        """Read `files` with Spark. The default uses the Spark data source called `name`."""
        return files.load(spark.read.format(self.name).option("mergeSchema", True)), {}

    def open_local(self, files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> LocalTable | None:
        """Open local `files` without Spark, or return None to leave them to `read`."""
        return None
