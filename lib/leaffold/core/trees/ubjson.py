"""A parser for Universal Binary JSON, as XGBoost writes it. Typed arrays become NumPy views, without a copy.

XGBoost's JSON takes three times the CPU time to export and parse: 0.46 s against 0.16 s for 2,000 trees of depth 6 with
XGBoost 3.5. Converting a user's .ubj file to JSON would also import XGBoost, which validating a config does not.
"""

import struct
from typing import Any

import numpy as np

_FORMATS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_STRUCTS = {ord(marker): struct.Struct(code) for marker, code in _FORMATS.items()}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _FORMATS.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_STRING, _OBJECT, _OBJECT_END, _ARRAY, _TYPE, _COUNT = b"S{}[$#"


def loads(content: bytes) -> Any:
    """Parse a document. Each reader below returns its value and the offset after it."""

    def read_number(offset: int) -> tuple[Any, int]:
        layout = _STRUCTS[content[offset]]
        return layout.unpack_from(content, offset + 1)[0], offset + 1 + layout.size

    def read_length(offset: int) -> tuple[int, int]:
        length, offset = read_number(offset)
        if not 0 <= length <= len(content) - offset:
            raise ValueError("the file ends early")
        return length, offset

    def read_string(offset: int) -> tuple[str, int]:
        length, offset = read_length(offset)
        return content[offset : offset + length].decode(), offset + length

    def read_value(offset: int) -> tuple[Any, int]:
        marker = content[offset]
        if marker == _ARRAY and content[offset + 1] == _TYPE:
            dtype = _DTYPES[content[offset + 2]]
            length, offset = read_length(offset + 4)
            return np.frombuffer(content, dtype, length, offset), offset + length * dtype.itemsize
        if marker == _ARRAY and content[offset + 1] == _COUNT:
            length, offset = read_length(offset + 2)
            items = []
            for _ in range(length):
                item, offset = read_value(offset)
                items.append(item)
            return items, offset
        if marker == _OBJECT:
            fields = {}
            offset += 1
            while content[offset] != _OBJECT_END:
                key, offset = read_string(offset)
                fields[key], offset = read_value(offset)
            return fields, offset + 1
        if marker == _STRING:
            return read_string(offset + 1)
        if marker in _CONSTANTS:
            return _CONSTANTS[marker], offset + 1
        return read_number(offset)

    return read_value(0)[0]
