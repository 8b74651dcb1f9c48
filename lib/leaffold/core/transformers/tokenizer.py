"""Tokenization, and batching of token ids by length."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.literals import normalize_literal
from leaffold.core.serialization import EmbeddedFile, serializable
from leaffold.core.transformers.libraries import LazyLoader, import_library

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

# Texts are truncated before tokenization, so that its cost is bounded by `max_length` and not by the text's length.
_MAX_CHARACTERS_PER_TOKEN = 32


@serializable("language_tokens", stored_names={"max_length": "most"})
@dataclass
class TransformerTokenizer(LazyLoader):
    """A Hugging Face tokenizer with the model's preprocessing.

    Attributes:
        tokenizer: The tokenizer.json file.
        prefix: The prompt that is prepended to every text.
        lower_case: Whether the text and the prefix are lower-cased.
        max_length: The maximum token count, including the prefix and the special tokens.
        normalizes_text: Whether equal values, such as "00501" and "501", are given one canonical form.
    """

    tokenizer: EmbeddedFile
    prefix: str
    lower_case: bool
    max_length: int
    normalizes_text: bool = False

    @property
    def max_characters(self) -> int:
        return self.max_length * _MAX_CHARACTERS_PER_TOKEN

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the int64 token ids of each text."""
        # A tokenizer without special tokens returns no ids for an empty text, and a network needs at least one.
        return [np.array(self._encode_text(text).ids or [0], np.int64) for text in texts]

    def is_truncated(self, text: str) -> bool:
        return len(text) > self.max_characters or bool(self._encode_text(text).overflowing)

    def count_prefix_tokens(self) -> int:
        """Return the number of tokens before the text's first one, special tokens included. 0 without a prefix."""
        if not self.prefix:
            return 0
        encoding = self._encode_text("")
        ends_with_special_token = encoding.special_tokens_mask[-1]
        return len(encoding.ids) - 1 if ends_with_special_token else len(encoding.ids)

    def _encode_text(self, text: str) -> "Encoding":
        if self.normalizes_text:
            text = normalize_literal(unicodedata.normalize("NFC", text))
        # Files with CRLF and LF line endings must give the same tokens.
        text = self.prefix + text.replace("\r", "")[: self.max_characters]
        return self._backend.encode(text.lower() if self.lower_case else text)

    @cached_property
    def _backend(self) -> "Tokenizer":
        backend = import_library("tokenizers").Tokenizer.from_buffer(self.tokenizer.content)
        backend.no_padding()
        backend.enable_truncation(self.max_length)
        return backend


@dataclass
class TokenBatch:
    """The input of one forward pass.

    Attributes:
        text_indices: The index of each row among the texts that were batched.
        ids: [texts, tokens] token ids, padded on the right.
        lengths: Each row's token count without padding.
    """

    text_indices: np.ndarray
    ids: np.ndarray
    lengths: np.ndarray

    @property
    def mask(self) -> np.ndarray:
        """[texts, tokens], False for padding."""
        return np.arange(self.ids.shape[1]) < self.lengths[:, None]


def make_batches(token_ids: Sequence[np.ndarray], max_tokens: int, max_padding: float = 0) -> Iterator[TokenBatch]:
    """Yield batches in descending order of length.

    A batch has at most `max_tokens` tokens, unless it is a single text. At most the fraction `max_padding` of any row
    is padding.
    """
    lengths = np.array([len(ids) for ids in token_ids], np.int64)
    order = np.argsort(-lengths, kind="stable")
    start = 0
    while start < len(order):
        max_length = lengths[order[start]]
        candidates = order[start : start + max(1, max_tokens // max_length)]
        text_indices = candidates[lengths[candidates] >= max_length * (1 - max_padding)]
        padded_ids = np.zeros((len(text_indices), max_length), np.int64)
        for row, text_index in zip(padded_ids, text_indices, strict=True):
            row[: lengths[text_index]] = token_ids[text_index]
        yield TokenBatch(text_indices, padded_ids, lengths[text_indices])
        start += len(text_indices)
