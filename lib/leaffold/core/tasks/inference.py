"""Inference of the task and the classes from a label's distinct values."""

from decimal import Decimal
from typing import Any

from leaffold.core.data import values
from leaffold.core.data.roles import is_class_name
from leaffold.core.tasks.registry import TASKS
from leaffold.core.tasks.target import Target
from leaffold.errors import LeaffoldError, suggest_name

MAX_CLASSES = 1000
# An integer label with more distinct values than this is inferred to be a quantity.
_MAX_INFERRED_INTEGER_CLASSES = 20


def validate_task_name(name: str | None) -> None:
    """Raise if the config's `task` is set and is not in the registry. This needs no data."""
    if name is not None and name not in TASKS:
        raise LeaffoldError(f"Unknown task {name!r}.{suggest_name(name, TASKS)} The tasks are {', '.join(TASKS)}.")


def has_numeric_label(task_name: str | None) -> bool:
    """Return whether `task_name` is set and names a task whose label holds numbers, not classes."""
    validate_task_name(task_name)
    return task_name is not None and not TASKS[task_name].is_classification


def is_quantity(name: str, labels: list[Any]) -> bool:
    """Return whether the distinct `labels` imply regression. If a sample's labels do, the table's do too."""
    if len(labels) <= 2 or isinstance(labels[0], str | bool):
        return False
    if not all(float(label).is_integer() for label in labels):
        return True
    return len(labels) > _MAX_INFERRED_INTEGER_CLASSES and not is_class_name(name)


def validate_class_count(name: str, labels: list[Any]) -> None:
    if len(labels) > MAX_CLASSES:
        raise LeaffoldError(
            f"The label {name!r} has more than {MAX_CLASSES:,} classes. If it is a quantity, set task: regression."
        )


def infer_target(name: str, task_name: str | None, labels: list[Any], row_count: int) -> Target:
    """Return the target for the label column `name`.

    Args:
        task_name: A key of `TASKS`, or None to infer it. "multiclass" with two classes gives "binary".
        labels: The distinct labels. The list may be truncated once it is longer than `MAX_CLASSES`.
        row_count: The number of labelled rows.
    """
    if task_name is None and (_are_mostly_distinct(name, labels, row_count) or is_quantity(name, labels)):
        task_name = "regression"
    if task_name and has_numeric_label(task_name):
        return Target(name, task_name, [])
    classes = _build_classes(name, labels)
    if task_name == "binary" and len(classes) > 2:
        raise LeaffoldError(f"The task is binary, but the label {name!r} has {len(classes)} classes.")
    if any(isinstance(label, int | float) and not -(2**63) <= label < 2**63 for label in classes):
        raise LeaffoldError(f"The label {name!r} has a class beyond the 64-bit integers. Cast it to strings.")
    if task_name is None or task_name == "multiclass":
        task_name = "binary" if len(classes) == 2 else "multiclass"
    return Target(name, task_name, classes)


def _are_mostly_distinct(name: str, labels: list[Any], row_count: int) -> bool:
    """In a tiny table, any quantity has few values, so it is recognized by their lack of repeats."""
    return len(labels) > max(3, row_count / 2) and not isinstance(labels[0], str) and not is_class_name(name)


def _build_classes(name: str, labels: list[Any]) -> list[Any]:
    """Return the sorted classes. Of the labels with one canonical name, the lowest represents the class."""
    validate_class_count(name, labels)
    labels = sorted(map(_convert_decimal, labels))
    label_by_name = {values.canonicalize(label): label for label in reversed(labels)}
    classes = sorted(label_by_name.values())
    if len(classes) == 1:
        raise LeaffoldError(f"The label {name!r} has only one class, {classes[0]!r}. At least two are needed.")
    return classes


def _convert_decimal(label: Any) -> Any:
    """Data warehouses store integers as decimals of scale 0."""
    if isinstance(label, Decimal):
        return int(label) if int(label.as_tuple().exponent) >= 0 else float(label)
    return label
