import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder, TrainValidationSplit
from sklearn.linear_model import LogisticRegression as SklearnLogisticRegression
from sklearn.metrics import roc_auc_score

from leaffold import LeaffoldError
from leaffold.core.data.frames import to_arrow
from leaffold.demo import products
from leaffold.ml import LeafEncoder, LeafEncoderModel, Leaffold, LeaffoldModel, TextScorer

FEW_TREES = {"blocks": [{"library": "xgboost", "trees": 30, "depth": 6}]}
FAST_PARAMS = {"leaves_blocks": [], "booster_n_estimators": 30, "head_select": False}


def make_noise_table(row_count=1200):
    """Return distinct rows with random labels, which a model can only memorize."""
    random = np.random.default_rng(0)
    words = [" ".join(f"w{word}" for word in random.integers(5000, size=12)) for _ in range(row_count)]
    frame = pd.DataFrame(random.normal(size=(row_count, 4)), columns=["a.b", "c", "d", "e"])
    return frame.assign(
        note=words, label=random.integers(2, size=row_count), site=np.arange(row_count) // 3, day=np.arange(row_count)
    )


def compute_held_out_auc(vectors, labels):
    """Train a downstream classifier on half of the rows, and return its AUC on the other half."""
    learner = SklearnLogisticRegression().fit(vectors[::2], labels[::2])
    return roc_auc_score(labels[1::2], learner.decision_function(vectors[1::2]))


@pytest.fixture(scope="module")
def noise_pipeline(spark):
    df = spark.createDataFrame(make_noise_table().drop(columns=["site", "day"]))
    stages = [
        TextScorer(text="note"),
        LeafEncoder(text="note", leaves=FEW_TREES),
        VectorAssembler(inputCols=["note_score", "leaves"], outputCol="features"),
        LogisticRegression(maxIter=3),
    ]
    model = Pipeline(stages=stages).fit(df)
    return df, model, model.transform(df).toPandas()


def test_text_scores_of_the_fitted_rows_show_no_signal_in_noise(noise_pipeline):
    _, model, rows = noise_pipeline
    featurizer = model.stages[0].fitted
    in_sample = featurizer.add_features(
        to_arrow(rows[list(featurizer.schema.roles)]), np.full(len(rows), featurizer.folds.refit_model_index)
    )
    assert roc_auc_score(rows.label, rows.note_score) < 0.56
    assert roc_auc_score(rows.label, in_sample["note_score"]) > 0.8


def test_leaves_of_the_fitted_rows_show_no_signal_in_noise(noise_pipeline, monkeypatch):
    df, model, rows = noise_pipeline
    vectors = np.array([vector.toArray() for vector in rows.leaves])
    encoder = model.stages[1]
    assert set(vectors.sum(axis=1)) == {0, 30}
    assert compute_held_out_auc(vectors, rows.label) < 0.58
    monkeypatch.setattr(encoder.fitted.leaves, "mode", "hybrid")
    control = encoder.transform(df).toPandas()
    assert compute_held_out_auc(np.array([vector.toArray() for vector in control.leaves]), control.label) > 0.62


def test_every_new_row_gets_a_leaf_in_every_tree(spark, noise_pipeline):
    new_rows = spark.createDataFrame(
        make_noise_table(100).assign(note=lambda frame: frame.note + " new").drop(columns="label")
    )
    assert {row.leaves.numNonzeros() for row in noise_pipeline[1].transform(new_rows).collect()} == {30}


def test_stages_keep_the_input_and_do_not_learn_from_each_other(noise_pipeline):
    df, model, rows = noise_pipeline
    pd.testing.assert_frame_equal(rows.iloc[:, : len(df.columns)], df.toPandas())
    assert set(model.stages[1].fitted.featurizer.schema.roles) == set(df.columns) - {"label"}


