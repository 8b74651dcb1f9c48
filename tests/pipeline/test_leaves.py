"""Leaves and the heads that learn from them, in whole fits on real Spark."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from leaf_fits import SMALL_FIT_SETTINGS, compute_loss, make_interaction_table, needs_torch, predict_scores
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import functions as F

import leaffold
from leaffold import LeaffoldError
from leaffold.pipeline import head_stage, text_stage

TABLE = make_interaction_table(1500)
NEW_ROWS = make_interaction_table(2000, seed=1)
slow = pytest.mark.slow


def fit_table(spark, label="binary", **settings):
    unused = [name for name in ("binary", "multiclass", "regression", "day", "shop") if name != label]
    return leaffold.fit(spark.createDataFrame(TABLE), label, id="id", ignore=unused, **SMALL_FIT_SETTINGS | settings)


def read_features(out):
    return pd.read_parquet(out / "features").sort_values("id", ignore_index=True)


@pytest.mark.parametrize(
    ("settings", "mode", "seen_fraction"),
    [
        ({"group": "shop", "leaves.split": 0.3}, "held_out", 0.3),
        ({"time": "day", "head.kind": "linear"}, "hybrid", 0.5),
        pytest.param({"leaves.mode": "in_sample"}, "in_sample", 1, marks=slow),
        pytest.param({"leaves.mode": "in_sample", "head.kind": "linear"}, "in_sample", 0.8, marks=slow),
    ],
)
def test_the_feature_table_marks_exactly_the_rows_that_the_trees_saw(spark, tmp_path, settings, mode, seen_fraction):
    model = fit_table(spark, out=tmp_path, **settings)
    table = read_features(tmp_path)
    is_seen = table.seen_by_leaves
    is_training = table.split == "train"
    assert model.metrics["leaves"]["mode"] == mode
    assert is_seen[is_training].mean() == pytest.approx(seen_fraction, abs=0.03) and not is_seen[~is_training].any()
    assert (table.leaves_xgboost.isna() == (is_seen & (mode == "held_out"))).all()
    if "group" in settings:
        assert (table.groupby("shop").seen_by_leaves.nunique() == 1).all()
    if "time" in settings:
        assert table.day[is_seen].max() < table.day[~is_seen].min()
    transformed = model.transform(TABLE)
    assert transformed.seen_by_leaves.equals(is_seen)
    assert transformed.leaves_xgboost.isna().equals(table.leaves_xgboost.isna())
    model.fitted.leaves.mode = "hybrid"
    ids = np.stack(model.transform(TABLE).leaves_xgboost)
    has_leaves = table.leaves_xgboost.notna()
    np.testing.assert_array_equal(np.stack(table.leaves_xgboost[has_leaves]), ids[has_leaves])
    rules = model.rules().query("tree == 3").set_index("leaf")
    counted = TABLE.binary[is_seen].groupby(ids[is_seen, 3]).agg(["size", "mean"])
    np.testing.assert_allclose(rules[["rows", "label_mean"]], counted)
    assert str(model.rule("xgboost", 3, 1)) == rules.rule[1]


@slow
def test_a_capped_sample_of_time_skips_the_block_without_scores(spark, tmp_path):
    model = fit_table(spark, out=tmp_path, time="day", **{"leaves.sample": 200})
    table = read_features(tmp_path)
    assert table.seen_by_leaves[table.fold == 0].all()
    assert model.rules().query("tree == 0").rows.sum() == table.seen_by_leaves[table.fold > 0].sum() > 150


@pytest.mark.parametrize("output", ["columns", "one_hot"])
def test_every_output_format_holds_the_same_ids_in_features_spark_and_pandas(spark, tmp_path, output):
    model = fit_table(spark, out=tmp_path, **{"leaves.output": output})
    written = spark.read.parquet(str(tmp_path / "features")).orderBy("id")
    transformed, local = model.transform(spark.createDataFrame(TABLE)).orderBy("id"), model.transform(TABLE)
    assert transformed.columns == list(local.columns)
    model.fitted.leaves.output = "array"
    model.fitted.leaves.mode = "hybrid"
    ids, is_seen = np.stack(model.transform(TABLE).leaves_xgboost), read_features(tmp_path).seen_by_leaves.to_numpy()
    if output == "columns":
        names = [f"leaves_xgboost_{tree}" for tree in range(12)]
        assert dict(written.dtypes)[names[0]] == "smallint"
        for frame in (written.select(names).toPandas(), transformed.select(names).toPandas(), local[names]):
            np.testing.assert_array_equal(frame.astype(float), np.where(is_seen[:, None], np.nan, ids))
        return
    counts = model.fitted.leaves.blocks[0].leaf_counts
    expected = np.hstack([np.eye(count)[column] for count, column in zip(counts, ids.T, strict=True)])
    assert written.schema["leaves_xgboost"].dataType == VectorUDT()
    for frame in (written, transformed):
        vectors = [row.leaves_xgboost for row in frame.collect()]
        assert [vector is None for vector in vectors] == is_seen.tolist()
        np.testing.assert_array_equal(
            [vector.toArray() for vector in vectors if vector is not None], expected[~is_seen]
        )
    assert local.leaves_xgboost.isna().tolist() == is_seen.tolist()
    np.testing.assert_array_equal([row.toarray()[0] for row in local.leaves_xgboost[~is_seen]], expected[~is_seen])


def test_an_external_model_gives_ids_for_every_row_and_feeds_the_head(spark, tmp_path):
    external = lightgbm.LGBMRegressor(n_estimators=8, learning_rate=0.5, verbose=-1, n_jobs=1)
    external.fit(NEW_ROWS[["a", "b", "day"]], NEW_ROWS.regression).booster_.save_model(tmp_path / "external.txt")
    blocks = [{"model": str(tmp_path / "external.txt"), "name": "external"}, {"trees": 2, "columns": ["kind"]}]
    fit_table(
        spark, out=tmp_path / "out", **{"leaves.blocks": blocks, "leaves.mode": "held_out", "head.kind": "linear"}
    )
    (tmp_path / "external.txt").unlink()
    table, expected = read_features(tmp_path / "out"), external.predict(TABLE[["a", "b", "day"]], pred_leaf=True)
    for actual_ids, expected_ids in zip(np.stack(table.leaves_external).T, expected.T, strict=True):
        assert len(set(zip(actual_ids, expected_ids, strict=True))) == len(set(actual_ids)) == len(set(expected_ids))
    assert table.leaves_xgboost.isna().any()
    assert compute_loss(leaffold.load(tmp_path / "out" / "model"), make_interaction_table(1000, seed=2)) < 0.35


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"leaves.blocks": [{"columns": ["kinds"]}]}, "column 'kinds'.*Did you mean 'kind'"),
        ({"leaves.blocks": [{"columns": ["id"]}]}, "column 'id'"),
        ({"leaves.blocks": [{"model": "nowhere.json"}]}, "nowhere.json"),
    ],
)
def test_a_bad_block_is_reported_before_any_training(spark, monkeypatch, settings, message):
    monkeypatch.delattr(text_stage, "plan_text_stage")
    with pytest.raises(LeaffoldError, match=message):
        fit_table(spark, **settings)


@needs_torch
@pytest.mark.parametrize(
    ("label", "settings", "one_is_empty"),
    [
        ("binary", {"head.kind": "blend"}, False),
        pytest.param("regression", {"head.kind": "boosted_leafnet"}, False, marks=slow),
        pytest.param("multiclass", {"head.kind": "blend", "head.leaves": "score"}, True, marks=slow),
        pytest.param(
            "regression", {"head.kind": "blend", "head.leaves": "categories", "time": "day"}, True, marks=slow
        ),
    ],
)
def test_two_workers_give_the_loss_of_one(spark, monkeypatch, label, settings, one_is_empty):
    one_worker = fit_table(spark, label, workers=1, **settings)
    if one_is_empty:
        run = head_stage.run_on_workers
        monkeypatch.setattr(
            head_stage, "run_on_workers", lambda df, work, allocation, *_: run(df, work, allocation, F.lit(0), [])
        )
    two_workers = fit_table(spark, label, workers=2, **settings)
    assert compute_loss(two_workers, NEW_ROWS) == pytest.approx(compute_loss(one_worker, NEW_ROWS), rel=0.06)
    rows = spark.createDataFrame(NEW_ROWS[:100])
    predicted = two_workers.predict(rows).toPandas()
    scores = np.stack(predicted.probability) if two_workers.classes else predicted.prediction
    np.testing.assert_allclose(scores, predict_scores(two_workers, NEW_ROWS[:100]), rtol=1e-4)
    embeddings = (
        two_workers.transform(rows, embeddings=True).toPandas(),
        two_workers.transform(NEW_ROWS[:100], embeddings=True),
    )
    np.testing.assert_allclose(*(np.stack(frame.leaf_embedding) for frame in embeddings), atol=1e-6)
