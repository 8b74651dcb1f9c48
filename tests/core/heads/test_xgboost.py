from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xgboost
from core_fits import PRODUCT_ROLES, fit_core, fit_features

from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.core.data.frames import to_arrow
from leaffold.core.heads.base import HeadFeatures
from leaffold.core.heads.xgboost import fitting
from leaffold.core.heads.xgboost.learner import XGBoostLearner
from leaffold.core.heads.xgboost.trainer import XGBoostTrainer
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.target import Target
from leaffold.demo import products

ROLES = PRODUCT_ROLES | {"head.kind": "xgboost"}


def make_table(task, row_count=1500):
    frame = products(row_count)
    label = {
        "binary": frame.clicked,
        "multiclass": frame.clicked + (frame.rating > 3),
        "regression": frame.clicked + frame.price,
    }
    return frame.assign(clicked=label[task])


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_saved_booster_scores_identically_in_plain_xgboost(task):
    frame = make_table(task)
    fitted = fit_core(frame, **ROLES, task=task, **{"head.select": False}).fitted
    head = fitted.head
    table = fitted.compute_serving_features(to_arrow(frame))
    booster = xgboost.Booster(model_file=bytearray(head.booster.content))
    base_margins = head.compute_base_margins(table)
    matrix = xgboost.DMatrix(
        head.encoder.to_matrix(table),
        base_margin=base_margins,
        feature_types=booster.feature_types,
        enable_categorical=True,
    )
    assert head.base_margin_columns
    expected = booster.predict(matrix, output_margin=True).reshape(base_margins.shape)
    np.testing.assert_allclose(head.predict_margins(table), expected, atol=1e-3)


def test_on_many_rows_a_validated_booster_gives_the_holdout_metrics(monkeypatch):
    retrained = fit_core(products(4000), **ROLES)
    monkeypatch.setattr(fitting, "_LARGE_ROW_COUNT", 1000)
    reused = fit_core(products(4000), **ROLES)
    for key in ("holdout", "holdout_without_text"):
        assert 0 < abs(reused.metrics[key]["log_loss"] - retrained.metrics[key]["log_loss"]) < 0.01
    assert reused.fitted.head.booster.content == retrained.fitted.head.booster.content


def test_validation_selects_from_a_list_of_values():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.uniform(-1, 1, (2000, 2)), columns=["a", "b"]).assign(
        y=lambda table: table.a * table.b > 0
    )
    booster = {"max_depth": [1, 4], "eta": [0.3], "n_estimators": [2, 60]}
    metrics = fit_core(frame, label="y", numeric=["a", "b"], booster=booster).metrics
    trials = metrics["cross_validation"]["trials"]
    assert [(trial["params"], len(trial["curve"])) for trial in trials] == [
        ({"max_depth": 1}, 60),
        ({"max_depth": 4}, 60),
    ]
    assert (metrics["booster"]["max_depth"], metrics["booster"]["learning_rate"], metrics["trees"]) == (4, 0.3, 60)
    assert metrics["holdout"]["auc"] > 0.98


def test_the_search_stops_at_its_timeout():
    booster = {"max_depth": [2, 3, 4], "search_seconds": 1e-6}
    search = fit_core(products(500), **ROLES, booster=booster).metrics["cross_validation"]
    assert (len(search["trials"]), search["untried"]) == (1, 2)


def test_an_optional_group_is_used_only_if_it_lowers_the_loss():
    random = np.random.default_rng(0)
    timestamps = random.integers(10**9, 2 * 10**9, 3000)
    frame = products(3000).assign(at=timestamps, clicked=(timestamps % 86_400 > 43_200).astype(int))
    metrics = fit_core(frame, **ROLES | {"numeric": ["at"]}).metrics
    assert metrics["choices"]["dates"]["used"]
    assert metrics["choices"]["dates"]["loss_with"] < metrics["choices"]["dates"]["loss_without"] / 2
    assert "at_hour" in metrics["head_columns"]
    for group, column in (("lengths", "description_length"), ("joint", "joint_score")):
        choice = metrics["choices"][group]
        assert (column in metrics["head_columns"]) == choice["used"] == (choice["loss_with"] < choice["loss_without"])


