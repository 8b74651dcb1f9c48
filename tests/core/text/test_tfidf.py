import re

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from leaffold.core.runtime.communicator import Communicator
from leaffold.core.text import tfidf
from leaffold.core.text.char_table import build_char_table
from leaffold.core.text.tfidf import Tokenizer, fit_tfidf

WORDS = ["Tea", "tea", "CAFÉ", "café", "naïve", "Привет", "мир", "λόγου", "مرحبا", "42", "a", "x9"]


def fit_vectors(texts, *, characters=0, keep_punctuation=False, ngrams=(1, 2), sublinear=False, min_df=1):
    tokenizer = Tokenizer(build_char_table(), characters, keep_punctuation, *ngrams, 24)
    table = pa.table({"text": pa.array(texts, pa.string())})
    fitted, matrix = fit_tfidf(
        table, "text", tokenizer, Communicator(), sublinear=sublinear, min_df=min_df, max_terms=10**6
    )
    return fitted, matrix.to_scipy()


def make_documents(seed):
    rng = np.random.default_rng(seed)
    gaps = [" ", "  ", ", ", "\n", " - ", "! "]
    return ["".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(rng.integers(30))) for _ in range(60)]


def assert_same_geometry(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose((actual @ actual.T).toarray(), (expected @ expected.T).toarray(), atol=1e-5)


@pytest.mark.parametrize(("seed", "sublinear", "min_df"), [(0, False, 1), (1, True, 2), (2, True, 8)])
def test_word_vectors_match_scikit_learn(seed, sublinear, min_df):
    texts = make_documents(seed)
    oracle = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), sublinear_tf=sublinear, min_df=min_df)
    assert_same_geometry(fit_vectors(texts, sublinear=sublinear, min_df=min_df)[1], oracle.fit_transform(texts))


def test_character_vectors_match_scikit_learn():
    texts = make_documents(3)[:15]
    padded = [re.sub(r"\s+", " ", f" {text} ") for text in texts]
    oracle = TfidfVectorizer(analyzer="char", ngram_range=(3, 4))
    assert_same_geometry(fit_vectors(texts, characters=10_000, ngrams=(3, 4))[1], oracle.fit_transform(padded))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("质量很好", 4),
        ("とても良い", 5),
        ("อร่อย", 4),
        ("좋아요", 3),
        ("新iPhone很贵", 4),
        ("𠮷野家", 3),
        ("बहुत अच्छा", 2),
    ],
)
def test_unspaced_scripts_have_a_token_per_character(text, tokens):
    assert fit_vectors([text], ngrams=(1, 1))[1].nnz == tokens


def test_case_and_width_make_no_difference():
    matrix = fit_vectors(["Grüße ＡＢＣ１ ΟΔΟΣ it’s", "grüße abc1 οδος it's"], keep_punctuation=True)[1].toarray()
    np.testing.assert_array_equal(matrix[0], matrix[1])


def test_punctuation_and_emoji_are_tokens_only_when_asked():
    assert [
        fit_vectors(["why? 😀"], keep_punctuation=keep_punctuation, ngrams=(1, 1))[1].nnz
        for keep_punctuation in (False, True)
    ] == [1, 3]


@pytest.mark.parametrize("texts", [[None, None], ["", " ", "..."], []])
def test_texts_without_terms_keep_their_rows(texts):
    assert fit_vectors(texts)[1].shape == (len(texts), 0)


def test_a_row_does_not_depend_on_its_batch(monkeypatch):
    texts = [*make_documents(4), None, "tea " * 50_000]
    fitted, full_matrix = fit_vectors(texts)
    table = pa.table({"text": pa.chunked_array([texts[:7], texts[7:]])})
    monkeypatch.setattr(tfidf, "_CHUNK_BYTES", 100)
    assert (fitted.to_matrix(table).to_scipy() != full_matrix).nnz == 0
    assert (fitted.to_matrix(table.slice(9, 3)).to_scipy() != full_matrix[9:12]).nnz == 0
