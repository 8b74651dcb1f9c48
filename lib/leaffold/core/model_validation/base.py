"""The registry of checks, and the assertions that they share. Each `name` is a stored field name."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from leaffold.core import serialization
from leaffold.core.linear.crossfit import LinearModel
from leaffold.errors import LeaffoldError

INDEX_DTYPES = (np.int16, np.int32, np.int64, np.uint32)
FLOAT_DTYPES = (np.float32, np.float64)
MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1

type _Check = Callable[[Any], None]
CHECKS: dict[str, _Check] = {}


def iterate_parts(value: Any) -> Iterator[Any]:
    """Yield every dataclass in `value`, children first, so that a check can rely on those of its parts."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from iterate_parts(getattr(value, field.name))
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):  # Category lists are long.
                yield from iterate_parts(item)


def register_check(target: type | str) -> Callable[[_Check], _Check]:
    """Register the check of a serializable class, or of a kind whose class is outside `core`."""
    kind = target if isinstance(target, str) else serialization.get_kind(target)

    def register_function(check: _Check) -> _Check:
        CHECKS[kind] = check
        return check

    return register_function


def require(condition: object, message: str) -> None:
    if not condition:
        raise LeaffoldError(message)


def check_array(name: str, array: Any, dtypes: Sequence[type], *shape: int | None) -> None:
    """None in `shape` allows any length."""
    require(isinstance(array, np.ndarray), f"{name} is not an array")
    require(array.dtype in dtypes, f"{name} has dtype {array.dtype}, expected {np.dtype(dtypes[0])}")
    matches = array.ndim == len(shape) and all(size in (None, array.shape[axis]) for axis, size in enumerate(shape))
    require(matches, f"{name} has shape {array.shape}, expected {str(shape).replace('None', 'any')}")


def check_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    is_valid = isinstance(value, int) and minimum <= value <= maximum
    require(is_valid, f"{name} is {value!r}, expected an integer from {minimum} to {maximum}")


def check_indices(name: str, indices: Any, size: int) -> None:
    if len(indices):
        indices = np.asarray(indices)
        is_valid = indices.dtype.kind in "iu" and int(indices.min()) >= 0 and int(indices.max()) < size
        require(is_valid, f"{name} has a value that is not an index below {size}")


def check_offsets(name: str, offsets: Any, count: int, total: int, minimum_step: int) -> None:
    check_array(name, offsets, [np.int64], count + 1)
    check_indices(name, offsets, total + 1)
    is_valid = offsets[0] == 0 and offsets[-1] == total and (np.diff(offsets) >= minimum_step).all()
    require(is_valid, f"{name} does not ascend from 0 to {total}")


def check_keys(name: str, keys: Any) -> None:
    check_array(name, keys, [np.uint64], None)
    require((keys[1:] > keys[:-1]).all(), f"{name} does not ascend")


def check_length(name: str, items: Sized, expected: int) -> None:
    require(len(items) == expected, f"{name} has length {len(items)}, expected {expected}")


def check_linear_shape(model: LinearModel, widths: Sequence[int], model_count: int, output_count: int) -> None:
    check_length("a linear model's weights", model.weights, len(widths))
    require(len(model.intercepts) >= model_count, f"a linear model has fewer than {model_count} fold models")
    for weights, width in zip(model.weights, widths, strict=True):
        check_array("a linear model's weights", weights, FLOAT_DTYPES, None, width, output_count)
