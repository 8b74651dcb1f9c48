"""Parquet on Spark, including the types that pandas writes and Spark rejects."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from leaffold.io.parquet import is_unnamed_index
from leaffold.io.sources import strip_file_scheme
from leaffold.io.storage import Location
from leaffold.spark.io.arrow_types import adapt_schema_for_spark, to_spark_schema
from leaffold.spark.io.files import count_read_tasks
from leaffold.spark.io.formats.base import SourceFiles

# Without these, Spark 3.5 rejects placeholder dates such as 0001-01-01 in files that other libraries wrote.
NO_REBASE_OPTIONS = {"datetimeRebaseMode": "CORRECTED", "int96RebaseMode": "CORRECTED"}
_UNSUPPORTED_TYPE_ERROR = re.compile("Illegal Parquet type|Parquet type not (yet )?supported|CANNOT_MERGE_SCHEMAS")


def read_parquet(spark: SparkSession, files: SourceFiles) -> DataFrame:
    """Read with Spark's data source, or with pyarrow if the files have types that it would reject or misread."""
    df = _read_with_arrow(spark, files) if _has_durations(files.paths[0]) else _read_natively(spark, files)
    index_columns = [name for name in df.columns if is_unnamed_index(name)]
    return df.drop(*index_columns) if index_columns else df


def _read_natively(spark: SparkSession, files: SourceFiles) -> DataFrame:
    try:
        # Without mergeSchema, a column that the first file lacks would be dropped.
        return files.load(spark.read.format("parquet").options(mergeSchema=True, **NO_REBASE_OPTIONS))
    except Exception as error:
        if not _UNSUPPORTED_TYPE_ERROR.search(str(error)):
            raise
    # Spark reads nanoseconds only under a session setting, which would have to stay changed.
    return _read_with_arrow(spark, files)


def _has_durations(uri: str) -> bool:
    """Spark would read durations as integers, in a unit that only Arrow's metadata gives."""
    if not uri.startswith("file:"):
        return False
    try:
        schema = pq.read_schema(_to_location(uri).path)
    except OSError:  # The file is on a Spark Connect server.
        return False
    return any(map(pa.types.is_duration, schema.types))


def _to_location(uri: str) -> Location:
    return Location.parse(strip_file_scheme(uri))


def _read_with_arrow(spark: SparkSession, files: SourceFiles) -> DataFrame:
    """Distribute the row groups over the executors, which read them with pyarrow."""
    from pyarrow import dataset

    locations = [_to_location(uri) for uri in files.paths]
    arrow_dataset = dataset.dataset(
        [location.path for location in locations],
        filesystem=locations[0].filesystem,
        format="parquet",
        partitioning="hive" if files.base_directory else None,
        partition_base_dir=_to_location(files.base_directory).path if files.base_directory else None,
    )
    fragments = list(arrow_dataset.get_fragments())
    schemas = [arrow_dataset.schema, *(fragment.physical_schema for fragment in fragments)]
    stored_schema = pa.unify_schemas(schemas, promote_options="permissive")
    schema = adapt_schema_for_spark(stored_schema)
    row_groups = [row_group for fragment in fragments for row_group in fragment.split_by_row_group()]

    def read_row_groups(index_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for index_batch in index_batches:
            for index in index_batch["id"].to_pylist():
                for batch in row_groups[index].to_batches(schema=stored_schema, batch_size=10_000, use_threads=False):
                    yield from pa.table(batch).cast(schema, safe=False).to_batches()

    indices = spark.range(0, len(row_groups), numPartitions=count_read_tasks(len(row_groups)))
    return indices.mapInArrow(read_row_groups, to_spark_schema(schema))
