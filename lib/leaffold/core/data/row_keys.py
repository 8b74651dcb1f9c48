"""64-bit hashes of a row's values, which assign folds and recognize training rows.

Two values that could be one value after a change of dtype, case, whitespace or Unicode form get the same key. Equal
keys only keep rows in one fold, so the canonical form errs towards equality.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import hashing, values
from leaffold.core.data.hashing import GOLDEN, PRIME
from leaffold.core.data.literals import normalize_literals
from leaffold.core.runtime.jit import kernel

# The key of a missing, empty or blank string.
EMPTY_KEY = np.uint64(0)
_NORMALIZED_BATCH_ROWS = 20_000
_SPACE = ord(" ")
_UPPER_A = ord("A")
_UPPER_Z = ord("Z")


def hash_rows(table: pa.Table, roles: Mapping[str, str], text_keys: Mapping[str, np.ndarray] = {}) -> np.ndarray:
    """Return a key per row for the columns in `roles`. `text_keys` holds `hash_strings` results to reuse."""
    keys = np.zeros(table.num_rows, np.uint64)
    for name in sorted(roles):
        if name in text_keys:
            column_keys = text_keys[name]
        elif roles[name] == "text":
            column_keys = hash_strings(table[name])
        elif roles[name] == "categorical":
            column_keys = hash_categories(table[name])
        else:
            column_keys = hashing.hash_numbers(table[name], name, roles[name])
        keys = hashing.mix_keys(keys, column_keys)
    return keys


def hash_categories(column: values.Column) -> np.ndarray:
    """Return a key per row for a category, group or id."""
    array = values.to_contiguous_array(column)
    if pa.types.is_integer(array.type):
        return hash_strings(array.cast(pa.large_string()))
    keys = hash_strings(normalize_literals(array))
    for word, digit in (("true", "1"), ("false", "0")):
        keys[keys == _hash_ascii(word)] = _hash_ascii(digit)
    return keys


def hash_strings(column: values.Column) -> np.ndarray:
    """Return a key per row for a text column that the schema has normalized."""
    strings = values.to_texts(column)
    keys, is_ascii = _hash_utf8(*values.get_utf8_buffers(strings))
    non_ascii_rows = np.flatnonzero(~is_ascii)
    for start in range(0, len(non_ascii_rows), _NORMALIZED_BATCH_ROWS):
        batch = non_ascii_rows[start : start + _NORMALIZED_BATCH_ROWS]
        normalized = pc.utf8_lower(pc.utf8_normalize(strings.take(batch), "NFKD"))
        keys[batch] = _hash_utf8(*values.get_utf8_buffers(normalized))[0]
    return keys


def _hash_ascii(word: str) -> np.uint64:
    state = int(GOLDEN)
    for byte in word.encode():
        state = (state ^ byte) * int(PRIME) % 2**64
    return np.uint64(state)


@kernel
def _hash_utf8(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each string's FNV-1a hash without ASCII case and whitespace, and whether the string is ASCII."""
    keys = np.zeros(len(offsets) - 1, np.uint64)
    is_ascii = np.ones(len(keys), np.bool_)
    for row in range(len(keys)):
        state = GOLDEN
        all_bits = np.uint8(0)
        for byte in data[offsets[row] : offsets[row + 1]]:
            all_bits |= byte
            lower_case = byte + 32 if _UPPER_A <= byte <= _UPPER_Z else byte
            state = (state ^ np.uint64(lower_case)) * PRIME if byte > _SPACE else state
        keys[row] = EMPTY_KEY if state == GOLDEN else state
        is_ascii[row] = all_bits < 128
    return keys, is_ascii
