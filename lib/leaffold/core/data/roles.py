"""Inference of a column's role from a sample, for columns that the config does not name."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import values
from leaffold.errors import LeaffoldError

# These patterns match a name as lower-case words: "userId" and "USER-ID" are both "user id".
_ENTITIES = "user|customer|client|patient|subject|author|session|account|member|student|household|speaker|group"
_ID_NAME = re.compile(
    rf"\b(id|uid|uuid|guid|key|({_ENTITIES}|row|item|product|order)id)$|^id\b"
    r"|^(index|idx|level 0|index level \d+|unnamed \d+|c0|)$"
)
_SERIAL_NAME = re.compile(r"\b(no|nr|number|serial)$")
_CODE_NAME = re.compile(r"\b(code|zip|zipcode|postcode|sku|fips)$")
_ENTITY_NAME = re.compile(rf"\b({_ENTITIES}) ?(name|no|number)?$")

# Spark and Arrow must interpret these patterns identically.
_MISSING = "|".join(map(re.escape, filter(None, values.MISSING_NUMBERS)))
_VALUE_OR_MISSING = rf"(?i)^ *({{}}|{_MISSING})? *$"
_NUMBER = _VALUE_OR_MISSING.format(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+)?")
_BOOLEAN = _VALUE_OR_MISSING.format("true|false")
_DATE = _VALUE_OR_MISSING.format(
    r"[1-9]\d{3}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])([T ]\d\d:\d\d[\d:.]*(Z|[-+][\d:]+)?)?"
)
# The approximate word length in scripts without spaces.
_CHARACTERS_PER_WORD = {r"[\p{Han}\p{Hiragana}]": 2, r"[\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]": 5}
# In fewer rows, any column may have no repeats by chance.
_MIN_ROWS_FOR_UNIQUENESS = 20
# Strings of digits with at most this many distinct values are categories.
_MAX_NUMERIC_CATEGORIES = 20
_MIN_COUNTER_VALUES = 200


@dataclass(frozen=True)
class InferredRole:
    """A role, and for an ignored column the reason.

    A sample can miss a rare value. If `fallback_role` is set, it replaces `role` unless all of the table's values match
    `pattern` or, without a pattern, are equal.
    """

    role: str
    reason: str | None = None
    fallback_role: str | None = None
    pattern: str | None = None


@dataclass(frozen=True)
class ColumnSample:
    """A column's values in a sample of the table.

    Attributes:
        is_first_occurrence: A mask of the rows that do not duplicate an earlier row.
        estimated_row_count: The approximate number of such rows in the whole table.
    """

    column: values.Column
    is_first_occurrence: np.ndarray
    estimated_row_count: float


def is_entity_name(name: str) -> bool:
    """Return whether a column's name indicates an identifier, such as of a user or a session."""
    return bool(_ID_NAME.search(_to_words(name)) or _ENTITY_NAME.search(_to_words(name)))


def is_class_name(name: str) -> bool:
    """Return whether a column's name indicates that its integers are class codes."""
    return bool(re.search(r"\b(id|code|class|category)$", _to_words(name)))


def infer_role(name: str, sample: ColumnSample) -> InferredRole:
    """Return the role of a column of numbers, strings, booleans or times."""
    column = values.to_contiguous_array(sample.column)
    name = _to_words(name)
    categories, indices = values.factorize(column)
    is_present = np.array([category is not None for category in categories], bool)[indices]
    distinct_count = len(set(categories) - {None})
    present_values = column.filter(is_present)
    is_unique = _is_unique(distinct_count, int((is_present & sample.is_first_occurrence).sum()), sample)
    if values.is_date(column.type):
        inferred = InferredRole("date")
    elif not distinct_count:
        inferred = InferredRole("categorical" if values.is_string(column.type) else "numeric")
    elif values.is_string(column.type):
        inferred = _infer_parsed_string_role(name, present_values, distinct_count, is_unique)
    elif pa.types.is_boolean(column.type) or pa.types.is_duration(column.type):
        inferred = InferredRole("numeric")
    else:
        numbers = values.to_float64(present_values, name)
        row_count = sample.estimated_row_count * is_present.mean()
        inferred = InferredRole(_infer_number_role(name, numbers, distinct_count, is_unique, row_count))
    if len(set(categories)) > 1:
        return inferred
    reason = "it has one value" if distinct_count else "it is empty"
    return InferredRole("ignore", reason, fallback_role=inferred.fallback_role or inferred.role)


