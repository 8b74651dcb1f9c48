"""Local Parquet files, read by pyarrow alone, and the Parquet conventions of pandas and Spark."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from leaffold.core.data.frames import validate_unique_names
from leaffold.errors import LeaffoldError

# The footer key under which Spark stores its schema, and from which it takes the column types when reading.
SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_MAX_BATCH_ROWS = 20_000
_MAX_BATCH_BYTES = 32 * 2**20
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")

type PartitionValues = dict[str, object]


def is_unnamed_index(column_name: str) -> bool:
    """Return True for a column in which pandas stored an index level that has no name."""
    return bool(_UNNAMED_INDEX.fullmatch(column_name))


@dataclass(frozen=True)
class LocalParquet:
    """A `LocalTable` of Parquet files. `partitions_by_path` has each file's values from KEY=VALUE directories."""

    partitions_by_path: dict[str, PartitionValues]
    schema: pa.Schema
    matches_spark_types: bool

    @classmethod
    def open(cls, source: str, paths: list[str], base_directory: str | None) -> "LocalParquet":
        """Merge the schemas of `paths`, and add the partition columns below `base_directory`. Errors name `source`."""
        file_schemas = []
        has_spark_types = False
        for path in paths:
            with _translate_errors(path), _open_file(path) as file:
                validate_unique_names(file.schema_arrow.names)
                file_schemas.append(_read_schema(file))
                has_spark_types |= _has_spark_types(file)
        with _translate_errors(source):
            partitions_by_path, partition_schema = _discover_partitions(paths, base_directory)
            merged = pa.unify_schemas([*file_schemas, partition_schema], promote_options="permissive")
        fields = [field.with_nullable(True) for field in merged if not is_unnamed_index(field.name)]
        matches_spark_types = not has_spark_types and not partition_schema.names
        return cls(partitions_by_path, pa.schema(fields), matches_spark_types)

    @property
    def size_bytes(self) -> int:
        return sum(map(os.path.getsize, self.partitions_by_path))

    def read_batches(self) -> Iterator[pa.Table]:
        for path, partition_values in self.partitions_by_path.items():
            with _translate_errors(path), _open_file(path) as file:
                for batch in file.iter_batches(_choose_batch_rows(file), use_threads=False):
                    yield pa.table([_get_column(batch, field, partition_values) for field in self.schema], self.schema)


def _open_file(path: str) -> pq.ParquetFile:
    # Buffered reads keep a large row group from being loaded at once.
    return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us")


def _discover_partitions(paths: list[str], base_directory: str | None) -> tuple[dict[str, PartitionValues], pa.Schema]:
    """Return each file's Hive partition values, and the schema of the partition columns."""
    from pyarrow import dataset  # Slow to import, and Spark's workers need only the rest of this module.

    files = dataset.dataset(paths, partitioning="hive" if base_directory else None, partition_base_dir=base_directory)
    values_by_path = {
        fragment.path: dataset.get_partition_keys(fragment.partition_expression) for fragment in files.get_fragments()
    }
    names = dict.fromkeys(name for values in values_by_path.values() for name in values)
    return values_by_path, pa.schema([files.schema.field(name) for name in names])


def _choose_batch_rows(file: pq.ParquetFile) -> int:
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    bytes_per_row = max([1, *(group.total_byte_size // max(group.num_rows, 1) for group in row_groups)])
    return max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_BYTES // bytes_per_row))


def _find_int96_columns(file: pq.ParquetFile) -> set[str]:
    return {column.path for column in file.schema if column.physical_type == "INT96"}


def _read_schema(file: pq.ParquetFile) -> pa.Schema:
    """Return the file's schema. INT96, Spark's default timestamp type, is UTC although the file has no time zone."""
    int96_columns = _find_int96_columns(file)
    utc_type = pa.timestamp("us", "UTC")
    return pa.schema(field.with_type(utc_type) if field.name in int96_columns else field for field in file.schema_arrow)


def _has_spark_types(file: pq.ParquetFile) -> bool:
    spark_schema = (file.metadata.metadata or {}).get(SPARK_SCHEMA_KEY, b"")
    has_nested_int96 = bool(_find_int96_columns(file) - set(file.schema_arrow.names))
    return has_nested_int96 or bool(re.search(rb'[tT]ype":"(udt|variant|interval|geo)', spark_schema))


def _get_column(batch: pa.RecordBatch, field: pa.Field, partition_values: PartitionValues) -> pa.Array:
    """Return the column `field`: a partition value, nulls if the file lacks it, or the stored values."""
    if field.name in partition_values or field.name not in batch.schema.names:
        return pa.repeat(pa.scalar(partition_values.get(field.name), field.type), batch.num_rows)
    column = batch[field.name]
    return column if column.type == field.type else column.cast(field.type)


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise LeaffoldError(f"Cannot read {source}: {error}") from error
