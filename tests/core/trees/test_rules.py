import json
import operator
import re

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.api.types import is_numeric_dtype

from leaffold.config.leaves import LeavesConfig
from leaffold.core.data.encoder import Encoder
from leaffold.core.tasks.target import Target
from leaffold.core.trees import fit_blocks
from leaffold.errors import LeaffoldError
from leaffold.io.external_models import load_external_models

TOKEN = re.compile(r'`(?:[^`]|``)*`|"(?:[^"\\]|\\.)*"|is not missing|is missing|not in|[(),]|[^\s(),]+')
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def evaluate_rule(text, frame):
    """Return a mask of the rows that match a rule, by parsing only its text."""
    tokens = TOKEN.findall(text)

    def parse_sequence(keyword, combine, parse_operand):
        mask = parse_operand()
        while tokens and tokens[0] == keyword:
            tokens.pop(0)
            mask = combine(mask, parse_operand())
        return mask

    def parse_disjunction():
        return parse_sequence("or", operator.or_, parse_conjunction)

    def parse_conjunction():
        return parse_sequence("and", operator.and_, parse_term)

    def parse_term():
        token = tokens.pop(0)
        if token == "(":
            mask = parse_disjunction()
            tokens.pop(0)
            return mask
        if token in ("true", "false"):
            return np.full(len(frame), token == "true")
        name = token[1:-1].replace("``", "`") if token.startswith("`") else token
        return parse_test(frame[name])

    def parse_test(column):
        test = tokens.pop(0)
        is_present = column.notna().to_numpy()
        if test.startswith("is "):
            return is_present == (test == "is not missing")
        if test in COMPARISONS:
            token = tokens.pop(0)
            operand = pd.Timestamp(token[1:-1]) if token.startswith('"') else float(token)
            return is_present & COMPARISONS[test](column.to_numpy(), operand)
        values = []
        while tokens.pop(0) != ")":
            token = tokens.pop(0)
            if token.startswith('"'):
                values.append(json.loads(token))
            else:
                values.append(float(token) if is_numeric_dtype(column) else token)
        return is_present & (column.isin(values).to_numpy() == (test == "in"))

    mask = parse_disjunction()
    assert not tokens
    return mask


def fit_regression_block(block_options, frame, categories, y):
    config = LeavesConfig(blocks=block_options)
    table = pa.Table.from_pandas(frame)
    encoder = Encoder(list(frame), categories)
    target = Target("y", "regression", [])
    models = load_external_models(config)
    (block,) = fit_blocks(config, table, encoder, target, y, weight=None, threads=1, external_models=models)
    return block


def assert_rules_hold(block, frame):
    leaves = block.predict_leaves(pa.Table.from_pandas(frame))
    assert leaves.max() > 0
    categories = block.inputs.encoder.categories
    frame = frame.assign(**{name: frame[name].where(frame[name].isin(categories[name])) for name in categories})
    for tree, leaf, text in block.list_rules()[["tree", "leaf", "rule"]].itertuples(index=False):
        assert np.array_equal(evaluate_rule(text, frame), leaves[:, tree] == leaf), text


def test_each_rule_selects_exactly_its_leafs_rows(train_data, new_data, library):
    (block,) = train_data.fit_blocks("regression", {"library": library, "trees": 8, "learning_rate": 0.5})
    assert_rules_hold(block, pd.concat([train_data.frame, new_data.frame], ignore_index=True))


def test_rules_hold_where_zero_is_missing(train_data):
    params = {"zero_as_missing": True, "min_data_in_leaf": 3}
    (block,) = train_data.fit_blocks("regression", {"library": "lightgbm", "trees": 5, "params": params})
    assert_rules_hold(block, train_data.frame)


def test_rules_hold_for_dates_float32_and_names_that_need_quotes(library):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "sold `at`": pd.to_datetime(1_700_000_000 + random.integers(0, 5000, 600), unit="s"),
            "in": random.random(600).round(2).astype(np.float32),
            "7": random.choice(["or", "1", "x y", "true"], 600).astype(object),
        }
    )
    y = frame.rank().sum(axis=1).to_numpy()
    block = fit_regression_block({"library": library, "trees": 3}, frame, {"7": sorted(set(frame["7"]))}, y)
    assert_rules_hold(block, frame)


