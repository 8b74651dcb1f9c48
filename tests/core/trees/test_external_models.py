import copy
import json
import pickle
from types import SimpleNamespace

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
import xgboost

from leaffold.config.leaves import LeavesConfig
from leaffold.core import serialization
from leaffold.core.trees import get_external_columns, validate_blocks
from leaffold.errors import LeaffoldError
from leaffold.io.external_models import load_external_models

NUMERIC_COLUMNS = ["price", "score", "change", "serial"]


def to_categorical_frame(data, reference):
    """Return `data.frame` with pandas categoricals. A value that `reference` lacks becomes missing."""
    frame = data.frame.astype({name: reference.frame[name].astype("category").dtype for name in ("kind", "shop")})
    return frame.astype({"change": reference.frame.change.dropna().astype(int).astype("category").dtype})


def predict_xgboost_leaves(model, frame):
    """Like `model.apply`, which in XGBoost 3.0 rejects categories."""
    rounds = (0, getattr(model, "best_iteration", -1) + 1)
    matrix = xgboost.DMatrix(frame, enable_categorical=True)
    return model.get_booster().predict(matrix, pred_leaf=True, iteration_range=rounds)


def load_block(train_data, path, **options):
    """Return the block for the model at `path`, after a serialization round trip."""
    (block,) = train_data.fit_blocks("binary", {"model": str(path)} | options)
    return serialization.from_bytes(serialization.to_bytes(block))


def validate_model_file(path, feature_columns):
    config = LeavesConfig(blocks={"model": str(path), "columns": NUMERIC_COLUMNS})
    validate_blocks(config, feature_columns, external_models=load_external_models(config))


@pytest.fixture
def unseen_data(new_data):
    frame = new_data.frame.copy()
    frame.loc[::7, "kind"] = "never seen"
    return SimpleNamespace(frame=frame, table=pa.Table.from_pandas(frame[frame.columns[::-1]]))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_an_xgboost_model_keeps_its_categories_and_best_round(
    train_data, unseen_data, tmp_path, suffix, assert_same_partition
):
    x = to_categorical_frame(train_data, train_data)
    y = train_data.y["multiclass"]
    model = xgboost.XGBClassifier(enable_categorical=True, early_stopping_rounds=3, learning_rate=0.8, n_jobs=1)
    model.fit(x[:900], y[:900], eval_set=[(x[900:], y[900:])], verbose=False).save_model(tmp_path / f"m.{suffix}")
    categories = {name: list(x[name].cat.categories) for name in ("kind", "shop", "change")}
    required_categories = {}
    if b"utf8_bytes" not in (tmp_path / f"m.{suffix}").read_bytes():  # The file truncates "São Paulo".
        with pytest.raises(LeaffoldError, match="'categories'"):
            load_block(train_data, tmp_path / f"m.{suffix}")
        required_categories = categories if xgboost.__version__.startswith("3.0") else {"shop": categories["shop"]}
    block = load_block(train_data, tmp_path / f"m.{suffix}", categories=required_categories)
    assert_same_partition(
        block.predict_leaves(unseen_data.table),
        predict_xgboost_leaves(model, to_categorical_frame(unseen_data, train_data)),
    )


def test_an_older_xgboost_model_needs_its_categories_listed(train_data, tmp_path, assert_same_partition):
    x = to_categorical_frame(train_data, train_data)[["price", "kind"]]
    model = xgboost.XGBRegressor(enable_categorical=True, n_estimators=3, n_jobs=1).fit(x, train_data.y["regression"])
    document = json.loads(model.get_booster().save_raw("json")) | {"version": [3, 0, 0]}
    document["learner"]["gradient_booster"]["model"].pop("cats", None)
    (tmp_path / "m.json").write_text(json.dumps(document))
    with pytest.raises(LeaffoldError, match="'categories'"):
        load_block(train_data, tmp_path / "m.json")
    block = load_block(train_data, tmp_path / "m.json", categories={"kind": list(x.kind.cat.categories)})
    assert_same_partition(block.predict_leaves(train_data.table), predict_xgboost_leaves(model, x))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_lightgbm_model_keeps_its_categories_and_double_precision(train_data, unseen_data, tmp_path, line_end):
    model = lightgbm.LGBMClassifier(n_estimators=10, min_data_per_group=5, verbosity=-1, n_jobs=1)
    model.fit(to_categorical_frame(train_data, train_data), train_data.y["multiclass"])
    (tmp_path / "m.txt").write_bytes(model.booster_.model_to_string().replace("\n", line_end).encode())
    expected = model.predict(to_categorical_frame(unseen_data, train_data), pred_leaf=True)
    np.testing.assert_array_equal(
        load_block(train_data, tmp_path / "m.txt").predict_leaves(unseen_data.table), expected
    )
    models = load_external_models(LeavesConfig(blocks={"model": (tmp_path / "m.txt").as_uri()}))
    assert get_external_columns(models) == list(train_data.frame)


