"""Text files as raw bytes. Spark fetches and decompresses them, but its decoder would hide invalid bytes."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from leaffold.io.csv.parser import truncate_to_head
from leaffold.io.sources import escape_glob
from leaffold.spark.io.files import count_read_tasks
from leaffold.spark.io.formats.base import SourceFiles


def read_head(spark: SparkSession, path: str) -> bytes:
    """Return the first lines of one file."""

    def take_head(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            if batch["block_start"][0].as_py() == 0:
                yield pa.record_batch({"head": [truncate_to_head(_join_lines(batch["line"]))]})
            return

    text = spark.read.text(escape_glob(path), lineSep="\n")
    rows = _select_lines(text).mapInArrow(take_head, "head binary").take(1)
    return bytes(rows[0].head) if rows else b""


def load_text(spark: SparkSession, files: SourceFiles) -> DataFrame:
    """Return a row per line: the column `value`, then any partition columns."""
    return files.load(spark.read.format("text").option("lineSep", "\n"))


def partition_by_file(text: DataFrame, files: SourceFiles) -> DataFrame:
    """Put each file's lines in one partition and in order, for `iterate_files`. A quoted cell may span any split."""
    indexed = _select_lines(text).withColumn("line_index", F.monotonically_increasing_id())
    partitioned = indexed.repartition(count_read_tasks(len(files.paths)), "file")
    return partitioned.sortWithinPartitions("file", "block_start", "line_index").select("line", "file")


def iterate_files(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each file's path and its bytes in chunks, from one partition of `partition_by_file`."""

    def iterate_chunks() -> Iterator[tuple[str, bytes]]:
        for batch in batches:
            runs = pc.run_end_encode(batch["file"])
            start = 0
            for uri, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                yield uri, _join_lines(batch["line"][start:end])
                start = end

    for uri, chunks in groupby(iterate_chunks(), key=itemgetter(0)):
        yield unquote(uri), (content for _, content in chunks)


def _select_lines(text: DataFrame) -> DataFrame:
    return text.select(
        F.col("value").cast("binary").alias("line"),
        F.col("_metadata.file_path").alias("file"),
        F.col("_metadata.file_block_start").alias("block_start"),
    )


def _join_lines(lines: pa.Array) -> bytes:
    return b"\n".join([*lines.to_pylist(), b""])
