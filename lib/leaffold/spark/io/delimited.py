"""CSV and TSV on Spark: parse each file strictly in one task, repartition, then infer the types from all rows."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, replace

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from leaffold.config.reading import ReadConfig
from leaffold.core.data.frames import validate_unique_names
from leaffold.errors import LeaffoldError
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.csv.schema import CsvLayout, CsvTypes
from leaffold.io.csv.type_inference import TypeCandidates
from leaffold.io.limits import MAX_COLUMNS
from leaffold.spark.cluster.platform import get_partition_count, is_local_master
from leaffold.spark.io import lines
from leaffold.spark.io.arrow_types import to_spark_schema
from leaffold.spark.io.files import count_read_tasks
from leaffold.spark.io.formats.base import ReadResult, SourceFiles

_ERROR_COLUMN = "error"


def read_delimited(spark: SparkSession, files: SourceFiles, options: ReadConfig, hints: ColumnHints) -> ReadResult:
    heads = ((path, lines.read_head(spark, path)) for path in files.paths)
    layout = CsvLayout.detect(files.source, heads, options)
    if hints.used_columns is None:
        _validate_column_count(files.source, layout.header, hints.raw_string_columns)
    text = lines.load_text(spark, files)
    layout = replace(layout, partition_columns=[name for name in text.columns[1:] if name not in layout.names])
    validate_unique_names(layout.names)
    cells = _parse_cells(lines.partition_by_file(text, files), layout)
    partition_count = get_partition_count(spark)
    if is_local_master(spark):
        # The checkpoint avoids a second parse. On a cluster, a lost executor would lose its part of it.
        cells = cells.repartition(partition_count).localCheckpoint(eager=False)
    else:
        cells = cells.repartition(max(partition_count, count_read_tasks(len(files.paths))))
    header_hints = hints.match_header(layout.names)
    candidates = _collect_type_candidates(cells, layout, header_hints.raw_string_columns)
    types = layout.choose_types(candidates, header_hints)
    return _convert_cells(cells, types), types.conventions


def _validate_column_count(source: str, header: list[str], raw_string_columns: Collection[str]) -> None:
    """Apply the fit's limit to the header: the JVM can run out of memory on a wider table before the fit checks it."""
    if len(set(header) - {"", *raw_string_columns}) > MAX_COLUMNS:
        raise LeaffoldError(
            f"{source} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. "
            "List some under ignore, or pack numbers into one array column of a Parquet file."
        )


def _parse_cells(file_lines: DataFrame, layout: CsvLayout) -> DataFrame:
    """Return string columns. A parse error becomes a row, so Spark neither retries it nor wraps it in a stack trace."""
    names = [*map(str, range(len(layout.names))), _ERROR_COLUMN]
    schema = pa.schema([(name, pa.string()) for name in names])

    def parse_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            for path, chunks in lines.iterate_files(batches):
                for cells in layout.parse_cells(path, chunks):
                    yield pa.record_batch([*cells.columns, pa.nulls(len(cells), pa.string())], schema)
        except LeaffoldError as error:
            yield pa.RecordBatch.from_pylist([{_ERROR_COLUMN: str(error)}], schema)

    return file_lines.mapInArrow(parse_batches, to_spark_schema(schema))


def _collect_type_candidates(
    cells: DataFrame, layout: CsvLayout, raw_string_columns: Collection[str]
) -> dict[str, TypeCandidates]:
    """Scan all partitions, and raise if any has a parse error."""

    def scan_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        errors: list[str] = []

        def record_errors(batch: pa.RecordBatch) -> pa.RecordBatch:
            errors.extend(_get_errors(batch))
            return batch

        candidates = layout.scan_types(map(record_errors, batches), raw_string_columns)
        yield pa.record_batch({"result": [json.dumps({"errors": errors, "candidates": candidates}, default=asdict)]})

    results = [json.loads(row.result) for row in cells.mapInArrow(scan_partition, "result string").collect()]
    if errors := [error for result in results for error in result["errors"]]:
        raise LeaffoldError(min(errors))
    merged = layout.scan_types([], raw_string_columns)
    for result in results:
        for name, fields in result["candidates"].items():
            merged[name].merge(TypeCandidates(**fields))
    return merged


def _convert_cells(cells: DataFrame, types: CsvTypes) -> DataFrame:
    def convert_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            if errors := _get_errors(batch):  # The file has changed since the types were inferred.
                raise LeaffoldError(errors[0])
            yield types.convert(batch)

    return cells.mapInArrow(convert_batches, to_spark_schema(types.schema))


def _get_errors(cells: pa.RecordBatch) -> list[str]:
    return cells[_ERROR_COLUMN].drop_null().to_pylist()
