"""Whatever a table holds, and whatever dtype it arrives in, a row's prediction is the same."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from core_fits import fit_core

from leaffold.core.data import values
from leaffold.errors import LeaffoldError

FAST_CONFIG = {"booster": {"n_estimators": 15, "learning_rate": 0.3}, "head": {"select": False}, "text_model": {"C": 1}}
NAMES = ["a.b", "`tick`", "x[0], <y>", "label", "features", "名前", " spaced ", "0", "a'b\"c", "%s {0}"]
WORDS = ["good", "bad", "好", "naïve", "🙂", "NA", "0", "a,b", '"', "\n"]


def make_table(seed):
    """A table with awkward names and values and a label that depends on every column, and its roles."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(40, 400))
    y, text, number, huge, day, flag, code, big = rng.permutation(NAMES)[:8].tolist()
    levels = rng.integers(4, size=(6, row_count))
    frame = pd.DataFrame(
        {
            text: [" ".join(rng.choice(WORDS, count)) for count in levels[0]],
            number: levels[1] * 0.1 + rng.integers(3, size=row_count),
            huge: np.array([np.inf, -np.inf, 1e300, 0])[levels[2]],
            day: pd.Timestamp("2024-02-28") + pd.to_timedelta(levels[3], "D"),
            flag: levels[3] > 1,
            code: np.array(["007", "010", "0", "123"], object)[levels[4]],
            big: pd.array(2**60 + levels[5], "Int64"),
        }
    )
    for name in (text, number, day, code, big):
        frame.loc[rng.random(row_count) < 0.1, name] = None
    signal = levels.sum(axis=0) + rng.normal(size=row_count)
    task = ["binary", "multiclass", "regression"][seed % 3]
    labels = {"binary": signal > 9, "multiclass": np.array([-5, 2**40, 3])[np.digitize(signal, [8, 10])]}
    frame[y] = labels.get(task, signal)
    roles = {"label": y, "task": task, "text": [text], "numeric": [number, huge, day], "categorical": [flag, code, big]}
    return frame, roles


def predict_scores(model, frame):
    predicted = model.predict(frame)
    return np.stack(predicted["probability" if model.classes else "prediction"])


@pytest.mark.parametrize("seed", range(9))
def test_order_extra_columns_batches_and_dtypes_change_nothing(seed):
    frame, roles = make_table(seed)
    model = fit_core(frame, **roles, **FAST_CONFIG)
    expected = predict_scores(model, frame)
    assert np.isfinite(expected).all()
    assert len(np.unique(expected)) > 20
    (number, _, day), (flag, code, big) = roles["numeric"], roles["categorical"]
    variants = [
        frame[frame.columns[::-1]].drop(columns=roles["label"]).assign(extra=[{"a": object()}] * len(frame)),
        frame.astype(str).where(frame.notna(), None),
        frame.astype("category"),
        frame.convert_dtypes(dtype_backend="pyarrow", convert_integer=False),
        frame.astype({number: "float32", flag: "int8", code: "float64"}),
        frame.assign(
            **{
                number: [Decimal(f"{x:.3f}") if x == x else None for x in frame[number]],
                big: [None if x is pd.NA else Decimal(int(x)) for x in frame[big]],
                day: frame[day].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
            }
        ),
    ]
    for variant in variants:
        np.testing.assert_allclose(predict_scores(model, variant), expected, rtol=1e-6)
    single_row_scores = [predict_scores(model, frame.iloc[[row]].astype(object))[0] for row in range(20)]
    np.testing.assert_allclose(single_row_scores, expected[:20], rtol=1e-6)


def test_unseen_categories_and_empty_batches_count_as_missing():
    frame, roles = make_table(0)
    model = fit_core(frame, **roles, **FAST_CONFIG)
    code = roles["categorical"][1]
    text = roles["text"][0]
    missing = predict_scores(model, frame.assign(**{code: None, text: None}))
    np.testing.assert_array_equal(predict_scores(model, frame.assign(**{code: "new", text: ""})), missing)
    np.testing.assert_array_equal(predict_scores(model, frame.assign(**{code: np.nan, text: np.nan})), missing)
    assert not np.allclose(predict_scores(model, frame), missing)
    with pytest.raises(LeaffoldError, match="lacks columns") as caught:
        model.predict(frame.drop(columns=[code, text]))
    assert repr(code) in str(caught.value)
    assert repr(text) in str(caught.value)


def test_a_category_is_spelled_as_a_csv_file_would_have_it():
    for array in (pa.array([0.1, 2.0], pa.float32()), pa.array([0.1, 2.0]), pa.array([Decimal("0.10"), Decimal(2)])):
        assert values.factorize(array)[0] == ["0.1", "2"]
    assert values.factorize(pa.array([1234.56789, 1234.56788]))[0] == ["1234.56789", "1234.56788"]


def test_a_list_of_strings_is_one_text():
    lists = pa.array([["x"], ["a b", "c"], None, [], [None, "d"]]).slice(1)
    assert values.to_texts(lists).to_pylist() == ["a b c", "", "", " d"]
    assert values.to_texts(pa.array([[], None])).to_pylist() == ["", ""]


def test_a_text_of_five_megabytes_is_read_to_its_end():
    frame = pd.DataFrame(
        {"y": np.arange(200) % 2, "text": [f"{word} {row}" for row, word in enumerate(["bad", "good"] * 100)]}
    )
    filler = " ".join(f"w{number}" for number in range(640_000))
    frame.loc[0, "text"] = f"{filler} bad"
    model = fit_core(frame, label="y", text="text", **FAST_CONFIG | {"text_model": {"hash_bits": 24, "characters": 0}})
    long = pd.DataFrame({"text": [f"{'padding ' * 650_000} {word}" for word in ("bad", "good")]})
    assert model.predict(long)["prediction"].tolist() == [0, 1]


@pytest.mark.slow
def test_a_million_distinct_categories_keep_the_most_frequent():
    codes = np.r_[np.arange(1_000_000), np.arange(50_000) % 10]
    # Without the noise, a code's rows would be duplicates, and share one fold.
    frame = pd.DataFrame({"y": codes % 2, "code": codes.astype(str), "x": np.random.default_rng(0).random(len(codes))})
    model = fit_core(frame, label="y", categorical="code", numeric="x", **FAST_CONFIG)
    assert len(model.fitted.featurizer.schema.categories["code"]) == 100_000
    assert model.predict(frame.head(10))["prediction"].tolist() == [0, 1] * 5
