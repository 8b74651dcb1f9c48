"""Whole fits on real Spark."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

import leaffold
from leaffold import LeaffoldError
from leaffold.demo import products

LEAVES = ["leaves_xgboost", "leaves_lightgbm"]
FAST_SETTINGS = {"leaves": {"blocks": []}, "booster": {"n_estimators": 20}, "head": {"select": False}}


def stack_rows(column):
    return np.stack(column.to_numpy())


@pytest.fixture(scope="module")
def fitted(spark, tmp_path_factory):
    frame, out = products(3000), tmp_path_factory.mktemp("fit")
    frame.loc[::50, ["description", "category", "price"]] = None
    frame.to_parquet(data := tmp_path_factory.mktemp("data") / "products.parquet")
    df = spark.read.parquet(str(data))
    return frame, df, leaffold.fit(df, label="clicked", out=out, workers=2), out


def test_a_fit_writes_its_four_outputs(fitted):
    *_, out = fitted
    assert {path.name for path in out.iterdir() if path.name[0] != "_"} == {
        "model",
        "features",
        "metrics.json",
        "report.html",
    }
    metrics = json.loads((out / "metrics.json").read_text())
    roles = {
        "product_id": "id",
        "description": "text",
        "category": "categorical",
        "price": "numeric",
        "rating": "numeric",
    }
    assert metrics["roles"] == roles | {"clicked": "label"}
    low, high = metrics["holdout"]["intervals"]["auc"]
    assert metrics["holdout_without_text"]["auc"] < low < metrics["holdout"]["auc"] < high
    assert metrics["trees"] == len(fitted[2].fitted.head.forest.leaf_counts)
    assert {"text", "leaves_fit", "leaves_emit", "train"} <= set(metrics["seconds"])


def test_the_feature_table_reads_with_plain_sql_and_pandas(spark, fitted):
    frame, df, _, out = fitted
    features = spark.sql(f"SELECT * FROM parquet.`{out}/features`")
    input_columns = ["product_id", "clicked", "category", "price", "rating"]
    assert_df_equality(features.select(input_columns), df.select(input_columns), ignore_row_order=True)
    assert [dict(features.dtypes)[name] for name in LEAVES] == ["array<smallint>"] * 2
    features = pd.read_parquet(out / "features")
    assert len(features) == len(frame)
    assert set(features.fold[features.split == "train"]) == set(range(5))
    assert features.description_score.between(0, 1).all()
    assert features.leaves_xgboost.isna().equals(features.seen_by_leaves.rename("leaves_xgboost"))
    assert features.seen_by_leaves.groupby(features.split).mean().round(1).to_dict() == {"holdout": 0, "train": 0.5}


def test_transform_on_the_training_rows_repeats_the_feature_table(fitted):
    frame, df, model, out = fitted
    features = pd.read_parquet(out / "features").sort_values("product_id", ignore_index=True)
    for result in (model.transform(frame), model.transform(df).toPandas().sort_values("product_id", ignore_index=True)):
        assert list(result) == [name for name in features if name not in ("clicked", "fold", "split")]
        for name in ("description_score", "joint_score"):
            np.testing.assert_allclose(result[name], features[name], atol=1e-6)
        is_seen = features.seen_by_leaves
        assert result.seen_by_leaves.equals(is_seen)
        for name in LEAVES:
            assert list(result[name].isna()) == list(is_seen)
            np.testing.assert_array_equal(stack_rows(result[name][~is_seen]), stack_rows(features[name][~is_seen]))


def test_spark_pandas_and_a_reloaded_model_agree(fitted):
    frame, df, model, out = fitted
    expected = model.predict(frame)
    on_spark = model.predict(df.repartition(3))
    assert_df_equality(on_spark.select(df.columns), df, ignore_row_order=True)
    one_by_one = pd.concat([model.predict(frame[index : index + 1]) for index in range(5)])
    for result in (
        on_spark.toPandas().sort_values("product_id"),
        leaffold.load(out / "model").predict(frame),
        one_by_one,
    ):
        np.testing.assert_allclose(
            stack_rows(result.probability), stack_rows(expected.probability)[: len(result)], atol=1e-6
        )
        np.testing.assert_array_equal(result.prediction, expected.prediction[: len(result)])
    assert roc_auc_score(frame.clicked, stack_rows(expected.probability)[:, 1]) > 0.8
    assert model.predict(frame[:0]).shape == (0, frame.shape[1] + 2)


def test_scoring_needs_neither_pyspark_nor_a_tree_library(fitted):
    frame, _, model, out = fitted
    program = f"""
