import datetime
from decimal import Decimal

import pytest

from leaffold.config import make_config
from leaffold.errors import LeaffoldError
from leaffold.pipeline import label_statistics
from leaffold.pipeline import profile as profile_module
from leaffold.pipeline.profile import profile_table


def create_profile(df, **settings):
    return profile_table(df, make_config(None, {"label": "y"} | settings))


def test_roles_from_a_sample_are_confirmed_on_the_whole_table(spark):
    """The sample holds one row in ten, and so misses the outliers."""
    expressions = {
        "numbers": "string(id % 500)",
        "days": "string(date_add(date'2020-01-01', int(id % 30)))",
        "same": "'a'",
    }
    mixed = [
        f"if(id = {row}, 'unknown', {expression}) AS mixed_{name}"
        for row, (name, expression) in enumerate(expressions.items())
    ]
    clean = [f"{expression} AS {name}" for name, expression in expressions.items()]
    df = spark.range(100_000).selectExpr(
        "id + 5000000 AS ticket", "id % 2 AS y", "double(null) AS empty", *clean, *mixed
    )
    profile = create_profile(df)
    assert profile.roles == {
        **{"ticket": "id", "y": "label", "numbers": "numeric", "days": "date", "same": "ignore", "empty": "ignore"},
        **{f"mixed_{name}": "categorical" for name in expressions},
    }
    assert profile.ignored == {"empty": "it is empty", "same": "it has one value"}
    reordered = create_profile(df.select(df.columns[::-1]).repartition(3))
    assert (list(reordered.roles.items()), reordered.digest) == (list(profile.roles.items()), profile.digest)


def test_a_nested_column_is_used_or_reported(spark):
    df = spark.range(50).selectExpr(
        "id % 2 AS y",
        "array('a', string(id)) AS tags",
        "if(id = 0, null, array(double(id), 1.0d)) AS embedding",
        "array_repeat(1.0d, int(id)) AS ragged",
        "named_struct('a', id) AS record",
        "map('a', id) AS pairs",
        "binary(string(id)) AS picture",
    )
    profile = create_profile(df)
    assert (profile.roles["tags"], profile.roles["embedding"]) == ("text", "vector")
    assert set(profile.ignored) == {"ragged", "record", "pairs", "picture"}
    assert profile.ignored["record"] == "leaffold cannot learn from struct<a:bigint>"


@pytest.mark.parametrize(
    ("dtype", "labels", "classes"),
    [
        ("string", ["007", "7", "", " "], ["007", "7"]),
        ("boolean", [True, False, None, None], [False, True]),
        ("double", [1.0, 0.0, float("nan"), None], [0.0, 1.0]),
        ("decimal(38,0)", [Decimal(2**60 + 1), Decimal(-1), None, None], [-1, 2**60 + 1]),
        ("date", [datetime.date(2024, 1, 1), datetime.date(2023, 1, 1), None, None], ["2023-01-01", "2024-01-01"]),
    ],
)
def test_rows_without_a_label_are_left_out_and_counted(spark, dtype, labels, classes):
    profile = create_profile(
        spark.createDataFrame([(label, 1.0) for label in labels], f"y {dtype}, x double"), numeric="x"
    )
    assert (repr(profile.target.classes), profile.row_count, profile.unlabelled_count) == (repr(classes), 2, 2)


@pytest.mark.parametrize("given", [{}, {"numeric": "x"}])
def test_a_quantity_with_many_values_counts_every_row(spark, given):
    profile = create_profile(spark.range(5000).selectExpr("id / 7 AS y", "id % 9 AS x"), **given)
    assert (profile.target.task_name, profile.row_count) == ("regression", 5000)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (["concat('c', id) AS y", "id % 9 AS x"], {}, "more than 1,000 classes"),
        (["concat('c', id) AS y", "id % 9 AS x"], {"numeric": "x"}, "more than 1,000 classes"),
        (["int(null) AS y", "id % 9 AS x"], {}, "No row has a value for the label"),
        (["array(id) AS y", "id AS x"], {}, "must hold numbers, strings or booleans"),
        (["id % 2 AS y", "id", "1 AS x"], {}, "No column is left.*'id': id.*'x': it has one value"),
        (["id % 2 AS y", "id % 9 AS Prediction"], {}, "column named 'Prediction'"),
        (["id % 2 AS y", "map(1, id) AS x"], {"numeric": "x"}, "cannot serve as numeric"),
        (["id % 2 AS y", "repeat('ab', if(id = 5, 501, 1)) AS x"], {"text": "x"}, "A text in 'x' takes 1,002 bytes"),
    ],
)
def test_a_table_that_cannot_be_fitted_is_refused_before_any_training(spark, monkeypatch, columns, settings, message):
    monkeypatch.setattr(label_statistics, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(LeaffoldError, match=message):
        create_profile(spark.range(2000).selectExpr(*columns), **settings)


def test_too_many_columns_are_refused_without_reading_a_row(spark, tmp_path):
    schema = "y int" + "".join(f", x{index} double" for index in range(10_000))
    (tmp_path / "t.parquet").write_text("Reading this would fail.")
    df = spark.read.schema(schema).parquet(str(tmp_path / "t.parquet"))
    with pytest.raises(LeaffoldError, match="10,001 columns, and the limit is 10,000"):
        create_profile(df)


@pytest.mark.parametrize(("class_count", "settings"), [(2, {}), (2, {"text": "review"}), (3, {})])
def test_text_scores_past_the_column_limit_are_refused_before_the_aggregation(
    spark, monkeypatch, class_count, settings
):
    columns = [f"id % {class_count} AS y", "concat('this is sentence number ', id) AS review"]
    df = spark.range(100).selectExpr(*columns, "concat('c', id % 3) AS kind", "id / 7 AS x")
    column_count = 5 if class_count == 2 else 7
    monkeypatch.setattr(profile_module, "_WIDE_TABLE_COLUMNS", 2)
    monkeypatch.setattr(profile_module, "MAX_COLUMNS", column_count)
    assert create_profile(df, **settings).roles["review"] == "text"
    monkeypatch.setattr(profile_module, "MAX_COLUMNS", column_count - 1)
    monkeypatch.setattr(
        profile_module, "compute_label_statistics", lambda *_: pytest.fail("The whole table was aggregated.")
    )
    with pytest.raises(LeaffoldError, match=f"{column_count} columns with its text scores"):
        create_profile(df, **settings)
