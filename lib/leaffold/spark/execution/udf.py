"""Applying a broadcast model to a DataFrame through a pandas UDF."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from leaffold.core.data import frames, values
from leaffold.spark.execution.arrow_map import LazyTable, convert_columns, to_dataframe
from leaffold.spark.execution.broadcast import Broadcast
from leaffold.spark.names import quote_column

_RESULT_COLUMN = "_leaffold_result"
_MAX_UNPACKED_WIDTH = 32


@dataclass(frozen=True)
class OutputColumn:
    """A column of `dtype` or, with `width`, of arrays of that length.

    A pandas column of arrays costs a Python object per row and value. So the UDF returns a short array as one struct
    field per element, and a long one as packed bytes, which `unpack_arrays` then views as an array.
    """

    dtype: T.DataType
    width: int | None = None

    @property
    def is_packed(self) -> bool:
        return (self.width or 1) > _MAX_UNPACKED_WIDTH

    def build_fields(self, prefix: str) -> list[T.StructField]:
        """Return this column's fields in the UDF's result struct."""
        if self.is_packed:
            return [T.StructField(prefix, T.BinaryType())]
        return [T.StructField(f"{prefix}_{index}", self.dtype) for index in range(self.width or 1)]

    def split_into_fields(self, array: np.ndarray) -> list[np.ndarray]:
        """Return the values of each field, from a [rows] or [rows, width] array."""
        numpy_dtype = to_arrow_type(self.dtype).to_pandas_dtype()
        matrix = np.ascontiguousarray(array, numpy_dtype).reshape(len(array), -1)
        if not self.is_packed:
            return list(matrix.T)
        row_bytes = matrix.view(f"V{matrix[0].nbytes}")[:, 0]
        return [row_bytes.astype(object)]

    def build_expression(self, prefix: str) -> Column:
        """Return the expression that reassembles this column from the UDF's result struct."""
        fields = ", ".join(f"{_RESULT_COLUMN}.{field.name}" for field in self.build_fields(prefix))
        return F.expr(f"array({fields})" if self.width and not self.is_packed else fields)


OutputColumns = Mapping[str, OutputColumn]
ScoringFunction = Callable[[Any, pa.Table], Mapping[str, np.ndarray]]


def apply_udf(
    df: DataFrame,
    model: object,
    function: ScoringFunction,
    inputs: Sequence[str],
    outputs: OutputColumns,
    source_names: Sequence[str] | None = None,
) -> DataFrame:
    """Return `df` with a new column for each of `outputs`.

    Args:
        df: The rows to score.
        model: A serializable object, which is broadcast.
        function: Called with `model` and each batch of `inputs`. It returns an array for each of `outputs`.
        inputs: The column names that `function` reads.
        outputs: The name and type of each new column.
        source_names: The names of `inputs` in `df`, if they differ.
    """
    packed = apply_udf_packed(df, model, function, inputs, outputs, source_names)
    return to_dataframe(unpack_arrays(packed, outputs))


def apply_udf_packed(
    df: DataFrame,
    model: object,
    function: ScoringFunction,
    inputs: Sequence[str],
    outputs: OutputColumns,
    source_names: Sequence[str] | None = None,
) -> DataFrame:
    """Like `apply_udf`, but long arrays stay packed as bytes, which Spark transfers much faster."""
    if not outputs:
        return df
    broadcast = Broadcast(df.sparkSession, model)
    encoded = [_encode_for_pandas(name, df.schema[name].dataType) for name in source_names or inputs]
    # A constant column preserves the row count of a batch that has no inputs.
    encoded.append((F.lit(0), None))
    table_names = [*inputs, _RESULT_COLUMN]
    original_types = [arrow_type for _, arrow_type in encoded]
    prefixes = {name: f"o{index}" for index, name in enumerate(outputs)}
    result_fields = [field for name, output in outputs.items() for field in output.build_fields(prefixes[name])]
    result_type = T.StructType(result_fields)

    def score_batches(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for batch in batches:
            columns = zip(frames.to_arrow(batch).columns, original_types, strict=True)
            table = pa.table([_decode_from_pandas(column, arrow_type) for column, arrow_type in columns], table_names)
            arrays = function(broadcast.get(), table)
            fields = [field for name, output in outputs.items() for field in output.split_into_fields(arrays[name])]
            yield pd.DataFrame(dict(zip(result_type.names, fields, strict=True)))

    argument = F.struct(*(column.alias(f"c{index}") for index, (column, _) in enumerate(encoded)))
    udf = F.pandas_udf(score_batches, result_type)  # type: ignore[call-overload]
    new_columns = [output.build_expression(prefixes[name]).alias(name) for name, output in outputs.items()]
    return df.withColumn(_RESULT_COLUMN, udf(argument)).select("*", *new_columns).drop(_RESULT_COLUMN)


def unpack_arrays(df: DataFrame, outputs: OutputColumns) -> LazyTable:
    """Convert the packed columns of `apply_udf_packed` to arrays."""
    array_types = {name: T.ArrayType(output.dtype) for name, output in outputs.items() if output.is_packed}

    def unpack_column(name: str, packed: pa.Array) -> pa.Array:
        return _view_as_lists(packed, to_arrow_type(outputs[name].dtype))

    return convert_columns(df, array_types, unpack_column)


def _view_as_lists(packed: pa.Array, item_type: pa.DataType) -> pa.Array:
    data, byte_offsets = values.get_utf8_buffers(packed.cast(pa.large_binary()))
    offsets = (byte_offsets // item_type.byte_width).astype(np.int32)
    items = pa.Array.from_buffers(item_type, offsets[-1], [None, pa.py_buffer(data)])
    return pa.ListArray.from_arrays(offsets, items, mask=packed.is_null() if packed.null_count else None)


def _encode_for_pandas(name: str, dtype: T.DataType) -> tuple[Column, pa.DataType | None]:
    """Return the column in a type that pandas preserves and, if that differs, the Arrow type to restore.

    In pandas one null turns int64 into float64, and timestamps shift to the session's time zone or overflow.
    """
    if isinstance(dtype, T.LongType):
        return quote_column(name).cast("string"), pa.int64()
    if isinstance(dtype, T.TimestampNTZType):
        return quote_column(name).cast("string"), pa.timestamp("us")
    if isinstance(dtype, T.TimestampType):
        return F.unix_micros(quote_column(name)).cast("string"), pa.timestamp("us", "UTC")
    return quote_column(name), None


def _decode_from_pandas(column: pa.ChunkedArray, original_type: pa.DataType | None) -> pa.ChunkedArray:
    if original_type is None:
        return column
    if pa.types.is_timestamp(original_type) and original_type.tz:
        column = column.cast(pa.int64())
    return column.cast(original_type)
