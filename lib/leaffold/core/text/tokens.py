"""Hashed word and character n-grams, counted in one pass over Arrow's UTF-8 buffers."""

import numpy as np

from leaffold.core.data.hashing import GOLDEN, PRIME, scramble
from leaffold.core.runtime.jit import inline, kernel, kernel_without_allocation
from leaffold.core.text.char_table import LETTER, PUNCTUATION, SPACE, STANDALONE, TABLE_SIZE


@inline
def _decode_character(text: np.ndarray, offset: np.uint64, char_table: np.ndarray) -> tuple[np.uint64, np.uint64]:
    """Return the `char_table` entry of the character at `offset`, and the offset of the next character."""
    code_point = np.uint64(text[offset])
    offset += np.uint64(1)
    if code_point >= 0x80:
        continuation_bytes = np.uint64(1 + (code_point >= 0xE0) + (code_point >= 0xF0))
        code_point &= np.uint64(0x3F) >> continuation_bytes
        end = min(offset + continuation_bytes, np.uint64(len(text)))
        while offset < end:
            code_point = code_point << np.uint64(6) | np.uint64(text[offset] & 0x3F)
            offset += np.uint64(1)
        if code_point >= TABLE_SIZE:
            return code_point << np.uint64(2) | np.uint64(STANDALONE), offset
    return np.uint64(char_table[code_point]), offset


@inline
def _write_token(
    hashes: np.ndarray, spans: np.ndarray, index: int, token_hash: np.uint64, start: np.uint64, end: np.uint64
) -> None:
    hashes[index] = token_hash
    spans[index, 0] = start
    spans[index, 1] = end


@kernel_without_allocation
def tokenize_words(
    text: np.ndarray, char_table: np.ndarray, keep_punctuation: bool, hashes: np.ndarray, spans: np.ndarray
) -> int:
    """Fill in each token's hash and byte span, and return the token count."""
    count = 0
    offset = np.uint64(0)
    size = np.uint64(len(text))
    while offset < size:
        start = offset
        entry, offset = _decode_character(text, offset, char_table)
        kind = entry & np.uint64(3)
        if kind == SPACE or (kind == PUNCTUATION and not keep_punctuation):
            continue
        state = (GOLDEN ^ entry) * PRIME
        while kind == LETTER and offset < size:
            entry, next_offset = _decode_character(text, offset, char_table)
            if entry & np.uint64(3) != LETTER:
                break
            state = (state ^ entry) * PRIME
            offset = next_offset
        _write_token(hashes, spans, count, state, start, offset)
        count += 1
    return count


@kernel_without_allocation
def tokenize_characters(
    text: np.ndarray, char_table: np.ndarray, max_characters: int, hashes: np.ndarray, spans: np.ndarray
) -> int:
    """As `tokenize_words`, with each of the first `max_characters` characters a token.

    Each run of whitespace, and each end of the text, is one token with the hash 0.
    """
    _write_token(hashes, spans, 0, np.uint64(0), np.uint64(0), np.uint64(0))
    count = 1
    offset = np.uint64(0)
    size = np.uint64(len(text))
    while offset < size and count <= max_characters:
        start = offset
        entry, offset = _decode_character(text, offset, char_table)
        if entry & np.uint64(3) == SPACE:
            entry = np.uint64(0)
        if entry or hashes[count - 1]:
            _write_token(hashes, spans, count, entry, start, offset)
            count += 1
    if hashes[count - 1]:
        _write_token(hashes, spans, count, np.uint64(0), offset, offset)
        count += 1
    return count


@kernel
def hash_ngrams(
    hashes: np.ndarray, token_count: int, ngram_min: int, ngram_max: int, hash_bits: int, buckets: np.ndarray
) -> int:
    """Fill in the bucket of every n-gram, by length and then by position, and return the n-gram count."""
    count = 0
    for length in range(ngram_min, ngram_max + 1):
        for first in range(token_count - length + 1):
            state = GOLDEN
            for index in range(first, first + length):
                state = (state ^ hashes[np.uint64(index)]) * GOLDEN
                state ^= state >> np.uint64(32)
            buckets[np.uint64(count)] = scramble(state) >> np.uint64(64 - hash_bits)
            count += 1
    return count


@kernel
def count_terms(
    data: np.ndarray,
    offsets: np.ndarray,
    char_table: np.ndarray,
    max_characters: int,
    keep_punctuation: bool,
    ngram_min: int,
    ngram_max: int,
    hash_bits: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indptr, buckets and counts of a CSR matrix. Tokens are words, unless `max_characters` is set."""
    row_count = len(offsets) - 1
    length_count = ngram_max - ngram_min + 1
    max_tokens = 0
    capacity = 0
    for row in range(row_count):
        size = offsets[row + 1] - offsets[row]
        size = (min(size, max_characters) if max_characters else size) + 2
        max_tokens = max(max_tokens, size)
        capacity += size * length_count
    indptr = np.empty(row_count + 1, np.int64)
    buckets = np.empty(capacity, np.uint32)
    counts = np.empty(capacity, np.float32)
    hashes = np.empty(max_tokens, np.uint64)
    spans = np.empty((max_tokens, 2), np.int64)
    terms = np.empty(max_tokens * length_count, np.uint32)
    # An open-addressing table of each bucket's index in the output. Indices in earlier rows count as free slots.
    slot_count = 64
    while slot_count < 4 * len(terms):
        slot_count *= 2
    output_indices = np.full(min(slot_count, 2 << hash_bits), -1, np.int64)
    nnz = 0
    indptr[0] = 0
    for row in range(row_count):
        text = data[offsets[row] : offsets[row + 1]]
        if max_characters:
            token_count = tokenize_characters(text, char_table, max_characters, hashes, spans)
        else:
            token_count = tokenize_words(text, char_table, keep_punctuation, hashes, spans)
        term_count = hash_ngrams(hashes, token_count, ngram_min, ngram_max, hash_bits, terms)
        slot_count = min(2048, len(output_indices))
        while slot_count < 4 * term_count and slot_count < len(output_indices):
            slot_count *= 2
        mask = np.uint64(slot_count - 1)
        first = nnz
        for bucket in terms[:term_count]:
            slot = np.uint64(bucket) & mask
            while output_indices[slot] >= first and buckets[np.uint64(output_indices[slot])] != bucket:
                slot = (slot + np.uint64(1)) & mask
            if output_indices[slot] >= first:
                counts[np.uint64(output_indices[slot])] += np.float32(1)
            else:
                output_indices[slot] = nnz
                buckets[np.uint64(nnz)] = bucket
                counts[np.uint64(nnz)] = 1
                nnz += 1
        indptr[row + 1] = nnz
    return indptr, buckets[:nnz].copy(), counts[:nnz].copy()