import sys
sys.modules.update(pyspark=None, xgboost=None, lightgbm=None)
import leaffold, leaffold.demo
model, rows = leaffold.load({str(out / "model")!r}), leaffold.demo.products(3000)[1:2]
features = model.transform(rows.assign(product_id=-1, price=1))
print(model.predict(rows).probability[1][1], len(features.leaves_lightgbm[1]))
"""
    probability, trees = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (float(probability), trees) == (pytest.approx(model.predict(frame).probability[1][1]), "100")


def test_partitioning_changes_neither_folds_nor_model(spark, fitted, tmp_path):
    frame, df, *_ = fitted
    models = [
        leaffold.fit(df.repartition(n), label="clicked", out=tmp_path / str(n), workers=2, **FAST_SETTINGS)
        for n in (1, 17)
    ]
    first, second = (
        spark.read.parquet(f"{tmp_path}/{n}/features").select("product_id", "fold", "split") for n in (1, 17)
    )
    assert_df_equality(first, second, ignore_row_order=True)
    np.testing.assert_array_equal(*(stack_rows(model.predict(frame).probability) for model in models))


def test_one_worker_and_two_give_the_same_folds_and_text_scores(fitted):
    frame, df, on_two, _ = fitted
    on_one = leaffold.fit(df, label="clicked", workers=1, **FAST_SETTINGS)
    np.testing.assert_allclose(*(model.transform(frame).description_score for model in (on_one, on_two)), atol=1e-3)


def test_random_labels_on_repeated_rows_show_no_signal(spark, tmp_path):
    random = np.random.default_rng(0)
    text = [" ".join(f"w{word}" for word in random.integers(20_000, size=8)) for _ in range(2000)]
    frame = pd.concat(
        [pd.DataFrame({"text": text, "x": random.normal(size=2000), "y": random.integers(2, size=2000)})] * 3
    )
    model = leaffold.fit(frame, label="y", out=tmp_path, workers=2, **{"leaves.blocks": []})
    features = pd.read_parquet(tmp_path / "features")
    for name in ("text_score", "joint_score"):
        assert abs(roc_auc_score(features.y, features[name]) - 0.5) < 0.05
        assert abs(roc_auc_score(frame.y, model.transform(frame)[name]) - 0.5) < 0.05
    assert abs(model.metrics["holdout"]["auc"] - 0.5) < 0.1
    in_sample = model.fitted.featurizer.add_features(
        leaffold.core.data.frames.to_arrow(frame), np.full(len(frame), model.fitted.featurizer.folds.refit_model_index)
    )
    assert roc_auc_score(frame.y, in_sample["text_score"]) > 0.9


def test_multiclass_returns_the_original_labels(spark, tmp_path):
    frame = products(900).drop(columns="clicked")
    model = leaffold.fit(frame, label="category", out=tmp_path, leaves={"mode": "hybrid"}, booster={"n_estimators": 20})
    assert model.classes == ["audio", "garden", "kitchen", "outdoor"]
    features = pd.read_parquet(tmp_path / "features")
    np.testing.assert_allclose(
        features[[f"description_score_{name}" for name in model.classes]].sum(axis=1), 1, atol=1e-5
    )
    assert features[LEAVES].notna().all(axis=None)
    scored = model.predict(spark.createDataFrame(frame))
    assert scored.where(F.col("prediction") != F.col("category")).count() == 0


def test_regression_without_text_works(spark):
    frame = products(1500)[["category", "rating", "price"]].assign(price=lambda f: np.log(f.price))
    model = leaffold.fit(frame, label="price")
    assert model.metrics["holdout"]["rmse"] == pytest.approx(0.4, abs=0.06)
    scored = model.predict(spark.createDataFrame(frame)).toPandas()
    assert list(scored) == [*frame, "prediction"]
    np.testing.assert_allclose(scored.prediction, model.predict(frame).prediction, atol=1e-6)


def test_three_rows_fit_and_score_with_a_warning(spark, tmp_path, capsys):
    frame = products(3).assign(clicked=[0, 1, 0])
    model = leaffold.fit(frame, label="clicked", out=tmp_path)
    assert "too small to validate" in capsys.readouterr().err
    assert not model.metrics["holdout"]
    np.testing.assert_allclose(stack_rows(model.predict(frame).probability).sum(axis=1), 1)
    assert len(pd.read_parquet(tmp_path / "features")) == 3


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda df: df, {"label": "clickd"}, "no column 'clickd'.*Did you mean 'clicked'"),
        (lambda df: df.where("clicked = 1"), {}, "only one class"),
        (lambda df: df.where("false"), {}, "no rows"),
        (lambda df: df.withColumn("fold", F.col("price")), {}, "column named 'fold'"),
        (lambda df: df, {"numeric": "category"}, "'category' must hold numbers"),
    ],
)
def test_bad_input_gets_one_clear_line(fitted, change, settings, message):
    with pytest.raises(LeaffoldError, match=message) as caught:
        leaffold.fit(change(fitted[1]), **{"label": "clicked"} | settings)
    assert "\n" not in str(caught.value)
