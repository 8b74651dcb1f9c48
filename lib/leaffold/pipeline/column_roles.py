"""Each column's role: from the config, from its type, or inferred from a sample."""

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from leaffold.core.data.roles import ColumnSample, InferredRole, infer_role
from leaffold.errors import LeaffoldError
from leaffold.spark.execution.collect import collect_arrow
from leaffold.spark.names import quote_column

_SAMPLE_CELLS = 500_000
_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_ROWS = 10_000
_MAX_SAMPLED_CHARACTERS = 300
_DATE_TYPES = T.DateType | T.TimestampType | T.TimestampNTZType
_SCALAR_TYPES = T.NumericType | T.StringType | T.BooleanType | T.DayTimeIntervalType | T.NullType | _DATE_TYPES


def infer_roles(
    df: DataFrame, given_roles: dict[str, str], label: str
) -> tuple[dict[str, InferredRole], pa.ChunkedArray | None]:
    """Return every column's role, and the labels of the sample if one was needed. `df` has only labelled rows."""
    dtypes = {field.name: field.dataType for field in df.schema}
    roles = {name: InferredRole(_resolve_given_role(name, role, dtypes[name])) for name, role in given_roles.items()}
    sampled_names = []
    for name in sorted(set(dtypes) - set(given_roles)):
        if _is_array_of(dtypes[name], T.StringType):
            roles[name] = InferredRole("text")
        elif isinstance(dtypes[name], _SCALAR_TYPES) or _is_array_of(dtypes[name], T.FractionalType):
            sampled_names.append(name)
        else:
            roles[name] = InferredRole("ignore", f"leaffold cannot learn from {dtypes[name].simpleString()[:60]}")
    if not sampled_names:
        return roles, None
    sample_size = int(np.clip(_SAMPLE_CELLS // len(sampled_names), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    sample = _collect_sample(df, [*sampled_names, label], sample_size)
    hashes = sample["hash"].to_numpy()
    is_first_copy = np.r_[True, hashes[1:] != hashes[:-1]][: len(hashes)]
    sampled_fraction = 1.0
    if len(hashes) == sample_size:
        # The sample holds the lowest hashes, so the fraction of their range that it covers is its fraction of the rows.
        sampled_fraction = float(hashes[-1]) / 2**64 + 0.5 or 1
    distinct_row_count = is_first_copy.sum() / sampled_fraction
    for name, values in zip(sampled_names, sample.columns, strict=False):
        if isinstance(dtypes[name], T.ArrayType):
            roles[name] = _infer_array_role(values)
        else:
            roles[name] = infer_role(name, ColumnSample(values, is_first_copy, distinct_row_count or 1))
    return roles, sample.column(len(sampled_names))


def build_row_hash(df: DataFrame, names: list[str]) -> Column:
    """Return a hash of the columns `names`, without the maps and variants that Spark cannot hash."""
    dtypes = dict(df.dtypes)
    names = sorted(name for name in names if "map<" not in dtypes[name] and "variant" not in dtypes[name])
    # Spark's hash skips nulls, so without the flags a value could move to the next column unnoticed.
    return F.xxhash64(*(part for column in map(quote_column, names) for part in (column, column.isNull())))


def _is_array_of(dtype: T.DataType, element_type: type) -> bool:
    return isinstance(dtype, T.ArrayType) and isinstance(dtype.elementType, element_type)


def _infer_array_role(lengths: pa.ChunkedArray) -> InferredRole:
    if len({length for length in lengths.to_pylist() if (length or 0) > 0}) == 1:
        return InferredRole("vector")
    return InferredRole("ignore", "its lists have no one length")


def _resolve_given_role(name: str, role: str, dtype: T.DataType) -> str:
    if role == "numeric" and _is_array_of(dtype, T.NumericType):
        return "vector"
    if role == "numeric" and isinstance(dtype, _DATE_TYPES):
        return "date"
    if role in ("ignore", "id") or isinstance(dtype, _SCALAR_TYPES):
        return role
    if role == "text" and _is_array_of(dtype, T.StringType):
        return role
    if role in ("group", "categorical") and isinstance(dtype, T.BinaryType):
        return role
    raise LeaffoldError(f"Column {name!r} is {dtype.simpleString()[:200]}, which cannot serve as {role}.")


def _collect_sample(df: DataFrame, names: list[str], row_count: int) -> pa.Table:
    """Return the rows with the lowest hashes, so that partitioning cannot change a role. Arrays become lengths."""

    def truncate_column(name: str) -> Column:
        dtype = df.schema[name].dataType
        if isinstance(dtype, T.StringType):
            return F.substring(quote_column(name), 1, _MAX_SAMPLED_CHARACTERS)
        return F.size(quote_column(name)) if isinstance(dtype, T.ArrayType) else quote_column(name)

    truncated = df.select(
        *(truncate_column(name).alias(f"c{index}") for index, name in enumerate(names)),
        build_row_hash(df, df.columns).alias("hash"),
    )
    return collect_arrow(truncated.orderBy("hash").limit(row_count))
