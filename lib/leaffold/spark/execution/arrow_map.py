"""A deferred `mapInArrow`, so that a writer can run in the same Python task as the function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class ArrowMapPlan:
    """`function` maps each partition of `df` to rows of `schema`. Input and output columns are matched by position."""

    df: DataFrame
    function: Callable[[Batches], Batches]
    schema: T.StructType
    barrier: bool = False

    def to_dataframe(self) -> DataFrame:
        # mapInArrow misreads column names that contain dots.
        renamed = self.df.toDF(*(f"c{index}" for index in range(len(self.df.columns))))
        return renamed.mapInArrow(self.function, self.schema, barrier=self.barrier)  # type: ignore[arg-type]


LazyTable = DataFrame | ArrowMapPlan


def to_dataframe(table: LazyTable) -> DataFrame:
    return table.to_dataframe() if isinstance(table, ArrowMapPlan) else table


def convert_columns(
    df: DataFrame, new_types: Mapping[str, T.DataType], convert: Callable[[str, pa.Array], pa.Array]
) -> LazyTable:
    """Replace each column named in `new_types` with `convert(name, array)`, which must return that type."""
    if not new_types:
        return df
    names = df.columns
    fields = [
        T.StructField(field.name, new_types[field.name]) if field.name in new_types else field for field in df.schema
    ]

    def convert_batches(batches: Batches) -> Batches:
        for batch in batches:
            columns = zip(names, batch.columns, strict=True)
            arrays = [convert(name, array) if name in new_types else array for name, array in columns]
            yield pa.record_batch(arrays, names)

    return ArrowMapPlan(df, convert_batches, T.StructType(fields))
