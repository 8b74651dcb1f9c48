"""Word weights and contributions. TF-IDF columns are hash buckets, so texts are tokenized again to name them."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import values
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.linear import LinearScores
from leaffold.core.text import tokens
from leaffold.core.text.tfidf import Tfidf

_MAX_WORD_CHARACTERS = 60
_MAX_OCCURRENCES_PER_COLUMN = 5


class TopWords(TypedDict):
    """The (word, weight) pairs that raise and that lower one output's margin most, in descending order of magnitude."""

    up: list[tuple[str, float]]
    down: list[tuple[str, float]]


class WordContribution(TypedDict):
    word: str
    contribution: float


@dataclass
class NgramOccurrences:
    """Every in-vocabulary n-gram of some texts: its row, its column in the TF-IDF matrix, and its span in `data`."""

    data: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_column(cls, tfidf: Tfidf, column: values.Column) -> Self:
        tokenizer = tfidf.tokenizer
        # With a space after each text, all can be tokenized in one call.
        empty = pa.scalar("", pa.large_string())
        space = pa.scalar(" ", pa.large_string())
        data, offsets = values.get_utf8_buffers(pc.binary_join_element_wise(values.to_texts(column), empty, space))
        data = data[: offsets[-1]]
        hashes = np.empty(len(data), np.uint64)
        spans = np.empty((len(data), 2), np.int64)
        token_count = tokens.tokenize_words(data, tokenizer.char_table, tokenizer.keep_punctuation, hashes, spans)
        lengths = range(tokenizer.ngram_min, tokenizer.ngram_max + 1)
        first_tokens = np.concatenate([np.arange(token_count - length + 1) for length in lengths])
        last_tokens = np.concatenate([np.arange(length - 1, token_count) for length in lengths])
        buckets = np.empty(len(first_tokens), np.uint32)
        tokens.hash_ngrams(hashes, token_count, tokenizer.ngram_min, tokenizer.ngram_max, tokenizer.hash_bits, buckets)
        token_rows = offsets.searchsorted(spans[:token_count, 0], side="right") - 1
        columns = tfidf.column_of_bucket[buckets]
        is_valid = (token_rows[first_tokens] == token_rows[last_tokens]) & (columns >= 0)
        first_tokens = first_tokens[is_valid]
        last_tokens = last_tokens[is_valid]
        return cls(data, token_rows[first_tokens], columns[is_valid], spans[first_tokens, 0], spans[last_tokens, 1])

    def get_word(self, index: int) -> str:
        """Return the source text of one occurrence, with whitespace collapsed."""
        text = self.data[self.starts[index] : self.ends[index]].tobytes().decode(errors="replace")
        return " ".join(text.split())[:_MAX_WORD_CHARACTERS]


def find_linear_scores(featurizer: Featurizer) -> LinearScores | None:
    return next((generator for generator in featurizer.generators if isinstance(generator, LinearScores)), None)


def get_word_models(featurizer: Featurizer) -> list[tuple[Tfidf, np.ndarray]]:
    """Return each text column's word TF-IDF, and its [models, columns, outputs] weights."""
    scores = find_linear_scores(featurizer)
    return [(tfidf, model.weights[0]) for tfidf, model in scores.word_models] if scores else []


