import datetime
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from leaffold.core.data.roles import ColumnSample, infer_role
from leaffold.core.tasks.inference import infer_target, validate_task_name
from leaffold.core.tasks.registry import TASKS
from leaffold.errors import LeaffoldError

ROW_COUNT = 2000
rng = np.random.default_rng(0)
LATIN, HAN = list("abcdefghijklmnopqrstuvwxyz"), [chr(point) for point in range(0x4E00, 0x4F00)]
THAI = [chr(point) for point in range(0xE01, 0xE2E)]


def make_strings(count, letters, length):
    return ["".join(word) for word in rng.choice(letters, (count, length))]


def make_phrases(count, words):
    return [" ".join(row) for row in rng.choice(make_strings(500, LATIN, 6), (count, words))]


def sample_values(values):
    return [values[index] for index in rng.integers(len(values), size=ROW_COUNT)]


def get_inferred_role(name, values, row_count=None):
    return infer_role(name, ColumnSample(pa.array(values), np.ones(len(values), bool), row_count or len(values))).role


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(day) for day in range(ROW_COUNT)]
COLUMNS = [
    ("review", make_phrases(ROW_COUNT, 30), "text"),
    ("title", make_phrases(ROW_COUNT, 2), "text"),
    ("rare comment", [*make_phrases(10, 12), *[None] * ROW_COUNT], "text"),
    ("标题", make_strings(ROW_COUNT, HAN, 4), "text"),
    ("评论", sample_values(make_strings(300, HAN, 25)), "text"),
    ("รีวิว", make_strings(ROW_COUNT, THAI, 40), "text"),
    ("link", [f"https://example.org/{word}/2" for word in make_strings(ROW_COUNT, LATIN, 8)], "text"),
    ("city", sample_values(make_strings(400, LATIN, 7)), "categorical"),
    ("城市", sample_values(make_strings(300, HAN, 3)), "categorical"),
    ("จังหวัด", sample_values(make_strings(77, THAI, 12)), "categorical"),
    ("room", sample_values(make_phrases(4, 3)), "categorical"),
    ("answer", sample_values(["Yes", "No", None]), "categorical"),
    ("branch", sample_values([f"{code:04}" for code in range(200)]), "categorical"),
    ("postalCode", sample_values(range(10_000, 11_000)), "categorical"),
    ("zip", [f"{code:05}" for code in range(ROW_COUNT)], "categorical"),
    ("Clothing ID", sample_values(range(300)), "categorical"),
    ("userid", sample_values([1.0, 2.0, 3.0, None]), "categorical"),
    ("Unnamed: 0", range(ROW_COUNT), "id"),
    ("orderId", rng.integers(2**62, size=ROW_COUNT), "id"),
    ("PASSENGER_ID", [Decimal(number) for number in range(30)], "id"),
    ("ticket", range(500_000, 500_000 + ROW_COUNT), "id"),
    ("invoice_no", range(0, 70 * ROW_COUNT, 70), "id"),
    ("ref", [str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(ROW_COUNT)], "id"),
    ("video", make_strings(ROW_COUNT, [*LATIN, *"0123456789_-"], 11), "id"),
    ("paid", rng.integers(10**7, size=ROW_COUNT), "numeric"),
    ("price_index", rng.permutation(5000)[:100], "numeric"),
    ("year", sample_values(range(1950, 2025)), "numeric"),
    ("amount", sample_values([Decimal("1.50"), Decimal("2.25"), None]), "numeric"),
    ("ratio", sample_values([np.inf, 1.0, -np.inf, np.nan]), "numeric"),
    ("weight", sample_values(["NA", "?", *(f"{kilos / 10}" for kilos in range(100))]), "numeric"),
    ("active", sample_values([True, False, None]), "numeric"),
    ("active", sample_values(["TRUE", "false"]), "numeric"),
    ("wait", sample_values([datetime.timedelta(1), datetime.timedelta(2)]), "numeric"),
    ("day", DAYS, "date"),
    ("day", [f"{day}" for day in DAYS], "date"),
    ("day", [f"{day}T10:30:00Z" for day in DAYS] + ["N/A"], "date"),
    ("same", ["x"] * ROW_COUNT, "ignore"),
    ("blank", ["", None] * ROW_COUNT, "ignore"),
    ("nothing", [None] * ROW_COUNT, "ignore"),
    ("flag", sample_values(["x", None]), "categorical"),
]


@pytest.mark.parametrize(("name", "values", "role"), COLUMNS, ids=[f"{name}-{role}" for name, _, role in COLUMNS])
def test_columns_get_the_expected_role(name, values, role):
    assert get_inferred_role(name, list(values)) == role


def test_a_few_repeats_in_a_sample_of_a_large_table_make_a_category():
    users = rng.integers(500_000, size=10_000)
    assert get_inferred_role("user_id", users, row_count=5_000_000) == "categorical"
    assert get_inferred_role("user_id", users, row_count=10_000) == "id"


def test_whole_numbers_in_a_large_table_are_an_id_only_if_they_could_count_its_rows():
    seconds = 1_700_000_000 + rng.integers(30_000_000, size=10_000)
    assert get_inferred_role("created", seconds, row_count=100_000_000) == "numeric"
    assert get_inferred_role("ticket", rng.integers(100_000_000, size=10_000), row_count=100_000_000) == "id"


@pytest.mark.parametrize(
    ("name", "labels", "row_count", "task", "classes"),
    [
        ("y", ["yes", "no"], 100, "binary", ["no", "yes"]),
        ("y", [True, False], 100, "binary", [False, True]),
        ("y", [2**62 + 1, -7, 2**62], 100, "multiclass", [-7, 2**62, 2**62 + 1]),
        ("y", [Decimal(1), Decimal(0)], 100, "binary", [0, 1]),
        ("y", ["007", "7", "07"], 100, "multiclass", ["007", "07", "7"]),
        ("y", [0.5, 1.0, 1.5], 100, "regression", []),
        ("y", list(range(50)), 1000, "regression", []),
        ("class_id", list(range(50)), 1000, "multiclass", list(range(50))),
        ("y", [120, 340, 150, 990, 410], 6, "regression", []),
    ],
)
def test_labels_of_any_type_keep_their_values(name, labels, row_count, task, classes):
    target = infer_target(name, None, labels, row_count)
    assert (target.task_name, repr(target.classes)) == (task, repr(classes))


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        (None, ["a"], "only one class"),
        ("binary", [1, 2, 3], "has 3 classes"),
        (None, [f"c{number}" for number in range(1001)], "more than 1,000 classes"),
        (None, [Decimal(2**64), Decimal(0)], "64-bit"),
    ],
)
def test_labels_that_make_no_task_are_refused(task, labels, message):
    with pytest.raises(LeaffoldError, match=message):
        infer_target("y", task, labels, 10_000)


def test_unknown_task_name_gets_a_suggestion():
    with pytest.raises(LeaffoldError, match="Did you mean 'regression'"):
        validate_task_name("regresion")


@pytest.mark.parametrize(("base_task", "classes"), [("regression", []), ("multiclass", [1, 2, 3])])
def test_registered_task_keeps_its_name(monkeypatch, base_task, classes):
    monkeypatch.setitem(TASKS, "custom", TASKS[base_task])
    target = infer_target("y", "custom", [3, 1, 2], 100)
    assert (target.task_name, target.classes) == ("custom", classes)