def _to_words(name: str) -> str:
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced_name.lower()))


def _is_unique(distinct_count: int, value_count: int, sample: ColumnSample) -> bool:
    """A small sample of a large table contains few of its repeats, so the threshold falls with the sampled fraction."""
    repeat_count = value_count - distinct_count
    if repeat_count > 0.05 * value_count:
        return False
    sampled_fraction = sample.is_first_occurrence.sum() / sample.estimated_row_count
    return bool(repeat_count < _MIN_ROWS_FOR_UNIQUENESS or repeat_count < 0.5 * value_count * sampled_fraction)


def _infer_number_role(name: str, numbers: np.ndarray, distinct_count: int, is_unique: bool, row_count: float) -> str:
    if (numbers != np.round(numbers)).any():
        return "numeric"
    if _ID_NAME.search(name):
        return "id" if is_unique else "categorical"
    if _CODE_NAME.search(name):
        return "categorical"
    # Measurements would repeat by chance within so narrow a range; a counter does not. In a range with fewer values
    # than the table has rows they must repeat, though a small sample may not show it.
    spans_row_count = 0.85 * row_count <= np.ptp(numbers) <= 1.15 * row_count
    is_row_counter = spans_row_count and distinct_count >= max(_MIN_COUNTER_VALUES, 0.99 * len(numbers))
    is_serial_number = _SERIAL_NAME.search(name) and distinct_count >= _MIN_COUNTER_VALUES
    return "id" if is_unique and (is_row_counter or is_serial_number) else "numeric"


def _infer_parsed_string_role(name: str, strings: pa.Array, distinct_count: int, is_unique: bool) -> InferredRole:
    """Return a numeric or date role if all `strings` parse as such, and otherwise `_infer_string_role`."""
    role = _infer_string_role(name, strings, distinct_count, is_unique)
    if _ID_NAME.search(name) or _CODE_NAME.search(name) or (is_unique and _SERIAL_NAME.search(name)):
        return InferredRole(role)
    for parsed_role, pattern in (("numeric", _BOOLEAN), ("date", _DATE), ("numeric", _NUMBER)):
        if pattern == _NUMBER and distinct_count <= _MAX_NUMERIC_CATEGORIES:
            continue
        if _compute_match_fraction(strings, pattern) == 1 and _has_numbers(strings):
            return InferredRole(parsed_role, fallback_role="categorical" if role == "id" else role, pattern=pattern)
    return InferredRole(role)


def _infer_string_role(name: str, strings: pa.Array, distinct_count: int, is_unique: bool) -> str:
    mean_words = _count_words(strings).mean()
    distinct_fraction = distinct_count / len(strings)
    if _ID_NAME.search(name) and mean_words < 2:
        return "id" if is_unique else "categorical"
    if _CODE_NAME.search(name) and mean_words < 2.5:
        return "categorical"
    if mean_words >= 5 or (mean_words >= 2.5 and (distinct_fraction > 0.5 or distinct_count > 100)):
        return "text"
    if distinct_fraction <= 0.5 or len(strings) < _MIN_ROWS_FOR_UNIQUENESS:
        return "text" if mean_words >= 1.5 and distinct_fraction > 0.2 and distinct_count > 100 else "categorical"
    if _compute_match_fraction(strings, r"^[\w-]+$") == 1:
        if _compute_match_fraction(strings, r"\d") > 0.6:
            return "id" if is_unique else "categorical"
        if distinct_fraction < 0.9:
            return "categorical"
    # Names, addresses and links rarely repeat, but their parts do.
    return "text"


def _count_words(strings: pa.Array) -> np.ndarray:
    spaced_counts = pc.count_substring_regex(strings, r"\S+").to_numpy()
    unspaced_counts = sum(
        pc.count_substring_regex(strings, script).to_numpy() / word_length
        for script, word_length in _CHARACTERS_PER_WORD.items()
    )
    return np.maximum(spaced_counts, unspaced_counts)


def _compute_match_fraction(strings: pa.Array, pattern: str) -> float:
    return pc.sum(pc.match_substring_regex(strings, pattern)).as_py() / len(strings)


def _has_numbers(strings: pa.Array) -> bool:
    try:
        return not np.isnan(values.to_float64(strings, "")).all()
    except LeaffoldError:
        return False
