"""A value means the same at scoring as it did in training, whatever its spelling, dtype or batch."""

import datetime
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from core_fits import fit_core

import leaffold
from leaffold.core.data import values
from leaffold.core.data.normalizer import normalize_training_table
from leaffold.core.data.schema import fit_schema
from leaffold.core.data.unicode_forms import compose_column
from leaffold.core.runtime.communicator import Communicator
from leaffold.errors import LeaffoldError

FAST_CONFIG = {"booster": {"n_estimators": 15, "learning_rate": 0.3}, "head": {"select": False}, "text_model": {"C": 1}}
ROLES = {"label": "y", "id": "key", "text": ["note"], "categorical": ["city", "zip"], "numeric": ["day", "price"]}
DAYS = pd.Series(pd.date_range("2023-12-25", periods=70))
DATE_ENCODERS = {
    "seconds": lambda days: days.astype("datetime64[s]").astype("int64"),
    "milliseconds": lambda days: days.astype("datetime64[ms]").astype("int64"),
    "microseconds": lambda days: days.astype("datetime64[us]").astype("int64"),
    "nanoseconds": lambda days: days.astype("datetime64[ns]").astype("int64"),
    "days since 1970": lambda days: (days - pd.Timestamp("1970-01-01")).dt.days,
    "serial": lambda days: (days - pd.Timestamp("1899-12-30")).dt.days,
    "YYYYMMDD": lambda days: days.dt.strftime("%Y%m%d").astype("int64"),
    "YYYYMMDDhhmmss": lambda days: days.dt.strftime("%Y%m%d%H%M%S").astype("int64"),
}


def make_frame(row_count=400):
    rng = np.random.default_rng(0)
    city, phrase, code = rng.integers(4, size=(3, row_count))
    phrases = np.array(["tuyệt vời", "rất tốt", "tệ hại", "thất vọng"])[phrase]
    frame = pd.DataFrame(
        {
            "key": np.arange(row_count),
            "note": [f"w{row} {words}" for row, words in enumerate(phrases)],
            "city": np.array(["São Paulo", "Zürich", "Málaga", "Köln"])[city],
            "zip": np.array(["00501", "01001", "10001", "90210"])[code],
            "day": rng.choice(DAYS, row_count),
            "price": rng.random(row_count),
        }
    )
    signal = city % 2 + (phrase < 2) + code % 2 + (frame.day.dt.day_of_week > 3) + frame.price
    return frame.assign(y=signal > signal.median())


def make_variant(frame):
    """The same values under other spellings, dtypes and column names."""
    variant = frame.assign(
        note=frame.note.str.normalize("NFD"),
        city=frame.city.str.upper().str.normalize("NFD") + " ",
        zip=frame.zip.astype(float),
        day=DATE_ENCODERS["milliseconds"](frame.day),
    )
    return variant.rename(columns={"key": "KEY", "note": " Note", "city": "ｃｉｔｙ", "price": "Price "})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("normalizer") / "model"
    fit_core(make_frame(), **ROLES, **FAST_CONFIG).save(path)
    return leaffold.load(path)


def normalize_values(training, scored, role, time_column=None):
    schema = fit_schema(pa.table({"x": training}), {"x": role}, Communicator(), time_column)
    table = schema.normalize_table(pa.table({"x": scored}))
    assert schema.normalize_table(table).equals(table)
    if role == "categorical":
        categories = schema.categories["x"]
        return [None if np.isnan(code) else categories[int(code)] for code in schema.tabular.to_matrix(table)[:, 0]]
    return values.to_float64(table["x"], "x").tolist()


def test_pandas_calls_score_a_variant_alike_and_keep_its_column_names(model):
    frame = make_frame()
    variant = make_variant(frame)
    expected = model.explain(frame)
    actual = model.explain(variant)
    pd.testing.assert_frame_equal(actual[variant.columns], variant)
    np.testing.assert_array_equal(np.stack(actual.probability), np.stack(expected.probability))
    assert actual.words.tolist() == expected.words.tolist()
    derived = [column.name for column in model.fitted.featurizer.features]
    transformed = model.transform(variant)
    assert set(transformed.columns) == {"KEY", "ｃｉｔｙ", "zip", "day", "Price ", *derived}
    pd.testing.assert_frame_equal(transformed[derived], model.transform(frame)[derived])