def test_rules_hold_for_an_external_model_on_doubles_and_integer_codes(train_data, tmp_path):
    x = train_data.frame[["price", "serial", "change"]].copy()
    x["change"] += 3
    data = lightgbm.Dataset(x, train_data.y["regression"], categorical_feature=["change"])
    lightgbm.train({"verbosity": -1, "num_threads": 1}, data, 4).save_model(tmp_path / "m")
    (block,) = train_data.fit_blocks("regression", {"model": str(tmp_path / "m")})
    assert block.list_rules().rule.str.contains("change in").any()
    assert_rules_hold(block, x)


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
def test_rules_name_the_values_behind_catboosts_statistics(catboost, train_data, tmp_path, policy):
    params = {"depth": 4, "grow_policy": policy, "max_ctr_complexity": 1, "one_hot_max_size": 5, "thread_count": 1}
    model = catboost.CatBoostRegressor(8, verbose=0, allow_writing_files=False, **params)
    model.fit(train_data.frame.fillna({"kind": "None", "shop": "None"}), train_data.y["regression"], ["kind", "shop"])
    model.save_model(tmp_path / "m")
    (block,) = train_data.fit_blocks("regression", {"model": str(tmp_path / "m")})
    assert block.list_rules().rule.str.contains("kind in").any()
    assert_rules_hold(block, train_data.frame)


def test_a_rule_is_readable_and_merges_a_columns_conditions():
    frame = pd.DataFrame({"price": np.repeat([5, 12, 20.5], 40), "category": list("ABCD") * 30})
    y = np.where(frame.category.isin(["A", "C"]), frame.price, -100.0)
    block = fit_regression_block({"trees": 1, "params": {"lambda": 0}}, frame, {"category": list("ABCD")}, y)
    (rule,) = block.list_rules().query("label_mean == 12").rule
    assert rule.replace("(category in (A, C) or category is missing)", "category in (A, C)") == (
        "category in (A, C) and price >= 12 and price < 20.5"
    )
    with pytest.raises(LeaffoldError, match="no leaf 9 in tree 0"):
        block.get_rule(0, 9)


def test_rules_carry_their_rows_and_label_mean(train_data, task):
    (block,) = train_data.fit_blocks(task, {"trees": 3, "depth": 3})
    leaves = block.predict_leaves(train_data.table)
    for rule in block.list_rules().itertuples():
        y = train_data.y[task][leaves[:, rule.tree] == rule.leaf]
        assert rule.rows == len(y)
        if task == "multiclass":
            fractions = pd.Series(list("abc")).take(y.astype(int)).value_counts(normalize=True)
            assert rule.label_mean == pytest.approx(fractions.max()) == fractions[rule.label]
        else:
            assert rule.label_mean == pytest.approx(y.mean())


def test_a_catboost_statistic_of_too_many_values_to_list_is_named(catboost, tmp_path):
    frame = pd.DataFrame({"user": [f"u{row % 1500}" for row in range(6000)]})
    y = np.arange(6000) % 2.0
    table = pa.Table.from_pandas(frame)
    model = catboost.CatBoostRegressor(2, depth=1, verbose=0, allow_writing_files=False, thread_count=1)
    model.fit(frame, y, ["user"]).save_model(tmp_path / "m")
    config = LeavesConfig(blocks={"model": str(tmp_path / "m")})
    target = Target("y", "regression", [])
    models = load_external_models(config)
    (block,) = fit_blocks(config, table, Encoder([], {}), target, y, weight=None, threads=1, external_models=models)
    np.testing.assert_array_equal(block.predict_leaves(table), model.calc_leaf_indexes(frame))
    assert re.fullmatch(r"`CatBoost test \d+ of user` in \(yes\)", str(block.get_rule(0, 1)))
