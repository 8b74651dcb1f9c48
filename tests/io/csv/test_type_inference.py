from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.csv.type_inference import TypeCandidates, choose_formats
from leaffold.io.csv.value_formats import convert_cells


def infer_and_convert(cells, other_cells=(), delimiter=",", is_raw=False, **options):
    """Scan each cell as a separate partition, and return the converted `cells`."""
    candidates = {"x": TypeCandidates.create(is_raw=is_raw), "other": TypeCandidates.create(is_raw=is_raw)}
    for name, column in [("x", cells), ("other", other_cells)]:
        for cell in column:
            partition = TypeCandidates.create(is_raw=is_raw)
            partition.update(pa.array([cell], pa.string()), is_raw=is_raw)
            candidates[name].merge(partition)
    format_name = choose_formats(candidates, ReadConfig(**options), delimiter)["x"]
    return convert_cells(pa.array(cells, pa.string()), format_name).to_pylist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9223372036854775807", " -1 ", "NA", None], [2**63 - 1, -1, None, None]),
        (["1", "2.5", "1e3", "-inf", "+.5", "#N/A"], [1.0, 2.5, 1000.0, float("-inf"), 0.5, None]),
        (["1.234", "5"], [1.234, 5.0]),
        (["1,234.5", "1,000"], [1234.5, 1000.0]),
        (["1.234,5", "1.000", "0,125"], [1234.5, 1000.0, 0.125]),
        (["TRUE", "false", None], [True, False, None]),
        (["2024-02-29", "2024/3/1", "null"], [date(2024, 2, 29), date(2024, 3, 1), None]),
        (["2024-01-02", "2024-01-02T03:04:05.0000069"], [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4, 5, 6)]),
        (["2024-01-02 03:00+02:00", "2024-01-02 01:00:00 UTC"], [datetime(2024, 1, 2, 1, tzinfo=UTC)] * 2),
        (["01/02/2024", "13/02/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["1/2/2024 9:05", "2/13/2024"], [datetime(2024, 1, 2, 9, 5), datetime(2024, 2, 13)]),
        (["01.02.2024", "1.2.2024"], [date(2024, 2, 1)] * 2),
        (["3 Feb 2024", "03-FEB-2024", "February 3, 2024"], [date(2024, 2, 3)] * 3),
    ],
)
def test_values_get_the_type_that_every_cell_allows(cells, expected):
    actual = infer_and_convert(cells)
    assert actual == expected
    assert list(map(type, actual)) == list(map(type, expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "007"],
        ["1", "9223372036854775808"],
        ["+4412345", "+4412346"],
        ["01.5", "2.5"],
        ["1.5", "1,5"],
        ["NA", "None"],
        ["NA", "EU", " x "],
        ["2024-02-30"],
        ["2024-01-02 03:00", "2024-01-02 03:00Z"],
    ],
)
def test_other_columns_stay_strings(cells):
    assert infer_and_convert(cells) == cells


@pytest.mark.parametrize("cells", [["1.50"], ["1", "NA"], ["1", " 2"], ["-0"], ["2024-01-02"], ["True"], ["1,234"]])
def test_raw_string_columns_are_unchanged(cells):
    assert infer_and_convert(cells, is_raw=True) == cells


@pytest.mark.parametrize(
    ("cell", "delimiter", "option", "setting", "other_cell", "expected"),
    [
        ("1,234", ",", "decimal", "point", "2.5", 1234),
        ("1,234", ";", "decimal", "comma", "2,5", 1.234),
        ("1.234", ";", "decimal", ",", "2,5", 1234),
        ("01/02/2024", ",", "day_first", True, "13/02/2024", date(2024, 2, 1)),
        ("01/02/2024", ",", "day_first", False, "02/13/2024", date(2024, 1, 2)),
    ],
)
def test_ambiguous_value_needs_an_option_or_another_column(cell, delimiter, option, setting, other_cell, expected):
    with pytest.raises(LeaffoldError, match=f"'x'.*{cell}.*read.{option}"):
        infer_and_convert([cell], delimiter=delimiter)
    assert infer_and_convert([cell], delimiter=delimiter, **{option: setting}) == [expected]
    assert infer_and_convert([cell], [other_cell], delimiter) == [expected]


def test_negative_zero_is_an_integer():
    assert infer_and_convert(["3", "-0", "-2"]) == [3, 0, -2]


@pytest.mark.parametrize("cells", [["1.250", "2,500"], ["2,500", "1.250"]])
def test_format_depends_on_neither_order_nor_batches(cells):
    single_batch = TypeCandidates.create(is_raw=False)
    single_batch.update(pa.array(cells), is_raw=False)
    assert choose_formats({"x": single_batch}, ReadConfig(), ",") == {"x": "point"}
    assert sorted(infer_and_convert(cells)) == [1.25, 2500]