def test_spark_calls_and_stages_score_a_variant_alike(spark, model):
    from leaffold.ml import LeaffoldModel, TextScorerModel

    frame = make_frame().head(40)
    variant = spark.createDataFrame(make_variant(frame)).coalesce(1)
    expected = model.explain(frame)
    explained = model.explain(variant).toPandas()
    assert list(explained.columns[: len(variant.columns)]) == variant.columns
    np.testing.assert_allclose(explained.margin, expected.margin)
    predictor = LeaffoldModel()
    predictor.fitted = model.fitted
    probabilities = [row.probability.toArray() for row in predictor.transform(variant).collect()]
    np.testing.assert_allclose(probabilities, np.stack(expected.probability))
    scorer = TextScorerModel()
    scorer.fitted = model.fitted.featurizer
    for transformer in (model, scorer):
        np.testing.assert_allclose(
            transformer.transform(variant).toPandas().note_score, model.transform(frame).note_score
        )


def test_training_on_decomposed_accents_gives_the_same_model(model):
    frame = make_frame()
    mixed = frame.copy()
    for name in ("note", "city"):
        mixed.loc[::2, name] = frame[name][::2].str.normalize("NFD")
    actual = fit_core(mixed, **ROLES, **FAST_CONFIG).predict(frame)
    np.testing.assert_array_equal(np.stack(actual.probability), np.stack(model.predict(frame).probability))


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_composition_keeps_the_dtype_and_the_nulls(dtype):
    expected = ["é", None, "한국", "", "plain", "“quoted”", "tuyệt", ""] * 1500
    decomposed = pa.array([text and unicodedata.normalize("NFD", text) for text in expected], dtype)
    actual = compose_column(pa.chunked_array([decomposed.slice(1, 2), decomposed.slice(3)]))
    assert actual.type == dtype
    assert actual.to_pylist() == expected[1:]


def test_composition_reaches_into_lists_and_does_not_copy_composed_text():
    lists = pa.array([["x"], ["e\u0301", None], None, []]).slice(1)
    assert compose_column(lists).to_pylist() == [["é", None], None, []]
    composed = pa.chunked_array([["plain"], ["é “한국”"]])
    assert compose_column(composed) is composed


@pytest.mark.parametrize(
    ("training", "scored"),
    [
        (["00501", "7"], [501, 7]),
        (["00501", "+7"], [501.0, 7.0]),
        (["1.50", "0.10"], pa.array([1.5, 0.1], pa.float32())),
        (["1.50", "1e3"], [Decimal("1.500"), Decimal(1000)]),
        (["TRUE", "FALSE"], [1, 0]),
        (["1.0", "0.0"], [True, False]),
        (
            ["2024-01-31T00:00:00", "2024-02-01T10:00Z"],
            [datetime.datetime(2024, 1, 31), datetime.datetime(2024, 2, 1, 10)],
        ),
        ([True, False], [" tRUE", "0"]),
        (["Straße", "ABC"], pa.array(["STRASSE\u00a0", "ａｂｃ"]).dictionary_encode()),
    ],
)
def test_categories_match_across_dtypes_in_both_directions(training, scored):
    for first, second in [(training, scored), (scored, training)]:
        expected = values.factorize(pa.array(first))[0]
        assert normalize_values(first, second, "categorical") == expected


