"""Infers the type of each CSV column from all of its cells.

A convention is the first word of a format's name. "point" and "comma" are decimal marks, and "day" and "month" are
date orders. A value such as 1,234 or 01/02/2024 is ambiguous: it matches the formats of two opposite conventions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.csv.value_formats import VALUE_FORMATS, trim_and_mask_missing

_OPPOSITE_CONVENTIONS = {"point": "comma", "comma": "point", "day": "month", "month": "day"}
# The convention of numbers that have no decimal or thousands mark.
_ANY_CONVENTION = "any"
_MAX_EXAMPLE_CHARACTERS = 60


@dataclass
class TypeCandidates:
    """The state of type inference for one column. `merge` combines the states of partitions, in any order.

    Attributes:
        format_names: The keys of `VALUE_FORMATS` that every cell so far matches, in order of preference.
        example: One of the cells: one with a point if there is any, or else one with a comma. Empty if none was seen.
    """

    format_names: list[str]
    example: str = ""

    @classmethod
    def create(cls, *, is_raw: bool) -> "TypeCandidates":
        """Return the initial state. A raw column may only become a long, which converts back to the same string."""
        return cls(["long"] if is_raw else list(VALUE_FORMATS))

    def update(self, cells: pa.Array, *, is_raw: bool) -> None:
        if not self.format_names:
            return
        if not is_raw:
            cells = trim_and_mask_missing(cells)
        cells = cells.drop_null()
        if is_raw and pc.index(cells, "-0").as_py() >= 0:  # As a long, it would lose its sign.
            self.format_names = []
        if len(cells):
            format_names = [name for name in self.format_names if VALUE_FORMATS[name].matches_all(cells)]
            example = _choose_example(cells) if format_names else cells[0].as_py()
            self.merge(TypeCandidates(format_names, example[:_MAX_EXAMPLE_CHARACTERS]))

    def merge(self, other: "TypeCandidates") -> None:
        self.format_names = [name for name in self.format_names if name in other.format_names]
        self.example = max(self.example, other.example, key=lambda cell: ("." in cell, "," in cell, cell))

    def get_formats_by_convention(self) -> dict[str, str]:
        """Return the preferred format under each convention that gives different values. Empty for a string column."""
        if not self.example or not self.format_names or self.format_names[0] == "digits":
            return {}
        preferred = self.format_names[0]
        has_mark = "." in self.example or "," in self.example
        if preferred == "long" or (preferred == "point" and not has_mark):
            return {_ANY_CONVENTION: preferred}
        return {_get_convention(name): name for name in reversed(self.format_names)}


def choose_formats(
    candidates: dict[str, TypeCandidates],
    options: ReadConfig,
    delimiter: str,
    used_columns: Collection[str] | None = None,
    saved_conventions: Mapping[str, str] | None = None,
) -> dict[str, str | None]:
    """Return each column's format name, or None for a string column. Unambiguous columns resolve the ambiguous ones.

    A column keeps its entry in `saved_conventions` unless `options` rule that out, or the values of a column with the
    same entry do. An unresolved column is an error if `used_columns` is None or lists it.
    """
    saved = saved_conventions or {}
    excluded = {_OPPOSITE_CONVENTIONS[convention] for convention in _get_explicit_conventions(options)}
    formats_by_column = {
        name: {key: value for key, value in column.get_formats_by_convention().items() if key not in excluded}
        for name, column in candidates.items()
    }
    unambiguous = {name: next(iter(formats)) for name, formats in formats_by_column.items() if len(formats) == 1}
    observed = set(unambiguous.values())
    contradicted = {value for name, value in saved.items() if unambiguous.get(name) == _OPPOSITE_CONVENTIONS[value]}
    valid_saved = {name: value for name, value in saved.items() if value not in contradicted | excluded}
    format_names: dict[str, str | None] = {}
    for name, formats in formats_by_column.items():
        column = candidates[name]
        convention = valid_saved.get(name)
        if not formats and column.example and convention in column.format_names and name in (used_columns or ()):
            format_names[name] = convention  # "1 234" alone looks like a code, but the column held numbers in training.
            continue
        if convention not in formats:
            convention = _resolve_convention(column.example, set(formats), observed, delimiter)
        if formats and not convention and (used_columns is None or name in used_columns):
            raise _create_ambiguity_error(name, column.example, set(formats))
        format_names[name] = formats[convention] if convention else None
    return format_names


def get_conventions(
    candidates: dict[str, TypeCandidates], format_names: dict[str, str | None], options: ReadConfig
) -> dict[str, str]:
    """Return the convention of each column of numbers or dates.

    A column that shows none, such as one of integers or of ISO dates, gets that of the table if there is only one.
    """
    conventions = {
        name: _get_convention(format_name)
        for name, format_name in format_names.items()
        if format_name
        and _get_convention(format_name) in _OPPOSITE_CONVENTIONS
        and _ANY_CONVENTION not in candidates[name].get_formats_by_convention()
    }
    table_conventions = {*conventions.values(), *_get_explicit_conventions(options)}
    for name, format_name in format_names.items():
        if format_name in (None, "boolean") or name in conventions or candidates[name].format_names == ["long"]:
            continue
        applicable = {"point", "comma"} if format_name in ("long", "point") else {"day", "month"}
        applicable &= table_conventions
        if len(applicable) == 1:
            conventions[name] = applicable.pop()
    return conventions


def _choose_example(cells: pa.Array) -> str:
    for mark in ".,":
        if len(cells_with_mark := cells.filter(pc.match_substring(cells, mark))):
            return cells_with_mark[0].as_py()
    return cells[0].as_py()


def _get_convention(format_name: str) -> str:
    return format_name.split()[0]


def _get_explicit_conventions(options: ReadConfig) -> list[str]:
    date_order = {True: "day", False: "month", None: None}[options.day_first]
    return [convention for convention in (options.decimal, date_order) if convention]


def _resolve_convention(example: str, possible: set[str], observed: set[str], delimiter: str) -> str | None:
    """Choose among a column's `possible` conventions, given those `observed` in unambiguous columns."""
    remaining = possible if len(possible) == 1 else possible & observed
    if possible == {"point", "comma"} and "." in example:
        if delimiter != ";" and "comma" not in observed:
            remaining = {"point"}  # Only exports that use semicolons or decimal commas group thousands with a point.
        elif delimiter == ",":
            remaining = possible  # A quoted "1,2" in another column may be a list, so it is no evidence.
    return next(iter(remaining)) if len(remaining) == 1 else None


def _create_ambiguity_error(name: str, example: str, possible: set[str]) -> LeaffoldError:
    if "point" in possible:
        remedy = "a decimal or thousands. Name the decimal mark: --set read.decimal=point or read.decimal=comma"
    else:
        remedy = "day first or month first. Name the order: --set read.day_first=true or read.day_first=false"
    return LeaffoldError(f"Column {name!r} has values such as {example!r}, which could be {remedy}.")
