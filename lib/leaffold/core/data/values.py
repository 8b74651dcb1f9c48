"""Conversion of a column of any dtype to numbers, categories, texts or vectors.

Training and scoring share these rules.
"""

import datetime
import decimal
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.errors import LeaffoldError

type Column = pa.Array | pa.ChunkedArray

# Larger magnitudes, infinities included, overflow inside the tree libraries. Clipping keeps their order.
MAX_MAGNITUDE = 1e30
# The strings that exported files use for a missing number. In a text or a category these are ordinary values.
MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "#div/0!", "#value!", "#ref!", "nan", "null", "none", "\\n", "?", "-"]

_BOOLEAN_ALIASES = {"true": "1", "false": "0", "1": "true", "0": "false"}
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6}
# Up to this length, dictionary encoding costs more than it saves.
_MAX_UNENCODED_ROWS = 16
_INTEGRAL_DECIMAL = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")


def is_string(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string()) or str(dtype) == "string_view"


def holds_strings(dtype: pa.DataType) -> bool:
    """Return `is_string`, with or without dictionary encoding."""
    return is_string(dtype.value_type if pa.types.is_dictionary(dtype) else dtype)


def is_date(dtype: pa.DataType) -> bool:
    return pa.types.is_timestamp(dtype) or pa.types.is_date(dtype)


def to_contiguous_array(column: Column) -> pa.Array:
    """Return one contiguous array, without dictionary encoding, and with no 2 GiB limit on its strings."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if is_string(column.type) and column.type != pa.large_string():
        column = column.cast(pa.large_string())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def map_chunks(column: Column, function: Callable[[pa.Array], pa.Array]) -> Column:
    """Apply `function`, which keeps the dtype, to each chunk. Return `column` itself if every chunk is unchanged."""
    chunks = [column] if isinstance(column, pa.Array) else column.chunks
    results = [function(chunk) for chunk in chunks]
    if all(result is chunk for result, chunk in zip(results, chunks, strict=True)):
        return column
    return pa.chunked_array(results, column.type)


def to_float64(column: Column, name: str) -> np.ndarray:
    """Return float64, with NaN for missing. A date becomes Unix seconds; one without a zone is read as UTC."""
    values = to_contiguous_array(column)
    try:
        if is_string(values.type):
            values = parse_strings(values)
        if is_date(values.type):
            values = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("s"))
            if values.type.unit == "ns":
                # A double cannot hold the count, and its rounding would make the result depend on the unit.
                values = values.cast(pa.timestamp("us", values.type.tz), safe=False)
            return _cast_to_float64(values.cast(pa.int64())) / _TICKS_PER_SECOND[values.type.unit]
        if pa.types.is_duration(values.type):
            return _cast_to_float64(values.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6
        return _cast_to_float64(values)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise LeaffoldError(f"Column {name!r} must hold numbers or ISO dates. {error}") from error


def _cast_to_float64(values: pa.Array) -> np.ndarray:
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False).astype(np.float64)


def parse_strings(strings: pa.Array) -> pa.Array:
    """Return doubles, booleans or timestamps, whichever all of `strings` are. Otherwise raise `pa.ArrowInvalid`."""
    strings = pc.utf8_trim_whitespace(strings)
    lower = pc.utf8_lower(strings)
    strings = pc.if_else(pc.is_in(lower, pa.array(MISSING_NUMBERS, lower.type)), None, strings)
    try:
        return strings.cast(pa.float64())
    except pa.ArrowInvalid:
        for dtype in (pa.bool_(), pa.timestamp("ns"), pa.timestamp("us"), pa.timestamp("ns", "UTC")):
            try:
                return strings.cast(dtype)
            except pa.ArrowInvalid:
                continue
        raise


def to_float32(column: Column, name: str) -> np.ndarray:
    """Return `to_float64` as finite float32, which is the input of the models."""
    return to_float64(column, name).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32)


def canonicalize(value: Any) -> str | None:
    """Return the canonical name of a category: "2" for 2, 2.0 and "2.0". None for a missing or empty value."""
    if isinstance(value, str):
        if value in ("True", "TRUE", "False", "FALSE"):
            return value.lower()
        if value.endswith("0") and (match := _INTEGRAL_DECIMAL.fullmatch(value)):
            return match[1]
        return value or None
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | decimal.Decimal):
        if float(value).is_integer():
            return str(int(value))
        # The shortest digits, as a CSV file would have them: a float32's 0.1 is not 0.10000000149.
        number = float(value)
        is_float32 = abs(number) < MAX_MAGNITUDE and float(np.float32(number)) == number
        return str(np.float32(number)) if is_float32 else str(number)
    if isinstance(value, datetime.datetime):
        if value.tzinfo:
            value = value.astimezone(datetime.UTC).replace(tzinfo=None)
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def factorize(column: Column) -> tuple[list[str | None], np.ndarray]:
    """Return the canonical names of a column's values, which may repeat, and each row's index into them."""
    values = to_contiguous_array(column)
    if len(values) <= _MAX_UNENCODED_ROWS or pa.types.is_null(values.type):
        return [canonicalize(value) for value in values.to_pylist()], np.arange(len(values))
    encoded = values.dictionary_encode(null_encoding="encode")
    return [canonicalize(value) for value in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def build_code_table(categories: list[str]) -> dict[str, int]:
    """Return each category's code, also under its name after a change of dtype: 7 for "007", 1 for true."""
    table = {name: code for code, name in enumerate(categories)}
    for code, name in enumerate(categories):
        if name in _BOOLEAN_ALIASES:
            table.setdefault(_BOOLEAN_ALIASES[name], code)
        elif name.startswith("0") and name.isdigit():
            table.setdefault(name.lstrip("0") or "0", code)
    return table


