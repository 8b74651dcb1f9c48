"""The path to a leaf, as conditions on the table's columns."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from leaffold.core.data import values
from leaffold.core.trees.nodes import PathStep, TreeNodes
from leaffold.core.trees.traversal import ZERO_THRESHOLD

# "short": the column's values survive being printed as float32. "long": they do not. "double": the trees use float64.
type ThresholdFormat = Literal["short", "long", "double", "date"]
# Pairs of an operator and its operand, or None if no value passes.
type Tests = tuple[tuple[str, Any], ...] | None

_UNQUOTED_TOKEN = re.compile(r"[^\W\d]\w*|-?\d+")
_KEYWORDS = {"and", "or", "not", "in", "is", "missing", "true", "false"}
_FORMAT_SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class Condition:
    """A predicate on one column: its value passes all of `tests`, or else it is in `extra_values`.

    A test is an operator (<, <=, >, >=, !=, in, not in) with its operand. A missing value passes no test; in
    `extra_values`, None stands for it. A category that the model has not seen counts as missing. `tests` is None if no
    value passes.
    """

    column: str
    tests: Tests
    extra_values: tuple[float | None, ...] = ()

    def __str__(self) -> str:
        name = _quote_column(self.column)
        clauses = []
        if self.tests:
            comparisons = (f"{name} {operator} {_format_operand(operand)}" for operator, operand in self.tests)
            clauses.append(" and ".join(comparisons))
        elif self.tests is not None:
            clauses.append("true" if None in self.extra_values else f"{name} is not missing")
        clauses += [f"{name} is missing" if value is None else f"{name} == {value}" for value in self.extra_values]
        if len(clauses) > 1:
            return f"({' or '.join(clauses)})"
        return clauses[0] if clauses else "false"


@dataclass(frozen=True)
class Rule:
    """A leaf's conditions, and in `rows` the number of sample rows that reach it.

    For classification, `label_mean` is the fraction of the class `label`: the second of two, or the leaf's most common.
    """

    conditions: tuple[Condition, ...]
    rows: int
    label_mean: float
    label: Any = None

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions)) or "true"


def infer_threshold_format(column: values.Column, name: str) -> ThresholdFormat:
    """Return how to print a numeric column's thresholds so that they split its values exactly as the trees do."""
    if values.is_date(column.type):
        return "date"
    numbers = values.to_float64(column, name)
    numbers = numbers[~np.isnan(numbers)]
    sample = numbers[:: max(1, len(numbers) // _FORMAT_SAMPLE_ROWS)]
    printed = sample.clip(-values.MAX_MAGNITUDE, values.MAX_MAGNITUDE).astype(np.float32).astype(str)
    return "short" if np.array_equal(printed.astype(np.float64), sample) else "long"


def build_condition(
    forest: TreeNodes,
    steps: list[PathStep],
    column: str,
    categories: list[str] | None,
    threshold_format: ThresholdFormat,
) -> Condition | None:
    """Merge `steps`, all of a path's splits on one column. Return None if every row passes them."""
    missing_passes = all(forest.missing_goes_right[node] == goes_right for node, goes_right in steps)
    extra_values: tuple[float | None, ...] = (None,) if missing_passes else ()
    if categories is not None:
        tests = _build_category_tests(forest, steps, categories)
    elif forest.is_categorical[steps[0].node]:
        tests = _build_code_tests(forest, steps)
    else:
        lower = max((forest.threshold[node] for node, goes_right in steps if goes_right), default=-math.inf)
        upper = min((forest.threshold[node] for node, goes_right in steps if not goes_right), default=math.inf)
        tests = _build_range_tests(lower, upper, threshold_format)
        # These two differ where a split treats zero as missing.
        zero_passes = _evaluate_steps(forest, steps, np.zeros(1))[0]
        zero_in_range = lower < 0 <= upper
        if zero_passes and not zero_in_range:
            extra_values = (0, *extra_values)
        elif zero_in_range and not zero_passes:
            tests = (*(tests or ()), ("!=", 0))
    if tests == () and missing_passes:
        return None
    return Condition(column, tests, extra_values)


def _evaluate_steps(forest: TreeNodes, steps: list[PathStep], x: np.ndarray) -> np.ndarray:
    """Return a mask of the values in `x` that follow all of `steps`."""
    passes = np.ones(len(x), bool)
    for step in steps:
        if forest.is_categorical[step.node]:
            goes_right = np.isin(x.astype(np.int64, copy=False), forest.get_split_categories(step.node), kind="table")
        else:
            goes_right = x > forest.threshold[step.node]
        if forest.zero_is_missing[step.node]:
            goes_right[x == 0] = forest.missing_goes_right[step.node]
        passes &= goes_right == step.goes_right
    return passes


def _build_category_tests(forest: TreeNodes, steps: list[PathStep], categories: list[str]) -> Tests:
    passes = _evaluate_steps(forest, steps, np.arange(len(categories)))
    if not passes.any():
        return None
    if passes.all():
        return ()
    # Print the shorter of the two lists.
    operator, is_listed = ("in", passes) if passes.mean() <= 0.5 else ("not in", ~passes)
    names = sorted(categories[code] for code in np.flatnonzero(is_listed))
    return ((operator, tuple(names)),)


def _build_code_tests(forest: TreeNodes, steps: list[PathStep]) -> Tests:
    """For a column whose numbers are themselves the category codes."""
    codes = np.unique(np.concatenate([forest.get_split_categories(step.node) for step in steps]))
    if not any(step.goes_right for step in steps):
        return (("not in", tuple(codes.tolist())),) if len(codes) else ()
    codes = codes[_evaluate_steps(forest, steps, codes)]
    return (("in", tuple(codes.tolist())),) if len(codes) else None


def _build_range_tests(lower: float, upper: float, threshold_format: ThresholdFormat) -> Tests:
    """For the values above `lower` and at most `upper`."""
    if lower >= min(upper, values.MAX_MAGNITUDE) or upper < -values.MAX_MAGNITUDE:
        return None
    tests = []
    if lower >= -values.MAX_MAGNITUDE:
        boundary, goes_left = _find_boundary(lower, threshold_format)
        tests.append((">" if goes_left else ">=", boundary))
    if upper < values.MAX_MAGNITUDE:
        boundary, goes_left = _find_boundary(upper, threshold_format)
        tests.append(("<=" if goes_left else "<", boundary))
    return tuple(tests)


def _find_boundary(threshold: float, threshold_format: ThresholdFormat) -> tuple[float | np.datetime64, bool]:
    """Return a value that separates the two sides of a split, and whether that value itself goes left."""
    if threshold == 0 or ZERO_THRESHOLD / 2 < abs(threshold) < 2 * ZERO_THRESHOLD:
        return 0.0, threshold >= 0
    if threshold_format == "double":
        return float(threshold), True
    # The trees compare float32, so the boundary lies between two adjacent values of that type.
    below = np.float32(threshold)
    if float(below) > threshold:
        below = np.nextafter(below, np.float32(-np.inf))
    above = np.nextafter(below, np.float32(np.inf))
    if threshold_format == "short" or above == 0:
        if len(str(below)) < len(str(above)):
            return float(str(below)), True
        return float(str(above)), False
    midpoint = (float(below) + float(above)) / 2
    goes_left = bool(np.float32(midpoint) == below)
    if threshold_format == "date":
        return np.datetime64(round(midpoint * 1e6), "us"), goes_left
    # The smallest double that rounds up splits float32 and float64 columns alike.
    boundary = math.nextafter(midpoint, math.inf) if goes_left else midpoint
    return boundary, False


def _format_operand(operand: object) -> str:
    if isinstance(operand, tuple):
        return "(" + ", ".join(_quote_value(str(item)) for item in operand) + ")"
    if isinstance(operand, np.datetime64):
        return '"' + str(operand).replace("T", " ").removesuffix(".000000") + '"'
    return repr(operand).removesuffix(".0")


def _quote_column(name: str) -> str:
    if name.isidentifier() and not _needs_quotes(name):
        return name
    return "`" + name.replace("`", "``") + "`"


def _quote_value(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if _needs_quotes(value) else value


def _needs_quotes(text: str) -> bool:
    return not _UNQUOTED_TOKEN.fullmatch(text) or text.lower() in _KEYWORDS
