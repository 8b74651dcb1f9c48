"""Each column's representation in training, and conversion of scoring input to that representation."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import date_numbers, values
from leaffold.core.data.category_matching import CategoryMatcher
from leaffold.core.data.literals import normalize_literals
from leaffold.core.data.unicode_forms import compose_column, fold_case
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable
from leaffold.errors import LeaffoldError

_MIN_YEAR = 1
_MAX_YEAR = 9999
# This fraction of the training dates is excluded at each end of their range, for placeholders such as 9999-12-31.
_OUTLIER_FRACTION = 0.01
# One Arrow cast cannot parse strings of more than one of these kinds: zoned times, other dates, booleans, the rest.
_STRING_KINDS = (r"^\s*\d{4}-\d\d-\d\d[T ].*\d(Z|[-+][\d:]+)\s*$", r"^\s*\d{4}-\d\d-\d\d", r"(?i)true|false", "")
_DATE_KIND_COUNT = 2


@serializable("normalizer")
@dataclass
class Normalizer:
    """`roles` has every column of the training table, features or not.

    `date_years` has the first and last year of each column that held dates. `number_encodings` has each column that
    held numbers, with its key in `date_numbers.ENCODINGS` if those could be dates. `csv_conventions` has "point",
    "comma", "day" or "month" for the columns of a CSV file.
    """

    roles: dict[str, str]
    time_column: str | None
    boolean_columns: list[str]
    date_years: dict[str, list[int]]
    number_encodings: dict[str, str | None]
    csv_conventions: dict[str, str] = field(default_factory=dict)

    def match_columns(self, columns: Iterable[str], expected_names: Iterable[str]) -> list[str]:
        """Return, for each expected name, the matching entry of `columns`, or the name itself if none matches."""
        available = dict.fromkeys(columns)
        expected_names = list(expected_names)
        if all(name in available for name in expected_names):
            return expected_names
        training_counts = Counter(map(fold_case, self.roles))
        columns_by_key: dict[str, list[str]] = {}
        for column in available:
            columns_by_key.setdefault(fold_case(column), []).append(column)

        def match_column(name: str) -> str:
            key = fold_case(name)
            if name in available or training_counts[key] > 1:
                return name
            matches = columns_by_key.get(key, [name])
            if len(matches) > 1:
                raise LeaffoldError(
                    f"The columns {' and '.join(map(repr, matches))} each match the model's column {name!r}. "
                    f"Rename one to {name!r}."
                )
            return matches[0]

        return [match_column(name) for name in expected_names]

    def normalize_table(self, table: pa.Table, matchers: Mapping[str, CategoryMatcher]) -> pa.Table:
        """Return `table` with its values in their training representation. This is idempotent."""
        names = table.column_names
        originals = table.columns
        columns = [self._normalize_column(*pair, matchers) for pair in zip(names, originals, strict=True)]
        if all(new is old for new, old in zip(columns, originals, strict=True)):
            return table
        return pa.table(columns, names)

    def _normalize_column(
        self, name: str, column: values.Column, matchers: Mapping[str, CategoryMatcher]
    ) -> values.Column:
        if name in self.date_years:
            column = self._normalize_dates(name, column)
        elif name in self.number_encodings:
            column = self._normalize_numbers(name, column)
        if name in matchers:
            return matchers[name].match_column(column)
        return _normalize_strings(column, self.roles.get(name))

    def _normalize_dates(self, name: str, column: values.Column) -> values.Column:
        if values.is_date(column.type):
            return column
        numbers, is_date = _parse_cells(column, name)
        is_number = ~is_date & ~np.isnan(numbers)
        if is_number.any():
            first_year, last_year = self.date_years[name]
            numbers[is_number] = date_numbers.decode_dates(numbers[is_number], first_year, last_year, name)
        microseconds = np.round(np.nan_to_num(numbers) * 1e6).astype(np.int64)
        return pa.array(microseconds, pa.timestamp("us"), mask=np.isnan(numbers))

    def _normalize_numbers(self, name: str, column: values.Column) -> values.Column:
        encoding = self.number_encodings[name]
        is_encoded_time = encoding is not None and name == self.time_column
        if not is_encoded_time and _has_only_numbers(column):
            return column
        numbers, is_date = _parse_cells(column, name)
        if encoding and is_encoded_time:
            numbers[~is_date] = date_numbers.convert_to_encoding(numbers[~is_date], encoding)
        if is_date.any():
            if encoding is None:
                raise LeaffoldError(
                    f"Column {name!r} holds dates, but in training it held numbers that are not a known encoding of "
                    "dates. Convert the column to the same kind of number."
                )
            numbers[is_date] = date_numbers.ENCODINGS[encoding].encode(numbers[is_date])
        return pa.array(numbers, from_pandas=True)


def normalize_training_table(table: pa.Table, roles: Mapping[str, str]) -> pa.Table:
    """Normalize a training table's texts, categories and groups as scoring does. The schema does not change."""
    for index, name in enumerate(table.column_names):
        column = table.column(index)
        normalized = _normalize_strings(column, roles.get(name))
        if normalized is not column:
            table = table.set_column(index, table.field(index), normalized)
    return table