@pytest.mark.parametrize("dtype", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
@pytest.mark.parametrize(
    ("strings", "typed"),
    [(["00501", None, "7.0"], [501, None, 7]), (["1.50"], [1.5]), (["TRUE"], [True])],
)
def test_a_text_that_is_one_literal_does_not_depend_on_its_dtype(strings, typed, dtype):
    table = pa.table({"x": pa.array([*strings, "007 TRUE"], dtype)})
    expected = [*values.to_texts(pa.array(typed)).to_pylist(), "007 TRUE"]
    schema = fit_schema(table, {"x": "text"}, Communicator())
    for normalized in (normalize_training_table(table, {"x": "text"}), schema.normalize_table(table)):
        assert values.to_texts(normalized["x"]).to_pylist() == expected


def test_categories_that_training_distinguished_stay_distinct():
    scored = ["US", "us", "us ", "Us", "007", "7", "07", "DE", "fr"]
    expected = ["US", "us", "us", None, "007", "7", None, "de", None]
    assert normalize_values(["US", "us", "007", "7", "de"], scored, "categorical") == expected


def test_column_matching_prefers_exact_names_and_refuses_ambiguous_ones(model):
    frame = make_frame().head(20)
    expected = np.stack(model.predict(frame).probability)
    np.testing.assert_array_equal(np.stack(model.predict(frame.assign(PRICE=0.0)).probability), expected)
    with pytest.raises(LeaffoldError, match="'Price' and 'PRICE' each match"):
        model.predict(frame.rename(columns={"price": "Price"}).assign(PRICE=0.0))
    schema = fit_schema(pa.table({"a": [1.0]}), {"a": "numeric", "a ": "ignore"}, Communicator())
    assert schema.match_columns(["a "], ["a"]) == ["a"]


@pytest.mark.parametrize("encoding", DATE_ENCODERS)
@pytest.mark.parametrize("dtype", ["int64", "float64", "str"])
def test_numbers_in_a_date_column_are_decoded(encoding, dtype):
    days = DAYS + pd.Timedelta(days=3000)
    days = pd.concat([DAYS, days])
    numbers = DATE_ENCODERS[encoding](days).astype(dtype)
    assert normalize_values(DAYS, numbers, "date") == DATE_ENCODERS["seconds"](days).tolist()


def test_each_cell_of_a_date_column_is_read_independently():
    cells = ["20240131", "45322", "1706659200000", "2024-01-31", "2024-01-31T02:00:00+02:00", "NA", None]
    actual = normalize_values(DAYS.astype(str), cells, "date")
    np.testing.assert_array_equal(actual, [1706659200] * 5 + [np.nan] * 2)


@pytest.mark.parametrize("number", [2024, 202401, 20240230, 0, np.inf, 1e300])
def test_a_number_that_is_not_a_date_is_refused_with_the_column_name(number):
    with pytest.raises(LeaffoldError, match="Column 'x' held dates from 2023 to 2024"):
        normalize_values(DAYS, [1706659200.0, number], "date")


def test_a_number_is_ambiguous_if_the_training_dates_span_1970():
    with pytest.raises(LeaffoldError, match="could be Unix seconds or Unix milliseconds"):
        normalize_values(pd.date_range("1950", "2000", periods=200), [432_000_000], "date")
    with_placeholder = pd.concat([DAYS, DAYS, pd.Series([pd.Timestamp("1900-01-01")])])
    assert normalize_values(with_placeholder, [1706659200], "date") == [1706659200]


@pytest.mark.parametrize("encoding", DATE_ENCODERS)
def test_dates_in_a_numeric_column_get_the_training_encoding(encoding):
    numbers = DATE_ENCODERS[encoding](DAYS)
    for dates in (DAYS, DAYS.astype(str)):
        assert normalize_values(numbers, dates, "numeric") == numbers.tolist()
    milliseconds = DATE_ENCODERS["milliseconds"](DAYS)
    assert normalize_values(numbers, milliseconds, "time", time_column="x") == numbers.tolist()


def test_a_column_of_other_numbers_refuses_dates_and_takes_mixed_strings():
    with pytest.raises(LeaffoldError, match="Column 'x' holds dates"):
        normalize_values([1.5, 2.5], DAYS, "numeric")
    assert normalize_values([1.5, 2.5], ["TRUE", "01.50"], "numeric") == [1, 1.5]


def test_encoded_times_are_routed_to_the_same_folds():
    frame = make_frame()
    model = fit_core(frame, label="y", text="note", time="day", **FAST_CONFIG)
    actual = model.transform(frame.assign(day=DATE_ENCODERS["YYYYMMDD"](frame.day)))
    pd.testing.assert_frame_equal(actual, model.transform(frame))


def test_a_timestamp_is_the_same_number_in_any_unit():
    times = pa.array(1_700_000_000_000_000 + np.random.default_rng(0).integers(10**9, size=200), pa.timestamp("us"))
    np.testing.assert_array_equal(values.to_float64(times.cast(pa.timestamp("ns")), "x"), values.to_float64(times, "x"))
