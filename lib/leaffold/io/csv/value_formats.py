"""The ways in which a CSV cell can represent a number, a boolean or a date."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from leaffold.core.data.values import MISSING_NUMBERS

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


@dataclass(frozen=True)
class ValueFormat:
    """`pattern` matches a cell, and `normalize` rewrites such cells to the syntax that Arrow casts to `dtype`."""

    dtype: pa.DataType
    pattern: str
    normalize: Callable[[pa.Array], pa.Array] = lambda cells: cells

    def convert(self, cells: pa.Array) -> pa.Array:
        return self.normalize(cells).cast(self.dtype)

    def matches_all(self, cells: pa.Array) -> bool:
        # One cell rules out most formats, and Arrow compiles the pattern again at every call.
        if not re.fullmatch(self.pattern, cells[0].as_py()):
            return False
        if not pc.all(pc.match_substring_regex(cells, f"^(?:{self.pattern})$")).as_py():
            return False
        try:
            self.convert(cells)
        except pa.ArrowInvalid:
            return False
        return True


def _create_decimal_format(decimal_mark: str, thousands_mark: str) -> ValueFormat:
    separators = f"[{thousands_mark} '’\u00a0\u202f]"
    integer_part = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}({separators}\d{{3}})+)"

    def normalize(cells: pa.Array) -> pa.Array:
        cells = pc.replace_substring_regex(cells, separators, "")
        return pc.replace_substring(pc.replace_substring(cells, decimal_mark, "."), "−", "-")

    pattern = rf"[-+−]?(({integer_part}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))"
    return ValueFormat(pa.float64(), pattern, normalize)


def _to_iso(date_template: str, cells: pa.Array) -> pa.Array:
    """Rewrite dates to ISO 8601. `date_template` orders a date's three numbers as year, month and day."""
    for pattern, replacement in [
        (r"^(\d+)[-./](\d+)[-./](\d+)", date_template),
        (r"^(\d+)-0?(\d\d)-0?(\d\d)", r"\1-\2-\3"),
        (r" (\d):", r" 0\1:"),
        (r"(\.\d{6})\d+", r"\1"),
        (r" UTC$", "Z"),
    ]:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _named_month_to_iso(cells: pa.Array) -> pa.Array:
    for number, month in enumerate(_MONTHS, 1):
        name = f"(?i:{month}[a-z]*)"
        cells = pc.replace_substring_regex(cells, rf"^(?:(\d+)[- ]{name}[- ]|{name} (\d+),? )", rf"\1\2/{number}/")
    return _to_iso(r"\3-0\2-0\1", cells)


def _create_date_formats(order: str, pattern: str, normalize: Callable[[pa.Array], pa.Array]) -> dict[str, ValueFormat]:
    time = r"[T ]\d\d?:\d\d(:\d\d(\.\d+)?)?"
    return {
        f"{order} date": ValueFormat(pa.date32(), pattern, normalize),
        f"{order} time": ValueFormat(pa.timestamp("us"), f"{pattern}({time})?", normalize),
        f"{order} instant": ValueFormat(
            pa.timestamp("us", "UTC"), rf"{pattern}{time}(Z| UTC|[-+]\d\d(:?\d\d)?)", normalize
        ),
    }


# By name, in order of preference.
VALUE_FORMATS = {
    "long": ValueFormat(pa.int64(), r"-?(0|[1-9]\d*)"),
    # Codes, phone numbers and very long ids, which a double would change.
    "digits": ValueFormat(pa.string(), r"[-+]?[\d ]+"),
    "boolean": ValueFormat(pa.bool_(), "(?i:true|false)"),
    "point": _create_decimal_format(".", ","),
    "comma": _create_decimal_format(",", "."),
    **_create_date_formats("iso", r"\d{4}(-\d\d?-|/\d\d?/)\d\d?", partial(_to_iso, r"\1-0\2-0\3")),
    **_create_date_formats("day", r"\d\d?[-./]\d\d?[-./]\d{4}", partial(_to_iso, r"\3-0\2-0\1")),
    **_create_date_formats("month", r"\d\d?[-/]\d\d?[-/]\d{4}", partial(_to_iso, r"\3-0\1-0\2")),
    **_create_date_formats("named", r"(\d\d?[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d\d?,? )\d{4}", _named_month_to_iso),
}


def trim_and_mask_missing(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_NUMBERS)), None, cells)


def convert_cells(cells: pa.Array, format_name: str | None) -> pa.Array:
    """Convert strings by `VALUE_FORMATS[format_name]`, or return them unchanged if `format_name` is None."""
    return VALUE_FORMATS[format_name].convert(trim_and_mask_missing(cells)) if format_name else cells
