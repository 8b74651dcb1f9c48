import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from pydantic import ValidationError

from leaffold.config.leaves import LeavesConfig
from leaffold.core import serialization
from leaffold.core.data.encoder import Encoder
from leaffold.core.tasks.target import Target
from leaffold.core.trees import fit_blocks, validate_blocks
from leaffold.errors import LeaffoldError

EARLY_STOPPING = {"trees": 300, "depth": 4, "learning_rate": 0.6, "early_stopping": 3}


def test_an_early_stopped_block_matches_xgboost(train_data, new_data, task, assert_same_partition):
    (block,) = train_data.fit_blocks(task, EARLY_STOPPING)
    estimator_class = xgboost.XGBRegressor if task == "regression" else xgboost.XGBClassifier
    model = estimator_class(n_estimators=100, max_depth=4, learning_rate=0.6, early_stopping_rounds=3, n_jobs=1)
    model.set_params(feature_types=list("qqqqcc"), enable_categorical=True, max_cat_to_onehot=4)
    x = train_data.x
    y = train_data.y[task]
    model.fit(x[:-120], y[:-120], eval_set=[(x[-120:], y[-120:])], verbose=False)
    assert model.best_iteration < 90
    assert_same_partition(block.predict_leaves(new_data.table), model.apply(new_data.x))


def test_an_early_stopped_block_matches_lightgbm(train_data, new_data, task):
    (block,) = train_data.fit_blocks(task, {"library": "lightgbm"} | EARLY_STOPPING)
    params = {"objective": task, "num_class": 3 if task == "multiclass" else 1, "verbosity": -1, "num_threads": 1}
    params |= {"max_depth": 4, "num_leaves": 16, "learning_rate": 0.6, "early_stopping_round": 3}
    train = lightgbm.Dataset(train_data.x[:-120], train_data.y[task][:-120], categorical_feature=[4, 5])
    booster = lightgbm.train(params, train, 100, [train.create_valid(train_data.x[-120:], train_data.y[task][-120:])])
    assert booster.best_iteration < 90
    np.testing.assert_array_equal(block.predict_leaves(new_data.table), booster.predict(new_data.x, pred_leaf=True))


@pytest.mark.parametrize("leaves", [None, 9])
def test_an_early_stopped_block_matches_catboost(catboost, train_data, new_data, task, leaves, assert_same_partition):
    (block,) = train_data.fit_blocks(task, {"library": "catboost", "leaves": leaves} | EARLY_STOPPING)
    params = {"loss_function": {"binary": "Logloss", "multiclass": "MultiClass", "regression": "RMSE"}[task]}
    params |= {"iterations": 300, "depth": 4, "learning_rate": 0.6, "one_hot_max_size": 255, "bootstrap_type": "No"}
    if leaves:
        params |= {"grow_policy": "Lossguide", "max_leaves": leaves}
    model = catboost.CatBoost(params | {"verbose": 0, "allow_writing_files": False, "thread_count": 1})
    x, new_x = (pd.DataFrame(data.x).fillna({4: -1, 5: -1}).astype({4: int, 5: int}) for data in (train_data, new_data))
    y = train_data.y[task]
    model.fit(x[:-120], y[:-120], [4, 5], eval_set=(x[-120:], y[-120:]), early_stopping_rounds=3)
    assert model.tree_count_ < 290
    assert_same_partition(block.predict_leaves(new_data.table), model.calc_leaf_indexes(new_x))
    expected = model.predict(new_x, "RawFormulaVal").reshape(len(new_x), -1)
    np.testing.assert_allclose(block.forest.predict_margins(new_data.x), expected, atol=1e-5)


def test_fitting_is_silent_writes_no_files_and_depends_on_the_seed_alone(
    train_data, library, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    block = {"library": library, "trees": 5, "seed": [1, 2], "columns": ["kind", "price"]}
    first, second = train_data.fit_blocks("binary", block)
    refitted, _ = train_data.fit_blocks("binary", block, threads=2)
    assert first.columns == ["kind", "price"]
    np.testing.assert_array_equal(first.predict_leaves(train_data.table), refitted.predict_leaves(train_data.table))
    assert (first.predict_leaves(train_data.table) != second.predict_leaves(train_data.table)).any()
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, 2, 3, 60])
def test_tiny_and_degenerate_samples_fit(library, task, row_count):
    table = pa.table(
        {
            "a[0] <b>": np.arange(row_count) / 3,
            'c,"d":': list("xyz" * row_count)[:row_count],
            "constant": [1] * row_count,
            "empty": pa.nulls(row_count),
            "unknown": ["u"] * row_count,
            "flag": [None, 1] * (row_count // 2) + [1] * (row_count % 2),
        }
    )
    encoder = Encoder(table.column_names, {'c,"d":': ["z", "y", "x"], "unknown": []})
    target = Target("y", task, {"binary": [0, 1], "multiclass": list("abcde"), "regression": []}[task])
    y = np.arange(row_count) % 2 if task == "binary" else np.arange(row_count) % 3 * 2
    if task == "multiclass":
        y[-1] = 3  # Seen only among the rows for early stopping, if there are any.
    config = LeavesConfig(blocks={"library": library, "trees": 6, "seed": 1, "early_stopping": 2})
    (block,) = fit_blocks(config, table, encoder, target, y.astype(float), weight=None, threads=1)
    leaves = serialization.from_bytes(serialization.to_bytes(block)).predict_leaves(table)
    assert leaves.dtype == np.int16
    assert ((leaves >= 0) & (leaves < block.leaf_counts)).all()
    assert set(block.list_rules().groupby("tree").rows.sum()) == {row_count}
    assert block.predict_leaves(table[:0]).shape == (0, leaves.shape[1])


@pytest.mark.parametrize("class_count", [7, 200])
def test_classes_share_the_number_of_trees(train_data, library, class_count):
    y = (train_data.frame.score.rank().to_numpy() - 1) * class_count // len(train_data.x)
    target = Target("y", "multiclass", list(range(class_count)))
    config = LeavesConfig(blocks={"library": library, "trees": 15, "depth": 2})
    (block,) = fit_blocks(config, train_data.table, train_data.encoder, target, y, weight=None, threads=1)
    assert 14 <= len(block.leaf_counts) <= 15


def test_hundreds_of_categories_can_each_be_split_on(library):
    codes = np.arange(48_000) % 400
    table = pa.table({"code": codes})
    encoder = Encoder(["code"], {"code": [str(code) for code in range(400)]})
    one_hot_params = {"catboost": {"random_strength": 0}}.get(library, {"max_cat_to_onehot": 500, "max_bin": 500})
    config = LeavesConfig(blocks={"library": library, "trees": 1, "depth": 1, "params": one_hot_params})
    # Code 300 exceeds one byte, and is not in the rarest 1%, which LightGBM merges.
    y = (codes == 300).astype(float)
    (block,) = fit_blocks(config, table, encoder, Target("y", "regression", []), y, weight=None, threads=1)
    assert block.list_rules().label_mean.max() == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e25, 0), (1, 1e12)])
