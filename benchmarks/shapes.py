"""Generated tables of unusual shapes. Words follow Zipf's law, and every kind of column affects the label."""

import numpy as np
import pandas as pd

VOCABULARY_SIZE = 30_000
# The first code point and the number of letters.
_ALPHABETS = {"latin": (0x61, 26), "cyrillic": (0x430, 32), "chinese": (0x4E00, 3000)}
# Only this many of a text's words affect the label.
_MAX_SIGNAL_WORDS = 30


def generate_vocabulary(random: np.random.Generator, script: str = "latin") -> np.ndarray:
    """Return `VOCABULARY_SIZE` words of random letters."""
    first_code_point, letter_count = _ALPHABETS[script]
    length_range = (1, 3) if script == "chinese" else (2, 9)
    words = []
    for _ in range(VOCABULARY_SIZE):
        letters = random.integers(letter_count, size=random.integers(*length_range))
        words.append("".join(map(chr, first_code_point + letters)))
    return np.array(words, object)


def sample_zipf(random: np.random.Generator, value_count: int, shape: int | tuple[int, ...]) -> np.ndarray:
    """Return indices below `value_count`, where index k has a probability about proportional to 1 / (k + 1)."""
    return (value_count ** random.random(shape)).astype(int) - 1


def generate_table(
    row_count: int,
    text_count: int = 1,
    word_count: int = 30,
    number_count: int = 5,
    class_count: int = 2,
    script: str = "latin",
) -> pd.DataFrame:
    """Return `row_id`, texts of `word_count` words, numbers, the category `shop`, the time `day`, and `label`."""
    random = np.random.default_rng(0)
    vocabulary = generate_vocabulary(random, script)
    separator = "" if script == "chinese" else " "
    effects = random.normal(size=(VOCABULARY_SIZE, class_count)).astype(np.float32)
    logits = np.zeros((row_count, class_count))
    columns = {"row_id": np.arange(row_count)}

    text_scale = np.sqrt(min(word_count, _MAX_SIGNAL_WORDS) * text_count)
    for index in range(text_count):
        word_ids = sample_zipf(random, VOCABULARY_SIZE, (row_count, word_count))
        columns[f"text{index}"] = [separator.join(vocabulary[row]) for row in word_ids]
        logits += effects[word_ids[:, :_MAX_SIGNAL_WORDS]].sum(axis=1) / text_scale

    numbers = random.normal(size=(row_count, number_count))
    shop_ids = random.integers(200, size=row_count)
    logits += np.sin(2 * numbers[:, :5]) @ random.normal(size=(5, class_count)) * np.sign(numbers[:, :1]) / 2
    logits += effects[shop_ids] / 2
    columns |= {f"number{index}": column.round(3) for index, column in enumerate(numbers.T)}
    columns["shop"] = [f"s{shop_id}" for shop_id in shop_ids]
    columns["day"] = np.arange(row_count) * 365 // row_count
    columns["label"] = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return pd.DataFrame(columns)
