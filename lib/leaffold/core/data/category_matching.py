"""Matching a value to a training category that has another case, width or dtype."""

import unicodedata
from collections.abc import Callable
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data import values
from leaffold.core.data.literals import normalize_literal
from leaffold.core.data.unicode_forms import fold_case, fold_width

_BOOLEANS = {"true": "1", "false": "0"}


def fold_dtype(text: str) -> str:
    """`fold_case`, with one canonical form for each number, boolean and ISO date: "01.0" and "TRUE" both give "1"."""
    text = normalize_literal(fold_case(text))
    return _BOOLEANS.get(text, text)


class CategoryMatcher:
    """Maps values to the training categories of one column.

    An exact match has priority. After it, the strictest key that any category shares with the value decides.
    """

    def __init__(self, categories: list[str], is_boolean: bool):
        self.categories = frozenset(categories)
        self.is_boolean = is_boolean

    def match_value(self, name: str | None) -> str | None:
        """Return the category for `name`; or `name` in NFC, if it matches no category or several."""
        if name is None or name in self.categories:
            return name
        name = unicodedata.normalize("NFC", name)
        if name in self.categories:
            return name
        for get_key, categories_by_key in self._indexes:
            if matches := categories_by_key.get(get_key(name)):
                return matches[0] if len(matches) == 1 else name
        return name

    def match_column(self, column: values.Column) -> values.Column:
        """Apply `match_value` to every row. `column` itself is returned if no value changes."""
        names, indices = values.factorize(column)
        matches = [self.match_value(name) for name in names]
        if matches == names:
            return column
        # An external CatBoost model distinguishes True from "true" from "True", so the next two cases preserve them.
        if self.is_boolean:
            return pa.array([{"true": True, "false": False}.get(match or "") for match in matches]).take(indices)
        matched = pa.array(matches, pa.large_string()).take(indices)
        original = values.to_contiguous_array(column)
        if not values.is_string(original.type):
            return matched
        is_changed = pa.array([match != name for match, name in zip(matches, names, strict=True)])
        return pc.if_else(is_changed.take(indices), matched, original)

    @cached_property
    def _indexes(self) -> list[tuple[Callable[[str], str], dict[str, list[str]]]]:
        return [(get_key, self._group_categories(get_key)) for get_key in (fold_width, fold_case, fold_dtype)]

    def _group_categories(self, get_key: Callable[[str], str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for category in self.categories:
            groups.setdefault(get_key(category), []).append(category)
        return groups
