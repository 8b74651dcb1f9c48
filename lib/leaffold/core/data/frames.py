"""Conversion of a pandas frame to Arrow, and validation of column names."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from leaffold.core.data.values import canonicalize
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    import pandas as pd


def to_arrow(frame: "pd.DataFrame", columns: Sequence[str] | None = None) -> pa.Table:
    """Return `columns`, or all columns, without the index. Names become strings, and NaN becomes null."""
    names = [str(name) for name in frame.columns.tolist()]
    selected_names = names if columns is None else list(columns)
    index_by_name = {name: index for index, name in enumerate(names)}
    if len(index_by_name) < len(names):
        validate_unique_names([name for name in names if name in selected_names])
    missing = [name for name in selected_names if name not in index_by_name]
    if missing:
        raise LeaffoldError(f"The data lacks these columns: {', '.join(map(repr, missing))}.")
    arrays = [_to_array(_get_column_values(frame, index_by_name[name]), name) for name in selected_names]
    return pa.Table.from_arrays(arrays, selected_names)


def select_inputs(frame: "pd.DataFrame", source_names: Sequence[str], input_names: Sequence[str]) -> pa.Table:
    """Return the columns `source_names` of `frame`, renamed to `input_names`."""
    table = to_arrow(frame, source_names)
    return table if source_names == input_names else table.rename_columns(list(input_names))


def validate_unique_names(names: Sequence[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise LeaffoldError(f"More than one column is named {', '.join(map(repr, repeated))}. Rename or drop one.")


def validate_case_insensitive_names(names: list[str]) -> None:
    """Raise if two names are equal, or differ only in case."""
    validate_unique_names(names)
    name_by_lower_case: dict[str, str] = {}
    for name in names:
        first = name_by_lower_case.setdefault(name.lower(), name)
        if first != name:
            raise LeaffoldError(f"Spark cannot tell the columns {first!r} and {name!r} apart. Rename one.")


def _get_column_values(frame: "pd.DataFrame", index: int) -> Any:
    # Building a Series costs several times what the conversion of a short column does.
    if hasattr(frame, "_get_column_array"):
        return frame._get_column_array(index)
    return frame.iloc[:, index].array


def _to_array(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if hasattr(values, "to_dense"):
        values = values.to_dense()
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return _to_strings(values)
    except UnicodeEncodeError as error:
        raise LeaffoldError(f"Column {name!r} holds text that is not valid Unicode: {error}.") from error
    if isinstance(array.type, pa.BaseExtensionType):  # Periods, intervals and UUIDs, which only Python can read.
        return _to_strings(values)
    value_type = getattr(array.type, "value_type", None)
    if isinstance(value_type, pa.BaseExtensionType) and hasattr(values, "categories"):
        return _to_strings(values.categories).take(array.indices)
    return array


def _to_strings(values: Any) -> pa.Array:
    """Convert cells of mixed types to strings, each in its canonical form as a category."""
    from pandas import isna

    cells = np.array(values, object)
    cells[isna(cells)] = None
    return pa.array([_format_cell(cell) for cell in cells], pa.large_string())


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, str):
        return cell
    return canonicalize(cell.item() if isinstance(cell, np.generic) else cell)