def test_labels_and_weights_of_any_size_are_learned(train_data, library, scale, offset):
    y = train_data.y["regression"] * scale + offset
    weight = np.full(len(train_data.x), 1e-9)
    config = LeavesConfig(blocks={"library": library, "trees": 1})
    (block,) = fit_blocks(
        config, train_data.table, train_data.encoder, Target("y", "regression", []), y, weight, threads=1
    )
    means = block.list_rules().label_mean.to_numpy()[block.predict_leaves(train_data.table)[:, 0]]
    assert np.corrcoef((means - offset) / scale, train_data.y["regression"])[0, 1] > 0.6


def test_rows_with_zero_weight_do_not_affect_the_splits(library):
    x = np.random.default_rng(0).random((400, 2))
    has_weight = np.arange(400) < 100
    y = (np.where(has_weight, x[:, 0], x[:, 1]) > 0.5).astype(float)
    table = pa.table({"a": x[:, 0], "b": x[:, 1]})
    config = LeavesConfig(blocks={"library": library, "depth": 1, "trees": 1})
    for weight, column in ((None, "b"), (has_weight.astype(float), "a"), (has_weight + 1e-3, "a")):
        (block,) = fit_blocks(
            config, table, Encoder(["a", "b"], {}), Target("y", "binary", [0, 1]), y, weight, threads=1
        )
        assert block.get_rule(0, 0).conditions[0].column == column


def test_validation_and_scoring_import_no_tree_library(catboost, train_data, tmp_path):
    blocks = train_data.fit_blocks(
        "binary", *({"library": name, "trees": 3} for name in ("xgboost", "lightgbm", "catboost"))
    )
    (tmp_path / "blocks").write_bytes(serialization.to_bytes(blocks))
    train_data.frame.to_parquet(tmp_path / "rows")
    script = """
import sys, pyarrow.parquet
from leaffold.config.leaves import LeavesConfig
from leaffold.core import serialization, trees
trees.validate_blocks(LeavesConfig(), ["price"])
table = pyarrow.parquet.read_table("rows")
print([int(block.predict_leaves(table).sum()) for block in serialization.from_bytes(open("blocks", "rb").read())])
assert not {"xgboost", "lightgbm", "catboost", "pyspark"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == str([int(block.predict_leaves(train_data.table).sum()) for block in blocks])


def test_lists_expand_into_blocks_with_distinct_names():
    assert [spec.name for spec in LeavesConfig().expand_specs()] == ["xgboost", "lightgbm"]
    assert LeavesConfig(blocks=[]).expand_specs() == []
    config = LeavesConfig(blocks=[{"depth": [3, 5], "seed": [1, 2]}, {}, {"name": "mine", "seed": 4}])
    assert LeavesConfig(**config.model_dump()) == config
    assert [(spec.name, spec.depth, spec.seed) for spec in config.expand_specs()] == [
        ("xgboost_depth3_seed1", 3, 1),
        ("xgboost_depth3_seed2", 3, 2),
        ("xgboost_depth5_seed1", 5, 1),
        ("xgboost_depth5_seed2", 5, 2),
        ("xgboost_2", None, 0),
        ("mine", None, 4),
    ]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([{"name": "a"}, {"name": "A"}], "Two blocks are named"),
        ([{"seed": [1, 1]}], "twice"),
        ([{"model": "m.json", "depth": 3}], "takes no 'depth'"),
        ([{"categories": {"a": ["x"]}}], "needs 'model'"),
    ],
)
def test_contradictory_settings_are_rejected(blocks, message):
    with pytest.raises(ValidationError, match=message):
        LeavesConfig(blocks=blocks)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"columns": ["prise"]}, "'prise'.*Did you mean 'price'"),
        ({"library": "lightgmb"}, "Did you mean 'lightgbm'"),
        ({"library": "catboost"}, "'catboost' extra"),
    ],
)
def test_problems_are_reported_before_training(block, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "catboost", None)
    with pytest.raises(LeaffoldError, match=message):
        validate_blocks(LeavesConfig(blocks=block), ["price"])


def test_params_reach_the_library_and_its_error_is_one_line(train_data, library):
    with pytest.raises(LeaffoldError, match=r"\ALeaf block .* 'params': [^\n]*\Z"):
        train_data.fit_blocks("binary", {"library": library, "params": {"max_bin": "many"}})
