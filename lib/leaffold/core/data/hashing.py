"""64-bit hashing: mixing keys, uniform variates from them, and the keys of numbers."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.runtime.jit import inline, kernel

# FNV-1a's 64-bit prime.
PRIME = np.uint64(0x100000001B3)
# 2**64 divided by the golden ratio.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CARRIAGE_RETURN = 13


def _scramble(state):  # type: ignore[no-untyped-def]
    """Apply SplitMix64's finaliser."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


scramble = inline(_scramble)


def mix_keys(keys: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    """Return new keys that depend on both arguments."""
    return _scramble(keys * PRIME + np.asarray(other).astype(np.uint64) + GOLDEN)


def to_uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform variate in [0, 1) per key. Variates for different seeds are independent."""
    return (mix_keys(keys, seed) >> np.uint64(11)) / 2.0**53


def hash_numbers(column: values.Column, name: str, role: str) -> np.ndarray:
    """Return a key per row for a column of numbers, dates or vectors."""
    if role != "vector":
        return _to_float_bits(values.to_float32(column, name))
    bits = _to_float_bits(values.to_vectors(column, name)).astype(np.uint64)
    multipliers = mix_keys(np.arange(bits.shape[1], dtype=np.uint64), 0)
    return (bits * multipliers).sum(axis=1)


def hash_rows_exactly(table: pa.Table, roles: Mapping[str, str]) -> np.ndarray:
    """Return the row keys of models that were saved without an `EntityDefinition`. Their folds depend on these."""
    keys = np.zeros(table.num_rows, np.uint64)
    for name in sorted(roles):
        if roles[name] == "text":
            column_keys = _hash_strings_exactly(table[name])
        elif roles[name] == "categorical":
            categories, indices = values.factorize(table[name])
            column_keys = _hash_strings_exactly(pa.array(categories, pa.large_string()))[indices]
        else:
            column_keys = hash_numbers(table[name], name, roles[name])
        keys = mix_keys(keys, column_keys)
    return keys


def _hash_strings_exactly(column: values.Column) -> np.ndarray:
    return _hash_utf8_exactly(*values.get_utf8_buffers(values.to_texts(column)))


def _to_float_bits(numbers: np.ndarray) -> np.ndarray:
    # NaN has many bit patterns, and zero has two.
    return np.where(np.isnan(numbers), np.float32(np.inf), numbers + np.float32(0)).view(np.uint32)


@kernel
def _hash_utf8_exactly(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    keys = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(keys)):
        state = GOLDEN
        for byte in data[offsets[row] : offsets[row + 1]]:
            if byte != _CARRIAGE_RETURN:  # A file saved with CRLF holds the same texts.
                state = (state ^ np.uint64(byte)) * PRIME
        keys[row] = state
    return keys
