"""JSON Lines, through Spark's data source. If that rejects a file, a second scan finds the invalid line."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from leaffold.errors import LeaffoldError
from leaffold.io.sources import strip_file_scheme
from leaffold.spark.io import lines
from leaffold.spark.io.formats.base import SourceFiles


def read_json_lines(spark: SparkSession, files: SourceFiles) -> DataFrame:
    try:
        schema = files.load(spark.read.format("json").option("mode", "FAILFAST")).schema
    except Exception as error:
        file_lines = lines.partition_by_file(lines.load_text(spark, files), files)
        rows = file_lines.mapInArrow(_find_first_error, "message string").take(1)
        if rows:
            raise LeaffoldError(rows[0].message) from error
        if "getMaxStringLength" in str(error):
            raise LeaffoldError(
                f"{files.source} has a text of over 20 million characters, which Spark cannot read from JSON. "
                "Shorten it, or save the table as Parquet."
            ) from error
        raise
    # Given no schema, Spark Connect would scan the files for one at every action.
    return files.load(spark.read.format("json").option("mode", "FAILFAST").schema(schema))


def _find_first_error(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for path, chunks in lines.iterate_files(batches):
        file_lines = (line for chunk in chunks for line in chunk.split(b"\n")[:-1])
        for line_number, line in enumerate(file_lines, 1):
            if line.strip() and (problem := _describe_invalid_line(line)):
                yield pa.record_batch(
                    {"message": [f"Cannot read {strip_file_scheme(path)}: line {line_number} {problem}"]}
                )
                return


def _describe_invalid_line(line: bytes) -> str | None:
    try:
        if isinstance(json.loads(line.decode("utf-8-sig")), dict):
            return None
    except UnicodeDecodeError:
        return "is not UTF-8, the only encoding that JSON Lines allows. Save the file as UTF-8."
    except ValueError:
        pass
    return "is not a whole JSON object. JSON Lines has one object on each line."
