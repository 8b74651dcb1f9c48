"""TF-IDF over hashed terms, with document frequencies summed across the workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from leaffold.core.data import values
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.runtime import spill
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.runtime.jit import kernel
from leaffold.core.serialization import serializable
from leaffold.core.text.tokens import count_terms

# Text is hashed in chunks of about this size, which bounds the scratch space.
_CHUNK_BYTES = 2**21


class TermCounts(NamedTuple):
    """The term counts of consecutive rows, as a CSR matrix whose column indices are hash buckets."""

    indptr: np.ndarray
    buckets: np.ndarray
    counts: np.ndarray


@serializable(
    "tokenizer",
    stored_names={
        "char_table": "alphabet",
        "max_characters": "most_characters",
        "keep_punctuation": "signs",
        "ngram_min": "shortest",
        "ngram_max": "longest",
        "hash_bits": "bits",
    },
)
@dataclass
class Tokenizer:
    """N-grams of words or, if `max_characters` is set, of that many leading characters."""

    char_table: np.ndarray
    max_characters: int
    keep_punctuation: bool
    ngram_min: int
    ngram_max: int
    hash_bits: int

    def count_ngrams(self, column: values.Column) -> Iterator[TermCounts]:
        """Yield the counts for each chunk of rows."""
        data, offsets = values.get_utf8_buffers(values.to_texts(column))
        first = 0
        while first < len(offsets) - 1:
            last = max(first + 1, int(offsets.searchsorted(offsets[first] + _CHUNK_BYTES)) - 1)
            indptr, buckets, counts = count_terms(
                data,
                offsets[first : last + 1],
                self.char_table,
                self.max_characters,
                self.keep_punctuation,
                self.ngram_min,
                self.ngram_max,
                self.hash_bits,
            )
            yield TermCounts(indptr, spill.store_array(buckets), spill.store_array(counts))
            first = last


@serializable("tfidf")
@dataclass
class Tfidf:
    """Maps a text column to rows of unit length. Column j represents `buckets[j]`, the most frequent first."""

    column: str
    tokenizer: Tokenizer
    sublinear: bool
    buckets: np.ndarray
    idf: np.ndarray

    @cached_property
    def column_of_bucket(self) -> np.ndarray:
        """The column of each hash bucket, or -1."""
        columns = np.full(2**self.tokenizer.hash_bits, -1, np.int32)
        columns[self.buckets] = np.arange(len(self.buckets))
        return columns

    def to_matrix(self, table: pa.Table) -> CsrMatrix:
        return self.apply_weights(list(self.tokenizer.count_ngrams(table[self.column])))

    def apply_weights(self, chunks: list[TermCounts]) -> CsrMatrix:
        """Return the TF-IDF matrix. This empties `chunks`, so that counts and weights are never both held in full."""
        row_count = sum(len(chunk.indptr) - 1 for chunk in chunks)
        entry_count = sum(len(chunk.buckets) for chunk in chunks)
        matrix = CsrMatrix.allocate(row_count, entry_count, len(self.buckets))
        row = 0
        while chunks:
            chunk = chunks.pop(0)
            out = matrix.indptr[row:], matrix.indices, matrix.data
            _write_weights(*chunk, self.column_of_bucket, self.idf, self.sublinear, *out)
            row += len(chunk.indptr) - 1
        return matrix


def fit_tfidf(
    table: pa.Table,
    column: str,
    tokenizer: Tokenizer,
    communicator: Communicator,
    *,
    sublinear: bool,
    min_df: int,
    max_terms: int,
) -> tuple[Tfidf, CsrMatrix]:
    """Return the fitted map and the matrix of `table[column]`. This is a collective call."""
    chunks = list(tokenizer.count_ngrams(table[column]))
    document_frequency = np.zeros(2**tokenizer.hash_bits, np.uint32)
    for chunk in chunks:
        _count_documents(chunk.buckets, document_frequency)
    document_frequency = communicator.allreduce_sum(document_frequency)
    candidates = np.flatnonzero(document_frequency >= min_df)
    buckets_by_frequency = candidates[np.argsort(~document_frequency[candidates], kind="stable")[:max_terms]]
    document_count = communicator.allreduce_sum([table.num_rows])[0]
    idf = np.log((1 + document_count) / (1.0 + document_frequency[buckets_by_frequency])) + 1
    tfidf = Tfidf(column, tokenizer, sublinear, buckets_by_frequency.astype(np.uint32), idf.astype(np.float32))
    return tfidf, tfidf.apply_weights(chunks)


@kernel
def _count_documents(buckets: np.ndarray, document_frequency: np.ndarray) -> None:
    for bucket in buckets:
        document_frequency[bucket] += 1


@kernel
def _write_weights(
    indptr: np.ndarray,
    buckets: np.ndarray,
    counts: np.ndarray,
    column_of_bucket: np.ndarray,
    idf: np.ndarray,
    sublinear: bool,
    out_indptr: np.ndarray,
    out_indices: np.ndarray,
    out_data: np.ndarray,
) -> None:
    nnz = out_indptr[0]
    for row in range(len(indptr) - 1):
        first = nnz
        squared_norm = 0.0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = column_of_bucket[buckets[entry]]
            count = counts[entry]
            if column >= 0:
                if sublinear and count > 1:
                    count = np.float32(1) + np.log(count)
                value = count * idf[np.uint32(column)]
                out_indices[np.uint64(nnz)] = column
                out_data[np.uint64(nnz)] = value
                squared_norm += value * value
                nnz += 1
        scale = np.float32(1 / np.sqrt(squared_norm))
        for entry in range(np.uint64(first), np.uint64(nnz)):
            out_data[entry] *= scale
        out_indptr[row + 1] = nnz