def test_a_wide_table_selects_on_its_strongest_columns_and_keeps_them_all(monkeypatch):
    trials = []
    cross_validate = XGBoostTrainer.cross_validate

    def record_trial(trainer, trial, *args, **kwargs):
        trials.append(trial)
        return cross_validate(trainer, trial, *args, **kwargs)

    monkeypatch.setattr(XGBoostTrainer, "cross_validate", record_trial)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1500, 150))).add_prefix("x")
    frame["y"] = frame.x97 + frame.x98 - frame.x99 + random.logistic(size=1500) / 4 > 0
    metrics = fit_core(frame, label="y", numeric=list(frame)[:-1], booster={"n_estimators": 5}).metrics
    column_sets = [set(trial.columns) - {"joint_score"} for trial in trials[1:]]
    assert column_sets and all(len(columns) == 64 and {"x97", "x98", "x99"} < columns for columns in column_sets)
    assert set(frame) - set(metrics["head_columns"]) == {"y"}


def test_an_uninformative_group_is_dropped():
    frame = products(1000).assign(description=lambda table: table.description.str.replace(" ", "-").str[:20])
    metrics = fit_core(frame, **ROLES, booster={"subsample": 1, "colsample_bynode": 1}).metrics
    assert not metrics["choices"]["lengths"]["used"]


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_curves_of_stumps_add_up_to_the_margin(task):
    frame = make_table(task).assign(price=lambda table: table.price.mask(table.index % 9 == 0))
    model = fit_core(frame, **ROLES, task=task, booster={"max_depth": 1, "n_estimators": 80})
    table = model.fitted.compute_serving_features(to_arrow(frame[:40]))
    curves = model.curves()
    effects = model.fitted.target.get_score_names("effect")
    for row, margin in zip(table.to_pylist(), model.fitted.head.predict_margins(table), strict=True):
        value = curves.feature.map(row)
        number = pd.to_numeric(value, errors="coerce").astype("float32")
        applies = (curves.category == value) | ((curves.low < number) & (number <= curves.high))
        total = curves[applies | (curves.feature == "(intercept)")][effects].sum()
        np.testing.assert_allclose(total, margin, atol=1e-4)


def test_deeper_trees_have_no_curves():
    with pytest.raises(LeaffoldError, match="max_depth=1"):
        fit_core(products(500), **ROLES).curves()


def test_a_monotone_constraint_holds_for_the_whole_prediction():
    frame = products(1500)
    model = fit_core(frame, **ROLES, booster={"monotone_constraints": {"rating": -1}})
    swept = frame.iloc[[0] * 30].assign(rating=np.linspace(1, 5, 30))
    assert (np.diff(np.stack(model.predict(swept).probability)[:, 1]) <= 0).all()


def test_another_objective_predicts_on_the_labels_scale():
    frame = products(1500).assign(clicked=lambda table: np.random.default_rng(0).poisson(table.rating**2))
    model = fit_core(frame, **ROLES, task="regression", booster={"objective": "count:poisson"})
    assert np.abs(model.predict(frame).prediction - frame.rating**2).mean() < 1


def test_weights_reach_the_text_models_the_head_and_the_metrics():
    frame = products(4000).assign(w=lambda table: (table.product_id % 3 == 0).astype(float))
    frame["clicked"] = frame.clicked.where(frame.w > 0, 1 - frame.clicked)
    model = fit_core(frame, **ROLES, weight="w")
    test_frame = products(1000, seed=1)
    assert model.metrics["holdout"]["auc"] > 0.75
    assert model.transform(test_frame).description_score.corr(test_frame.clicked) > 0.25
    assert (model.predict(test_frame).prediction == test_frame.clicked).mean() > 0.7
    assert (fit_core(frame, **ROLES).predict(test_frame).prediction == test_frame.clicked).mean() < 0.4


@pytest.mark.parametrize("refit", [True, False])
def test_the_saved_model_learns_from_the_holdout_only_with_refit(refit):
    frame = products(2000).assign(day=np.arange(2000))
    late = frame.day >= 1750
    frame.loc[late, ["description", "category", "clicked"]] = "brand new gadget", "new", 1
    model = fit_core(frame, **ROLES, time="day", folds={"refit": refit})
    assert (np.stack(model.predict(frame[late]).probability)[:, 1].mean() > 0.8) == refit


def test_a_rare_positive_and_a_class_of_one_row_work():
    frame = products(20_000).assign(clicked=lambda table: (table.product_id % 1000 == 0).astype(int))
    frame.loc[frame.clicked == 1, "description"] += " urgent"
    probability = np.stack(fit_core(frame, **ROLES).predict(frame).probability)[:, 1]
    assert probability[frame.clicked == 1].min() > 10 * probability[frame.clicked == 0].max()
    frame = products(600).assign(clicked=lambda table: table.clicked.mask(table.product_id == 5, 7))
    probability = np.stack(fit_core(frame, **ROLES).predict(frame).probability)
    assert probability.shape == (600, 3)
    assert 0 < probability[:, 2].mean() < 0.02