def find_top_words(tfidf: Tfidf, weights: np.ndarray, texts: values.Column, max_words: int) -> list[TopWords]:
    """Return the top words of each output of [columns, outputs] `weights`, among those that occur in `texts`."""
    ngrams = NgramOccurrences.from_column(tfidf, texts)
    counts = np.bincount(ngrams.columns, minlength=len(weights))
    # A word that occurs once may be a hash collision with the word that the weight was learnt from.
    min_count = 2 if (counts >= 2).sum() >= 10 * max_words else 1
    eligible_columns = np.flatnonzero(counts >= min_count)
    candidate_count = 3 * max_words

    def select_candidates(signed_weights: np.ndarray) -> np.ndarray:
        # Frequency counts too, since a rare phrase's large weight often only offsets that of its words.
        sort_keys = -signed_weights * np.log1p(counts[eligible_columns])
        if len(eligible_columns) > candidate_count:
            indices = np.argpartition(sort_keys, candidate_count)[:candidate_count]
        else:
            indices = np.arange(len(eligible_columns))
        indices = indices[signed_weights[indices] > 0]
        return eligible_columns[indices[np.argsort(sort_keys[indices], kind="stable")]]

    eligible_weights = weights[eligible_columns].T
    positive_columns = [select_candidates(output_weights) for output_weights in eligible_weights]
    negative_columns = [select_candidates(-output_weights) for output_weights in eligible_weights]
    word_by_column = _get_word_by_column(ngrams, np.unique(np.concatenate(positive_columns + negative_columns)))

    def select_words(columns: np.ndarray, output: int) -> list[tuple[str, float]]:
        weight_by_word = {word_by_column[column]: float(weights[column, output]) for column in columns}
        return _drop_redundant_phrases(weight_by_word, max_words)

    return [
        TopWords(up=select_words(positive_columns[output], output), down=select_words(negative_columns[output], output))
        for output in range(weights.shape[1])
    ]


def _get_word_by_column(ngrams: NgramOccurrences, columns: np.ndarray) -> dict[int, str]:
    """Return, for each of the sorted `columns`, the most frequent text among its first occurrences."""
    indices = np.flatnonzero(np.isin(ngrams.columns, columns))
    indices = indices[np.argsort(ngrams.columns[indices], kind="stable")]
    groups = np.split(indices, ngrams.columns[indices].searchsorted(columns[1:]))
    word_by_column = {}
    for column, group in zip(columns.tolist(), groups, strict=False):
        word_counts = Counter(ngrams.get_word(index).lower() for index in group[:_MAX_OCCURRENCES_PER_COLUMN])
        word_by_column[column] = word_counts.most_common(1)[0][0]
    return word_by_column


def _drop_redundant_phrases(weight_by_word: dict[str, float], max_words: int) -> list[tuple[str, float]]:
    """Drop phrases that do not outweigh each of their words. Return the first `max_words` others, by magnitude."""

    def outweighs_its_words(phrase: str) -> bool:
        words = set(re.findall(r"\w+", phrase)) - {phrase}
        return all(abs(weight_by_word.get(word, 0)) < 0.98 * abs(weight_by_word[phrase]) for word in words)

    pairs = [(word, weight) for word, weight in weight_by_word.items() if outweighs_its_words(word)]
    return sorted(pairs[:max_words], key=lambda pair: -abs(pair[1]))


def compute_word_contributions(
    tfidf: Tfidf, weights: np.ndarray, table: pa.Table, models: np.ndarray, outputs: np.ndarray, max_words: int
) -> list[list[WordContribution]]:
    """Return each row's `max_words` largest terms, by magnitude, in the text model's margin for the row's output."""
    matrix = tfidf.to_matrix(table)
    ngrams = NgramOccurrences.from_column(tfidf, table[tfidf.column])
    rows = np.repeat(np.arange(table.num_rows), np.diff(matrix.indptr))
    columns = matrix.indices[: len(rows)]
    terms = matrix.data[: len(rows)].astype(np.float64) * weights[models[rows], columns, outputs[rows]]
    rank_in_row = np.arange(len(rows)) - matrix.indptr[rows]
    top_entries = np.lexsort((-np.abs(terms), rows))[rank_in_row < max_words]
    top_rows = rows[top_entries]
    cells, first_occurrences = np.unique(ngrams.rows * matrix.width + ngrams.columns, return_index=True)
    occurrences = first_occurrences[cells.searchsorted(top_rows * matrix.width + columns[top_entries])]
    contributions: list[list[WordContribution]] = [[] for _ in range(table.num_rows)]
    for row, occurrence, term in zip(top_rows.tolist(), occurrences.tolist(), terms[top_entries].tolist(), strict=True):
        contributions[row].append({"word": ngrams.get_word(occurrence), "contribution": term})
    return contributions
