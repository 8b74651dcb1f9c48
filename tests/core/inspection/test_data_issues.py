import re

import numpy as np
import pandas as pd
import pytest
from core_fits import make_shard
from sklearn.metrics import roc_auc_score

from leaffold.core.data.frames import to_arrow
from leaffold.core.inspection.data_issues import detect_data_issues

ROW_COUNT = 3000


def get_warnings(y, task=None, **columns):
    frame = pd.DataFrame({"y": y, "noise": np.random.default_rng(99).normal(size=len(y)), **columns})
    categorical = [name for name in columns if frame[name].dtype.kind == "O"]
    numeric = [name for name in frame if name not in ("y", *categorical)]
    shard, config = make_shard(frame, label="y", task=task, numeric=numeric, categorical=categorical)
    roles = dict(config.given_roles) | {name: "date" for name in numeric if frame[name].dtype.kind == "M"}
    return detect_data_issues(shard, to_arrow(frame), roles, random_folds=True)


def generate_labels(signal, task, rng):
    if task == "regression":
        return signal + rng.normal(size=len(signal))
    return np.digitize(signal + rng.normal(size=len(signal)), [0] if task == "binary" else [-0.7, 0.7])


def to_strings(codes):
    return np.char.add("v", codes.astype(str)).astype(object)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_leaking_rating_is_reported_with_its_auc(rng):
    stars = rng.integers(1, 6, ROW_COUNT)
    y = (stars + rng.normal(0, 0.6, ROW_COUNT) > 3).astype(int)
    (warning,) = get_warnings(y, stars=stars)
    assert warning.startswith("'stars' alone predicts 'y'")
    assert float(re.search(r"AUC ([\d.]+\d)", warning)[1]) == pytest.approx(roc_auc_score(y, stars), abs=0.011)


def test_leakage_is_detected_for_any_column_type_and_task(rng):
    y = rng.integers(2, size=ROW_COUNT)
    amount = np.exp(3 * rng.normal(size=ROW_COUNT))
    classes = rng.integers(40, size=ROW_COUNT)
    cases = [
        get_warnings(y, leak=np.where(y, rng.normal(size=ROW_COUNT), np.nan)),
        get_warnings(y, leak=to_strings(rng.integers(5, size=ROW_COUNT) * 2 + y)),
        get_warnings((np.abs(np.log(amount)) < 1).astype(int), leak=amount),
        get_warnings(classes % 8, leak=to_strings(classes)),
        get_warnings(amount, "regression", leak=np.log(amount)),
    ]
    assert [[warning[:12] for warning in warnings] for warnings in cases] == [["'leak' alone"]] * 5


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_groups_with_correlated_labels_are_reported(rng, task):
    user = rng.integers(300, size=ROW_COUNT)
    (warning,) = get_warnings(generate_labels(rng.normal(size=300)[user], task, rng), task, user_id=to_strings(user))
    assert "set group to 'user_id'" in warning


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_drift_over_time_is_reported(rng, task):
    days = rng.uniform(0, 700, ROW_COUNT)
    y = generate_labels((days - 350) / 250, task, rng)
    timestamps = pd.Timestamp("2023") + pd.to_timedelta(days, "D")
    for columns in ({"at": timestamps}, {"created": 1.7e9 + days * 86_400}):
        (warning,) = get_warnings(y, task, **columns)
        assert f"set time to {next(iter(columns))!r}" in warning
    assert get_warnings(y, task, birth_date=timestamps) == []


def test_table_sorted_by_time_is_reported(rng):
    (warning,) = get_warnings(rng.integers(2, size=ROW_COUNT), at=pd.date_range("2024", periods=ROW_COUNT, freq="h"))
    assert warning.startswith("The rows are in order of 'at'")


@pytest.mark.parametrize("seed", range(30))
def test_ordinary_tables_get_no_warning(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([40, 150, 1000, 6000])
    task = ["binary", "multiclass", "regression"][seed % 3]
    x = rng.normal(size=row_count)
    town = rng.integers(max(3, row_count // 100), size=row_count)
    y = generate_labels(0.8 * x + 0.6 * rng.normal(size=row_count)[town], task, rng)
    columns = {
        "x": x,
        "town": to_strings(town),
        "customer_id": to_strings(rng.integers(row_count // 4, size=row_count)),
        "serial": to_strings(np.arange(row_count)),
        "at": pd.Timestamp("2023") + pd.to_timedelta(rng.integers(700, size=row_count), "D"),
        "empty": np.full(row_count, np.nan),
    }
    assert get_warnings(y, task, **columns) == []


def test_rare_class_and_duplicate_rows_get_no_warning(rng):
    y = (np.arange(ROW_COUNT) < 4).astype(int)
    assert get_warnings(y, x=rng.normal(size=ROW_COUNT), user_id=to_strings(rng.integers(300, size=ROW_COUNT))) == []
    frame = pd.DataFrame({"y": rng.integers(2, size=500), "user_id": to_strings(np.arange(500))})
    shard, config = make_shard(pd.concat([frame] * 4), label="y", categorical=["user_id"])
    assert detect_data_issues(shard, shard.table, dict(config.given_roles), random_folds=True) == []
