"""Fits with small leaf blocks and without Spark, and a table whose label only interactions explain."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
from core_fits import fit_core, fit_to_head_inputs

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the torch extra")
LEAF_HEADS = {
    "categories": {"head.leaves": "categories"},
    "score": {"head.leaves": "score"},
    "linear": {"head.kind": "linear"},
    "leafnet": {"head.kind": "leafnet"},
    "boosted_leafnet": {"head.kind": "boosted_leafnet"},
    "blend": {"head.kind": "blend"},
}
every_head = pytest.mark.parametrize(
    "head",
    [
        pytest.param(settings, id=name, marks=[needs_torch] if "leafnet" in name or name == "blend" else [])
        for name, settings in LEAF_HEADS.items()
    ],
)
SMALL_FIT_SETTINGS = {
    "numeric": ["a", "b"],
    "categorical": ["kind"],
    "leaves.blocks": [{"library": "xgboost", "trees": 12, "depth": 4, "learning_rate": 0.5}],
    "booster": {"n_estimators": [20, 40], "learning_rate": 0.2},
    "head.select": False,
    "head.network": {"batch": 128, "epochs": 8, "folds": 2, "stages": 2, "width": 16},
}


def make_interaction_table(row_count, seed=0):
    """`binary`, `multiclass` and `regression` are labels. No sum of one-column effects predicts them well."""
    random = np.random.default_rng(seed)
    a = random.normal(size=row_count)
    b = random.normal(size=row_count)
    kind = random.choice(list("xyz"), row_count)
    signal = 2.0 * np.where((a > 0.3) == (b > -0.3), 1, -1) + (kind == "x")
    noisy_signal = signal + random.logistic(size=row_count) / 2
    return pd.DataFrame(
        {
            "a": a,
            "b": b,
            "kind": kind,
            "binary": noisy_signal > 0,
            "multiclass": np.array(["low", "mid", "top"])[np.digitize(noisy_signal, [-1, 2])],
            "regression": 1000 + 50 * noisy_signal,
            "day": random.integers(200, size=row_count),
            "shop": random.integers(60, size=row_count),
            "id": np.arange(row_count),
        }
    )


def fit_head_inputs(frame, task, **settings):
    """Return the shard, the featurizer, the config and the `HeadFeatures`, for the label named `task`."""
    return fit_to_head_inputs(frame, **{"label": task, "task": task} | SMALL_FIT_SETTINGS | settings)


def fit_with_leaves(frame, task, **settings):
    return fit_core(frame, **{"label": task, "task": task} | SMALL_FIT_SETTINGS | settings)


def predict_scores(model, frame):
    predicted = model.predict(frame)
    return np.stack(predicted.probability) if model.classes else predicted.prediction.to_numpy()


def compute_loss(model, frame):
    from sklearn.metrics import log_loss, root_mean_squared_error

    label = frame[model.fitted.target.column]
    scores = predict_scores(model, frame)
    return log_loss(label, scores, labels=model.classes) if model.classes else root_mean_squared_error(label, scores)
