"""Strings that are a number, a boolean or a date, and so could arrive in another dtype."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import values

_MAX_LITERAL_LENGTH = 64
_INTEGER = re.compile(r"([-+]?[0-9]+)(\.0*)?")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_STARTS_NUMBER = np.isin(np.arange(256), list(b"+-.0123456789"))


def normalize_literal(text: str) -> str:
    """Return the canonical form of the value that `text` denotes: "01.50" gives "1.5". Other text is unchanged."""
    if len(text) > _MAX_LITERAL_LENGTH:
        return text
    if integer := _INTEGER.fullmatch(text):
        return str(int(integer[1]))
    if _DECIMAL.fullmatch(text):
        return values.canonicalize(float(text)) or text
    if _ISO_DATE.match(text):
        try:
            return values.canonicalize(datetime.datetime.fromisoformat(text.upper())) or text
        except (ValueError, OverflowError):
            return text
    return text.lower() if text.lower() in ("true", "false") else text


def normalize_literals(column: values.Column) -> values.Column:
    """Apply `normalize_literal` to a column of strings, keeping its dtype. It is not copied if nothing changes."""
    if not values.holds_strings(column.type):
        return column
    return values.map_chunks(column, _normalize_chunk)


def _normalize_chunk(chunk: pa.Array) -> pa.Array:
    strings = values.to_contiguous_array(chunk)
    data, offsets = values.get_utf8_buffers(strings)
    lengths = offsets[1:] - offsets[:-1]
    indices = np.flatnonzero((lengths > 0) & (lengths <= _MAX_LITERAL_LENGTH))
    if not len(indices):
        return chunk
    may_be_number = _STARTS_NUMBER[data[offsets[indices]]]
    may_be_boolean = lengths[indices] <= len("false")
    indices = indices[may_be_number | may_be_boolean]
    if not len(indices):
        return chunk
    candidates = strings.take(indices).dictionary_encode()
    texts = candidates.dictionary.to_pylist()
    normalized = [normalize_literal(text) for text in texts]
    if normalized == texts:
        return chunk
    is_candidate = np.zeros(len(strings), bool)
    is_candidate[indices] = True
    replacements = pa.array(normalized, strings.type).take(candidates.indices)
    return pc.replace_with_mask(strings, pa.array(is_candidate), replacements).cast(chunk.type)
