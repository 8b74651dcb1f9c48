"""The tokenizer's lookup table: each character's folded code point and kind.

The table is saved with a model, so a later Python's Unicode data cannot change its tokens.
"""

import functools
import unicodedata

import numpy as np

# An entry is (folded code point << 2) | kind. Code points past the table are rare Han characters, or unassigned.
SPACE, LETTER, STANDALONE, PUNCTUATION = range(4)
TABLE_SIZE = 0x20000

# Scripts without spaces between words, and Hangul, whose words run together. Each character is a token.
_STANDALONE_RANGES = [
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3005, 0x31FF),  # kana, Bopomofo
    (0x3400, 0xA4CF),  # Han, Yi
    (0xAC00, 0xD7AF),  # Hangul syllables
    (0xF900, 0xFAFF),  # compatibility Han
]
# Typographic quotes, and the dotted capital I, whose case folding has two characters.
_EXTRA_FOLDS = {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x130: "i"}


@functools.cache
def build_char_table() -> np.ndarray:
    """Return the uint32 entry of each code point below `TABLE_SIZE`."""
    code_points = np.arange(TABLE_SIZE, dtype=np.uint32)
    characters = [chr(code_point) for code_point in range(TABLE_SIZE)]
    category = np.array([unicodedata.category(character)[0] for character in characters])
    for code_point, character in enumerate(characters):
        folded = unicodedata.normalize("NFKC", character).casefold()
        if len(folded) == 1:
            code_points[code_point] = ord(folded)
    for code_point, folded in _EXTRA_FOLDS.items():
        code_points[code_point] = ord(folded)
    is_letter = np.isin(category, ["L", "M", "N"])
    is_punctuation = np.isin(category, ["P", "S"])
    kind = np.select([is_letter, is_punctuation], [LETTER, PUNCTUATION], SPACE)
    for first, last in _STANDALONE_RANGES:
        kind[(kind == LETTER) & (code_points >= first) & (code_points <= last)] = STANDALONE
    kind[0xFE00:0xFE10] = SPACE  # Variation selectors only restyle an emoji.
    return code_points << 2 | kind.astype(np.uint32)
