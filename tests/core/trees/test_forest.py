import dataclasses

import lightgbm
import numpy as np
import pytest
import xgboost

from leaffold.core import serialization
from leaffold.core.trees import lightgbm_trees, xgboost_trees
from leaffold.errors import LeaffoldError

FEATURE_TYPES = ["q", "q", "q", "q", "c", "c"]


def create_dmatrix(x, y=None, **options):
    return xgboost.DMatrix(x, y, feature_types=FEATURE_TYPES, enable_categorical=True, nthread=1, **options)


def train_booster(train_data, task, rounds=6, **params):
    objective = {"binary": "binary:logistic", "multiclass": "multi:softprob", "regression": "reg:squarederror"}[task]
    params = {"objective": objective, "num_class": 3 if task == "multiclass" else 0, "nthread": 1} | params
    return xgboost.train(params, create_dmatrix(train_data.x, train_data.y[task]), rounds)


def make_edge_case_rows(forest, x):
    """Return rows with values on and next to the thresholds, zeros, missing values and codes that no tree has seen."""
    random = np.random.default_rng(2)
    x = x.copy()
    for column, feature_type in enumerate(FEATURE_TYPES):
        is_split_on_column = (forest.feature == column) & ~forest.is_leaf
        thresholds = forest.threshold[is_split_on_column].clip(-1e30, 1e30).astype(np.float32)
        next_values = np.nextafter(thresholds, np.float32(np.inf))
        numbers = [0, -0.0, np.nan, 1e-36, -1e-35, 1e-35, 1e30, -1e30, *thresholds, *next_values]
        codes = [0, np.nan, 39, 64, 5000, -1]
        mask = random.random(len(x)) < 0.3
        x[mask, column] = random.choice(codes if feature_type == "c" else numbers, mask.sum())
    return x


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_depth": 1},
        {"max_cat_to_onehot": 100},
        {"num_parallel_tree": 2, "subsample": 0.5},
        {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 200, "min_child_weight": 0},
        {"booster": "dart", "rate_drop": 0.5},
    ],
    ids=str,
)
def test_leaves_and_margins_match_xgboost(train_data, new_data, task, params, assert_same_partition):
    booster = train_booster(train_data, task, **params)
    forest = xgboost_trees.parse_booster(booster)
    x = make_edge_case_rows(forest, new_data.x)
    assert_same_partition(forest.predict_leaves(x), booster.predict(create_dmatrix(x), pred_leaf=True))
    expected = booster.predict(create_dmatrix(x), output_margin=True).reshape(len(x), -1)
    np.testing.assert_allclose(forest.predict_margins(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "params"),
    [
        ("binary", {"objective": "binary:logitraw"}),
        ("binary", {"objective": "reg:logistic", "base_score": 0.2}),
        ("multiclass", {"objective": "count:poisson"}),
        ("multiclass", {"objective": "reg:tweedie"}),
        ("multiclass", {"objective": "multi:softmax", "num_class": 3, "base_score": 0.5}),
        ("multiclass", {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}),
        ("regression", {"objective": "reg:absoluteerror"}),
        ("regression", {"tree_method": "exact", "gamma": 8}),
        ("regression", {"gamma": 1e9}),
    ],
    ids=str,
)
def test_margins_hold_for_other_objectives_and_pruned_trees(train_data, task, params):
    matrix = xgboost.DMatrix(train_data.x, train_data.y[task])
    booster = xgboost.train({"nthread": 1} | params, matrix, 4)
    forest = xgboost_trees.parse_booster(booster)
    expected = booster.predict(matrix, output_margin=True).reshape(len(train_data.x), -1)
    np.testing.assert_allclose(forest.predict_margins(train_data.x), expected, atol=1e-5)
    for ids, leaf_count in zip(forest.predict_leaves(train_data.x).T, forest.leaf_counts, strict=True):
        assert set(ids) == set(range(leaf_count))


def test_a_base_margin_replaces_the_base_score(train_data):
    base_margin = train_data.x[:, 1]
    matrix = create_dmatrix(train_data.x, train_data.y["binary"], base_margin=base_margin)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 5)
    forest = dataclasses.replace(xgboost_trees.parse_booster(booster), base_score=np.zeros(1))
    expected = booster.predict(matrix, output_margin=True)
    np.testing.assert_allclose(forest.predict_margins(train_data.x)[:, 0] + base_margin, expected, atol=1e-5)


def test_a_booster_without_trees_gives_its_base_score(train_data):
    forest = xgboost_trees.parse_booster(train_booster(train_data, "regression", rounds=0, base_score=3))
    assert forest.predict_margins(train_data.x[:2]).tolist() == [[3], [3]]
    assert forest.predict_leaves(train_data.x).shape == (len(train_data.x), 0)


@pytest.mark.parametrize(
    "params",
    [{}, {"num_leaves": 2}, {"zero_as_missing": True}, {"use_missing": False}, {"num_leaves": 300, "min_data": 1}],
    ids=str,
)
def test_leaves_and_margins_match_lightgbm(train_data, new_data, task, params):
    base_params = {"objective": task, "num_class": 3 if task == "multiclass" else 1, "verbosity": -1, "num_threads": 1}
    data = lightgbm.Dataset(train_data.x, train_data.y[task], categorical_feature=[4, 5])
    booster = lightgbm.train(base_params | {"min_data_per_group": 5, "learning_rate": 0.3} | params, data, 8)
    forest = lightgbm_trees.parse_booster(booster)
    x = make_edge_case_rows(forest, new_data.x)
    np.testing.assert_array_equal(forest.predict_leaves(x), booster.predict(x, pred_leaf=True))
    np.testing.assert_allclose(
        forest.predict_margins(x), booster.predict(x, raw_score=True).reshape(len(x), -1), atol=1e-5
    )


def test_results_do_not_depend_on_the_batch_or_on_serialization(train_data):
    forest = xgboost_trees.parse_booster(train_booster(train_data, "multiclass"))
    reloaded = serialization.from_bytes(serialization.to_bytes(forest))
    for row_count in (0, 1, 127, 128, 129):
        x = np.asfortranarray(train_data.x[5 : 5 + row_count])
        np.testing.assert_array_equal(
            reloaded.predict_leaves(x), forest.predict_leaves(train_data.x)[5 : 5 + row_count]
        )
        np.testing.assert_array_equal(
            reloaded.predict_margins(x), forest.predict_margins(train_data.x)[5 : 5 + row_count]
        )


def test_nothing_is_read_out_of_bounds(train_data):
    forest = xgboost_trees.parse_booster(train_booster(train_data, "binary"))
    with pytest.raises(LeaffoldError, match="read 6 columns"):
        forest.predict_leaves(train_data.x[:, :3])
    for child in (0, 10**6):
        children = forest.children.copy()
        children[1, 1] = child
        with pytest.raises(LeaffoldError, match="damaged"):
            dataclasses.replace(forest, children=children).predict_leaves(train_data.x)