@pytest.mark.parametrize("unit", [1e-9, 1e-4, 1e12])
def test_the_labels_unit_does_not_matter(unit):
    frame = products(1500).assign(clicked=lambda table: table.rating * np.log(table.price))
    settings = ROLES | {"task": "regression", "text_model.joint": False, "booster.n_estimators": 150}
    unscaled, scaled = (fit_core(frame.assign(clicked=frame.clicked * factor), **settings) for factor in (1, unit))
    assert scaled.metrics["holdout"]["r2"] == pytest.approx(unscaled.metrics["holdout"]["r2"], abs=0.005)


def test_a_logistic_objective_predicts_rates():
    frame = products(1000).assign(clicked=lambda table: table.rating / 5)
    model = fit_core(frame, **ROLES, task="regression", booster={"objective": "reg:logistic", "n_estimators": 200})
    assert model.metrics["holdout"]["r2"] > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"booster.monotone_constraints": {"prise": 1}}, "Did you mean 'price'"),
        ({"booster.interaction_constraints": [["price", "ratnig"]]}, "Did you mean 'rating'"),
        ({"booster.monotone_constraints": [1, -1]}, "monotone_constraints"),
        ({"label": "huge", "task": "regression"}, "Subtract a constant"),
        ({"group": "shop"}, "missing in 50 rows"),
    ],
)
def test_input_that_would_silently_give_a_wrong_model_is_rejected(settings, message):
    frame = products(100).assign(huge=lambda table: 1e9 + table.rating, shop=["a", None] * 50)
    with pytest.raises(LeaffoldError, match=message):
        fit_core(frame, **ROLES | settings)


def test_a_head_with_one_fold_still_stops_early():
    frame = products(1500).assign(day=lambda table: table.product_id % 3)
    assert fit_core(frame, **ROLES, time="day").metrics["cross_validation"]["folds"] == 1


def test_two_hundred_classes_work():
    frame = products(2000).assign(
        clicked=lambda table: table.product_id % 200,
        description=lambda table: "k" + table.clicked.astype(str) + " n" + table.index.astype(str),
    )
    model = fit_core(frame, **ROLES, text_model={"C": 30}, booster={"n_estimators": 2})
    assert model.metrics["holdout"]["accuracy"] > 0.9
    assert np.stack(model.predict(frame[:5]).probability).shape == (5, 200)


@pytest.mark.parametrize(
    ("booster", "message"),
    [
        ({"subsampel": 0.5}, "Unknown key 'subsampel'. Did you mean 'subsample'?"),
        ({"subsample": [0.5, 2]}, "subsample"),
        ({"objective": "binary:hinge"}, "needs probabilities"),
    ],
)
def test_bad_parameters_are_rejected_before_training(booster, message):
    with pytest.raises(LeaffoldError, match=message):
        XGBoostLearner().validate(make_config({"label": "y", "booster": booster}), Target("y", "binary", [0, 1]))


def test_any_xgboost_parameter_is_accepted():
    booster = {"device": "cuda", "lambda": 3, "max_bin": [32, 64], "grow_policy": "lossguide", "max_leaves": 8}
    config = make_config({"label": "y", "booster": booster})
    XGBoostLearner().validate(config, Target("y", "binary", [0, 1]))
    assert [params["max_bin"] for params in config.booster.expand_grid()] == [32, 64]
    assert config.booster.expand_grid()[0]["device"] == "cuda"


def test_concurrent_and_sequential_training_give_the_same_boosters():
    shard, featurizer, config, _ = fit_features(make_table("binary"), **ROLES)
    features = HeadFeatures(featurizer.encoder, featurizer.features, None)
    sequential, concurrent = (
        XGBoostLearner().fit(replace(shard, communicator=Communicator(threads=count)), features, config)
        for count in (1, 3)
    )
    assert sequential.metrics["cross_validation"]["folds"] > 1
    assert sequential.metrics == concurrent.metrics
    np.testing.assert_array_equal(sequential.margins, concurrent.margins)
    np.testing.assert_array_equal(
        sequential.head.predict_margins(shard.table), concurrent.head.predict_margins(shard.table)
    )