def to_codes(column: Column, code_by_name: dict[str, int]) -> np.ndarray:
    """Return each row's category code; -1 for a missing or unseen value."""
    names, indices = factorize(column)
    return np.array([code_by_name.get(name, -1) if name else -1 for name in names], np.int32)[indices]


def to_texts(column: Column) -> pa.Array:
    """Return large strings without nulls: a missing text is an empty one. A list's strings are joined by spaces."""
    values = to_contiguous_array(column)
    if hasattr(values.type, "value_type"):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        lists = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], to_texts(values.flatten()))
        return pc.binary_join(lists, pa.scalar(" ", pa.large_string()))
    if not is_string(values.type):
        names, indices = factorize(values)
        values = pa.array(names, pa.large_string()).take(indices)
    if not values.null_count:
        return values
    lengths = np.diff(get_utf8_buffers(values)[1])
    if lengths[values.is_null().to_numpy(zero_copy_only=False)].any():
        return values.fill_null("")
    # The nulls take no bytes, as is usual, so the texts need not be copied.
    return pa.Array.from_buffers(values.type, len(values), [None, *values.buffers()[1:]], offset=values.offset)


def get_utf8_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTF-8 bytes and the row offsets of a `to_texts` result, as read-only views."""
    _, offsets, data = strings.buffers()
    views = (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets or bytes(8), np.int64)[strings.offset : strings.offset + len(strings) + 1],
    )
    for view in views:
        view.flags.writeable = False  # Numba would compile each kernel again for a writable one.
    return views


def to_vectors(column: Column, name: str, width: int | None = None) -> np.ndarray:
    """Return finite float32 [rows, width]. A missing or empty vector, or a missing element, is zero."""
    lists = to_contiguous_array(column)
    if pa.types.is_null(lists.type):
        return np.zeros((len(lists), width or 0), np.float32)
    if not hasattr(lists.type, "value_type"):
        raise LeaffoldError(f"Column {name!r} must hold lists of numbers, not {lists.type}.")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = int(lengths.max(initial=0)) if width is None else width
    invalid_lengths = lengths[(lengths != 0) & (lengths != width)]
    if invalid_lengths.size:
        raise LeaffoldError(f"Column {name!r} holds vectors of {width} numbers, but one has {invalid_lengths[0]}.")
    matrix = np.zeros((len(lists), width), np.float32)
    if width:
        matrix[lengths > 0] = np.nan_to_num(to_float32(lists.flatten(), name)).reshape(-1, width)
    return matrix


def to_list_array(matrix: np.ndarray) -> pa.Array:
    """Return a list per row, in which NaN is null."""
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.ravel(), from_pandas=True))