def test_a_saved_pipeline_gives_the_same_rows(noise_pipeline, tmp_path):
    df, model, rows = noise_pipeline
    model.save(str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(str(tmp_path / "pipeline"))
    pd.testing.assert_frame_equal(loaded.transform(df).toPandas(), rows)
    assert loaded.stages[1].getOrDefault("leaves") == FEW_TREES
    with pytest.raises(LeaffoldError, match="not a LeaffoldModel"):
        LeaffoldModel.load(str(next((tmp_path / "pipeline" / "stages").glob("0_*"))))


@pytest.mark.slow
@pytest.mark.parametrize("folds", [{"group": "site", "ignore": "day"}, {"time": "day", "ignore": "site"}])
def test_leaves_are_withheld_from_the_seen_rows_with_groups_or_time(spark, folds, tmp_path):
    df = spark.createDataFrame(make_noise_table())
    LeafEncoder(text="note", leaves=FEW_TREES, outputCol="v", **folds).fit(df).save(str(tmp_path / "stage"))
    model = LeafEncoderModel.load(str(tmp_path / "stage"))
    assert (
        sum(not row.v.numNonzeros() for row in model.transform(df).collect())
        == len(model.fitted.leaves.seen_rows.feature_keys)
        > 400
    )


@pytest.mark.slow
def test_cross_validation_picks_from_a_grid_and_saves(spark, tmp_path):
    df = spark.createDataFrame(products(1500))
    estimator = Leaffold(label="clicked", **FAST_PARAMS)
    grid = ParamGridBuilder().addGrid(estimator.ignore, ["description", []]).build()
    evaluator = MulticlassClassificationEvaluator(labelCol="clicked", metricName="logLoss")
    tuner = CrossValidator(
        estimator=Pipeline(stages=[estimator]), estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, seed=0
    )
    tuned = tuner.setCollectSubModels(True).fit(df)
    assert tuned.avgMetrics[1] < tuned.avgMetrics[0] - 0.02
    assert tuned.bestModel.stages[0].model.metrics["roles"]["description"] == "text"
    assert set(tuned.subModels[0][1].stages[0].fitted.inputs) == {"description", "category", "price", "rating"}

    tuned.save(str(tmp_path / "tuned"))
    scored = CrossValidatorModel.load(str(tmp_path / "tuned")).transform(df)
    assert_df_equality(scored, tuned.transform(df))
    rows = tuned.bestModel.stages[0].model.predict(df.toPandas())
    auc = BinaryClassificationEvaluator(labelCol="clicked", numBins=0).evaluate(scored)
    assert auc == pytest.approx(roc_auc_score(rows.clicked, np.stack(rows.probability)[:, 1]), abs=1e-6)


@pytest.mark.slow
def test_validation_of_the_whole_model_shows_no_signal_in_noise(spark):
    df = spark.createDataFrame(make_noise_table(2400).drop(columns=["site", "day"]))
    overfitting_params = {"max_depth": 8, "learning_rate": 0.5, "min_child_weight": 1, "early_stopping_rounds": 0}
    estimator = Leaffold(text="note", booster=overfitting_params, **FAST_PARAMS)
    evaluator = BinaryClassificationEvaluator()
    tuned = TrainValidationSplit(estimator=estimator, estimatorParamMaps=[{}], evaluator=evaluator, seed=0).fit(df)
    assert tuned.validationMetrics[0] < 0.57
    assert evaluator.evaluate(tuned.transform(df)) > 0.6


@pytest.mark.slow
def test_text_scores_and_leaves_do_not_leak_inside_a_cross_validator(spark):
    df = spark.createDataFrame(make_noise_table(1600).drop(columns=["site", "day"]))
    learner = LogisticRegression(maxIter=3)
    stages = [
        TextScorer(text="note"),
        LeafEncoder(text="note", leaves=FEW_TREES),
        VectorAssembler(inputCols=["note_score", "leaves"], outputCol="features"),
    ]
    tuner = CrossValidator(
        estimator=Pipeline(stages=[*stages, learner]),
        estimatorParamMaps=[{}],
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
        collectSubModels=True,
    )
    for (model,) in tuner.fit(df).subModels:
        assert set(model.stages[0].fitted.schema.roles) == set(df.columns) - {"label"}
        # These are the rows that the last stage learnt from.
        rows = model.stages[-1].summary.predictions.select("label", "note_score", "leaves").toPandas()
        assert roc_auc_score(rows.label, rows.note_score) < 0.57
        assert compute_held_out_auc(np.array([vector.toArray() for vector in rows.leaves]), rows.label) < 0.59


@pytest.mark.slow
def test_two_whole_models_share_a_pipeline(spark):
    df = spark.createDataFrame(products(600))
    stages = [
        Leaffold(label="category", text="description", **FAST_PARAMS),
        Leaffold(label="price", predictionCol="fair_price", **FAST_PARAMS | {"booster_n_estimators": 200}),
    ]
    scored = Pipeline(stages=stages).fit(df).transform(df)
    assert scored.columns == [*df.columns, "prediction", "probability", "rawPrediction", "fair_price"]
    assert scored.where("prediction = category").count() > 570
    assert RegressionEvaluator(labelCol="price", predictionCol="fair_price", metricName="r2").evaluate(scored) > 0.4


def test_a_key_outranks_its_section_which_outranks_conf(spark, tmp_path):
    conf = {"label": "y", "folds": {"count": 3, "seed": 1, "holdout": 0.3}}
    Leaffold(conf=conf, folds={"count": 4, "seed": 2}, folds_count=np.int64(6)).save(str(tmp_path / "stage"))
    config = Leaffold.load(str(tmp_path / "stage"))._build_config()
    assert (config.label, config.folds.count, config.folds.seed, config.folds.holdout) == ("y", 6, 2, 0.3)


def test_an_unknown_param_suggests_the_nearest():
    with pytest.raises(LeaffoldError, match="Did you mean 'booster_max_depth'"):
        TextScorer(booster_maxdepth=3)