def _normalize_strings(column: values.Column, role: str | None) -> values.Column:
    if role == "text":
        return normalize_literals(compose_column(column))
    return compose_column(column) if role in ("categorical", "group") else column


def fit_normalizer(
    table: pa.Table, roles: Mapping[str, str], time_column: str | None, communicator: Communicator
) -> Normalizer:
    """Record the dtypes and date ranges of the training columns. This is a collective call."""
    date_years: dict[str, list[int]] = {}
    number_encodings: dict[str, str | None] = {}
    names = [name for name, role in roles.items() if role in ("numeric", "date") or name == time_column]
    if names:
        local_summaries = np.array([_summarize_column(table[name], name) for name in names])
        summaries = np.stack(communicator.allgather(local_summaries))
        date_counts = summaries[..., 0].sum(axis=0)
        minima = summaries[..., 1].min(axis=0)
        maxima = summaries[..., 2].max(axis=0)
        for name, date_count, minimum, maximum in zip(names, date_counts, minima, maxima, strict=True):
            if date_count:
                date_years[name] = _allreduce_year_range(values.to_float64(table[name], name), communicator)
            elif minimum <= maximum:
                number_encodings[name] = date_numbers.find_encoding(minimum, maximum)
    boolean_columns = [field.name for field in table.schema if pa.types.is_boolean(field.type)]
    return Normalizer(dict(roles), time_column, boolean_columns, date_years, number_encodings)


def _summarize_column(column: values.Column, name: str) -> tuple[float, float, float]:
    """Return the count of dates, the minimum and the maximum."""
    numbers, is_date = _parse_cells(column, name)
    return is_date.sum(), np.fmin.reduce(numbers, initial=np.inf), np.fmax.reduce(numbers, initial=-np.inf)


def _allreduce_year_range(seconds: np.ndarray, communicator: Communicator) -> list[int]:
    years = date_numbers.to_years(seconds[~np.isnan(seconds)]).clip(_MIN_YEAR, _MAX_YEAR).astype(np.int64)
    cumulative = communicator.allreduce_sum(np.bincount(years, minlength=_MAX_YEAR + 1)).cumsum()
    levels = np.array([_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
    return np.searchsorted(cumulative, cumulative[-1] * levels).tolist()


def _has_only_numbers(column: values.Column) -> bool:
    """Return whether `column` has no dates, and no strings that `values.to_float64` could not parse together."""
    dtype = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if not values.is_string(dtype):
        return not values.is_date(dtype)
    try:
        return not values.is_date(values.parse_strings(values.to_contiguous_array(column)).type)
    except pa.ArrowInvalid:
        return False


def _parse_cells(column: values.Column, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `values.to_float64`, for strings of mixed kinds too, and a mask of the cells that are dates."""
    cells = values.to_contiguous_array(column)
    if values.is_string(cells.type):
        try:
            cells = values.parse_strings(cells)
        except pa.ArrowInvalid:
            return _parse_mixed_strings(cells, name)
    numbers = values.to_float64(cells, name)
    return numbers, ~np.isnan(numbers) & values.is_date(cells.type)


def _parse_mixed_strings(strings: pa.Array, name: str) -> tuple[np.ndarray, np.ndarray]:
    matches = [pc.match_substring_regex(strings.fill_null(""), pattern) for pattern in _STRING_KINDS]
    kinds = np.argmax([match.to_numpy(zero_copy_only=False) for match in matches], axis=0)
    numbers = np.empty(len(strings))
    for kind in np.unique(kinds):
        numbers[kinds == kind] = values.to_float64(strings.filter(kinds == kind), name)
    return numbers, kinds < _DATE_KIND_COUNT