def test_ordered_categories_in_lightgbm_need_listing(train_data, tmp_path):
    x = to_categorical_frame(train_data, train_data)[["price", "shop", "kind"]]
    x = x.assign(shop=x.shop.cat.as_ordered())
    model = lightgbm.LGBMRegressor(n_estimators=5, verbosity=-1, n_jobs=1).fit(x, train_data.y["regression"])
    model.booster_.save_model(tmp_path / "m.txt")
    with pytest.raises(LeaffoldError, match="categories of 2"):
        load_block(train_data, tmp_path / "m.txt")
    block = load_block(
        train_data, tmp_path / "m.txt", categories={name: list(x[name].cat.categories) for name in ("shop", "kind")}
    )
    np.testing.assert_array_equal(block.predict_leaves(train_data.table), model.predict(x, pred_leaf=True))


@pytest.mark.parametrize("params", [{}, {"grow_policy": "Depthwise"}, {"nan_mode": "Max"}], ids=str)
@pytest.mark.parametrize("categorical", [[], ["kind", "shop", "flag"]], ids=str)
def test_a_catboost_model_gives_the_same_leaves_as_catboost(
    catboost, train_data, unseen_data, tmp_path, categorical, params, assert_same_partition
):
    x, new_x = (
        data.frame.assign(flag=data.frame.score > 0).fillna({"kind": "nan", "shop": "nan"})
        for data in (train_data, unseen_data)
    )
    columns = NUMERIC_COLUMNS + categorical
    model = catboost.CatBoostClassifier(12, depth=4, verbose=0, allow_writing_files=False, thread_count=1, **params)
    model.fit(x[columns], train_data.y["multiclass"], categorical).save_model(tmp_path / "m.cbm")
    sample = copy.copy(train_data)
    sample.table = train_data.table.append_column("flag", pa.array(x.flag))
    block = load_block(sample, tmp_path / "m.cbm")
    table = unseen_data.table.append_column("flag", pa.array(new_x.flag))
    assert_same_partition(block.predict_leaves(table), model.calc_leaf_indexes(new_x[columns]))
    assert block.columns == columns
    assert block.predict_leaves(table[:0]).shape == (0, 12)
    assert len(block.list_rules()) == model.get_tree_leaf_counts().sum()
    assert (block.inputs.leaf_predictor is None) == (not categorical)


def save_model_without_names(library, train_data, path):
    """Train on a NumPy array, save the model to `path`, and return its leaf ids."""
    x = train_data.frame[NUMERIC_COLUMNS].to_numpy()
    y = train_data.y["regression"]
    if library == "xgboost":
        model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1).fit(x, y)
        path.write_bytes(model.get_booster().save_raw())
        return model.apply(x)
    if library == "lightgbm":
        booster = lightgbm.train({"verbosity": -1, "num_threads": 1}, lightgbm.Dataset(x, y), 3)
        return booster.save_model(path).predict(x, pred_leaf=True)
    import catboost

    model = catboost.CatBoostRegressor(3, verbose=0, allow_writing_files=False, thread_count=1).fit(x, y)
    model.save_model(path)
    return model.calc_leaf_indexes(x)


def test_a_model_without_names_takes_them_from_columns(library, train_data, tmp_path, assert_same_partition):
    expected = save_model_without_names(library, train_data, tmp_path / "m")
    with pytest.raises(LeaffoldError, match="has 4 inputs"):
        load_block(train_data, tmp_path / "m")
    with pytest.raises(LeaffoldError, match="needs column 'serial'"):
        validate_model_file(tmp_path / "m", NUMERIC_COLUMNS[:3])
    assert_same_partition(
        load_block(train_data, tmp_path / "m", columns=NUMERIC_COLUMNS).predict_leaves(train_data.table), expected
    )


def test_unreadable_models_get_a_one_line_error(library, train_data, tmp_path):
    path = tmp_path / "m"
    save_model_without_names(library, train_data, path)
    valid_content = path.read_bytes()
    for content in (
        b"",
        valid_content[:40],
        valid_content[: len(valid_content) // 2],
        pickle.dumps(valid_content),
        None,
    ):
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
        with pytest.raises(LeaffoldError, match=r"\ALeaf block 'model' cannot use [^\n]*\Z"):
            validate_model_file(path, NUMERIC_COLUMNS)
