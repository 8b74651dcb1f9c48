"""Unicode normalization of texts, categories and column names."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import values

# Text whose code points are all below U+0300 is in NFC. This is the first UTF-8 byte of U+0300.
_FIRST_COMBINING_BYTE = 0xCC
# Bounds the scratch memory of a scan.
_BATCH_ROWS = 2**13


def fold_width(text: str) -> str:
    """Return `text` in NFKC and without outer whitespace."""
    return unicodedata.normalize("NFKC", text).strip()


def fold_case(text: str) -> str:
    """Return `fold_width(text)`, case-folded."""
    # Case folding can decompose a character.
    return unicodedata.normalize("NFKC", fold_width(text).casefold())


def compose_column(column: values.Column) -> values.Column:
    """Convert strings to NFC, also in lists and dictionaries. `column` is not copied if nothing changes."""
    if isinstance(column, pa.Array):
        return _compose_array(column)
    return values.map_chunks(column, _compose_array)


def _compose_array(array: pa.Array) -> pa.Array:
    if values.is_string(array.type):
        return _compose_strings(array)
    if pa.types.is_dictionary(array.type):
        dictionary = array.dictionary
        composed = _compose_array(dictionary)
        if composed is dictionary:
            return array
        return pa.DictionaryArray.from_arrays(array.indices, composed, ordered=array.type.ordered)
    if hasattr(array.type, "value_type"):
        items = array.values
        composed = _compose_array(items)
        if composed is items:
            return array
        buffers = array.buffers()[: array.type.num_buffers]
        return pa.Array.from_buffers(array.type, len(array), buffers, offset=array.offset, children=[composed])
    return array


def _compose_strings(array: pa.Array) -> pa.Array:
    strings = values.to_contiguous_array(array)
    data, offsets = values.get_utf8_buffers(strings)
    if data[offsets[0] : offsets[-1]].max(initial=0) < _FIRST_COMBINING_BYTE:
        return array
    is_changed = np.zeros(len(strings), bool)
    replacements = []
    for start in range(0, len(strings), _BATCH_ROWS):
        batch = strings.slice(start, _BATCH_ROWS)
        indices = _find_candidate_rows(batch)
        texts = batch.take(indices).to_pylist()
        # Arrow's utf8_normalize is no substitute: in older releases of pyarrow, its NFC decomposes.
        changed = {
            index: unicodedata.normalize("NFC", text)
            for index, text in zip((indices + start).tolist(), texts, strict=True)
            if text and not unicodedata.is_normalized("NFC", text)
        }
        if changed:
            is_changed[list(changed)] = True
            replacements.append(pa.array(changed.values(), strings.type))
    if not replacements:
        return array
    return pc.replace_with_mask(strings, pa.array(is_changed), pa.concat_arrays(replacements)).cast(array.type)


def _find_candidate_rows(strings: pa.Array) -> np.ndarray:
    """Return the indices of the rows that have a code point from U+0300 up."""
    data, offsets = values.get_utf8_buffers(strings)
    nonempty = np.flatnonzero(np.diff(offsets))
    max_bytes = np.maximum.reduceat(data[: offsets[-1]], offsets[nonempty])
    return nonempty[max_bytes >= _FIRST_COMBINING_BYTE]
