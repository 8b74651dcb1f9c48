"""Conversion between Arrow and Spark schemas."""

from inspect import signature

import pyarrow as pa
from pyspark.sql.pandas import types as spark_arrow_types
from pyspark.sql.types import StructType

from leaffold.core.data.values import is_string


def adapt_type_for_spark(dtype: pa.DataType) -> pa.DataType:
    """Return the nearest Arrow type that Spark supports."""
    types = pa.types
    if types.is_dictionary(dtype):
        return adapt_type_for_spark(dtype.value_type)
    if types.is_timestamp(dtype):
        return pa.timestamp("us", "UTC" if dtype.tz else None)
    if types.is_date(dtype):
        return pa.date32()
    if types.is_duration(dtype):
        return pa.duration("us")
    if types.is_unsigned_integer(dtype):
        return {8: pa.int16(), 16: pa.int32(), 32: pa.int64(), 64: pa.decimal128(20, 0)}[dtype.bit_width]
    if types.is_float16(dtype):
        return pa.float32()
    if types.is_decimal(dtype):
        is_supported = 0 <= dtype.scale <= dtype.precision <= 38
        return pa.decimal128(dtype.precision, dtype.scale) if is_supported else pa.float64()
    if is_string(dtype) or types.is_null(dtype) or types.is_time(dtype):
        return pa.string()
    if types.is_large_binary(dtype) or types.is_fixed_size_binary(dtype):
        return pa.binary()
    if types.is_map(dtype):
        return pa.map_(adapt_type_for_spark(dtype.key_type), adapt_type_for_spark(dtype.item_type))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(adapt_type_for_spark(dtype.value_type))
    if types.is_struct(dtype):
        return pa.struct([(field.name, adapt_type_for_spark(field.type)) for field in dtype])
    return dtype


def adapt_schema_for_spark(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, adapt_type_for_spark(field.type)) for field in schema])


def to_spark_schema(schema: pa.Schema) -> StructType:
    """Convert `schema`. A timestamp without a time zone becomes `TimestampNTZType`."""
    return spark_arrow_types.from_arrow_schema(schema, prefer_timestamp_ntz=True)


def to_arrow_schema(schema: StructType) -> pa.Schema:
    """Convert `schema`. Newer Spark versions need a `timezone`, and older ones have no such parameter and use UTC."""
    needs_timezone = "timezone" in signature(spark_arrow_types.to_arrow_schema).parameters
    zone_arguments: dict = {"timezone": "UTC"} if needs_timezone else {}
    return spark_arrow_types.to_arrow_schema(schema, **zone_arguments)
