"""`scale_pos_weight`, and labels outside an objective's domain."""

import numpy as np
import pandas as pd
import pytest
from core_fits import fit_core

from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.core.heads.registry import validate_head
from leaffold.core.tasks.target import Target

BINARY = Target("y", "binary", [0, 1])


def make_imbalanced_table(row_count=4000):
    random = np.random.default_rng(0)
    x = random.normal(size=row_count)
    y = (1.5 * x - 3.2 + random.logistic(size=row_count) > 0).astype(int)
    return pd.DataFrame({"x": x, "y": y, "row_weight": 1 + 11 * y})


def predict_probabilities(frame, **settings):
    return np.stack(fit_core(frame, label="y", numeric="x", **settings).predict(frame).probability)[:, 1]


@pytest.mark.parametrize(
    "settings", [{}, {"head.select": False}, {"text_model.joint": False}, {"booster.eval_metric": "auc"}]
)
def test_scale_pos_weight_matches_a_weight_column(settings):
    frame = make_imbalanced_table()
    expected = predict_probabilities(frame, weight="row_weight", **settings)
    actual = predict_probabilities(frame, **settings, **{"booster.scale_pos_weight": 12})
    assert expected.mean() > 3 * frame.y.mean()
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.06)
    assert (actual[frame.y == 1] > 0.5).mean() > 0.7


@pytest.mark.parametrize(
    ("settings", "target", "message"),
    [
        ({}, Target("y", "regression", []), "only to a binary task"),
        ({}, Target("y", "multiclass", [0, 1, 2]), "only to a binary task"),
        ({"head.kind": "linear"}, BINARY, "only to head.kind xgboost"),
        ({"head.kind": "blend"}, BINARY, "only to head.kind xgboost"),
        ({"booster.scale_pos_weight": [1, 5]}, BINARY, "cannot compare"),
        ({"booster.scale_pos_weight": 0}, BINARY, "greater than 0"),
    ],
)
def test_scale_pos_weight_is_rejected_where_it_cannot_work(settings, target, message):
    with pytest.raises(LeaffoldError, match=f"booster.scale_pos_weight.*{message}"):
        validate_head(make_config({"label": "y", "booster.scale_pos_weight": 5}, settings), target)


def test_a_ranking_metric_selects_among_values_of_scale_pos_weight():
    booster = {"scale_pos_weight": [1, 5], "eval_metric": "aucpr", "n_estimators": 5}
    validate_head(make_config({"label": "y", "booster": booster}), BINARY)
    metrics = fit_core(make_imbalanced_table(1000), label="y", numeric="x", booster=booster).metrics
    assert [trial["params"]["scale_pos_weight"] for trial in metrics["cross_validation"]["trials"]] == [1, 5]


@pytest.mark.parametrize(
    ("objective", "valid_label", "invalid_label"),
    [
        ("count:poisson", 0, -1),
        ("reg:tweedie", 0, -0.1),
        ("reg:gamma", 0.01, 0),
        ("reg:gamma", 0.01, 1e-60),
        ("reg:logistic", 1, 1.5),
        ("binary:logistic", 0, -0.5),
        ("binary:logitraw", 1, 2),
        ("reg:squaredlogerror", -0.5, -1),
    ],
)
def test_a_label_outside_the_domain_of_the_objective_is_rejected(objective, valid_label, invalid_label):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0.1, 0.9, (100, 2)), columns=["x", "amount"])
    booster = {"objective": objective, "n_estimators": 2}
    settings = {"label": "amount", "task": "regression", "numeric": "x", "booster": booster, "head.select": False}
    frame.loc[0, "amount"] = valid_label
    fit_core(frame, **settings)
    frame.loc[0, "amount"] = invalid_label
    with pytest.raises(LeaffoldError, match=f"^booster.objective {objective} .* 'amount' .* 1 of the rows.*\\Z"):
        fit_core(frame, **settings)
