"""A column of noise must not increase the loss, and `holdout_without_text` must match a fit without the text."""

import numpy as np
import pandas as pd
import pytest
from core_fits import fit_core, fit_features

NUMERIC = [f"x{index}" for index in range(20)]
ROLES = {"label": "y", "group": "row_id", "numeric": NUMERIC}
FAST_BOOSTER = {"learning_rate": 0.2}


def make_table(task, row_count=2000):
    """Return a table whose label is additive in `NUMERIC` and in the words of `signal_text`."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(row_count, len(NUMERIC))), columns=NUMERIC)
    word_indices = random.integers(100, size=(row_count, 6))
    value = frame.sum(axis=1) + random.normal(size=100)[word_indices].sum(axis=1) / 2 + random.normal(size=row_count)
    labels = {"regression": value, "binary": value > 0, "multiclass": np.digitize(value, [-2, 2])}
    noise_texts = join_words(random.integers(2000, size=(row_count, 12)))
    return frame.assign(
        y=labels[task],
        row_id=np.arange(row_count),
        signal_text=join_words(word_indices),
        noise_text=noise_texts,
        repeated_noise_text=noise_texts[random.integers(300, size=row_count)],
        noise_category=random.integers(300, size=row_count),
    )


def join_words(word_indices):
    return np.array([" ".join(f"w{index}" for index in row) for row in word_indices])


def compute_joint_loss(frame, task, **roles):
    metrics = fit_features(frame, **ROLES, task=task, **roles)[-1]
    loss = min(candidate["loss"] for candidate in metrics["joint_model"]["validation"])
    return np.sqrt(loss) if task == "regression" else loss


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("texts", [[], ["signal_text"]])
def test_a_noise_column_adds_under_two_percent_to_the_joint_loss(task, texts):
    frame = make_table(task)
    limit = 1.02 * compute_joint_loss(frame, task, text=texts)
    assert compute_joint_loss(frame, task, text=[*texts, "noise_text"]) < limit
    assert compute_joint_loss(frame, task, text=[*texts, "repeated_noise_text"]) < limit
    assert compute_joint_loss(frame, task, text=texts, categorical="noise_category") < limit


@pytest.mark.parametrize("head_kind", ["xgboost", "linear"])
def test_holdout_without_text_matches_a_fit_without_text(head_kind):
    frame = make_table("regression")
    settings = ROLES | {"task": "regression", "head.kind": head_kind, "booster": FAST_BOOSTER}
    expected = fit_core(frame, **settings).metrics["holdout"]["rmse"]
    noise = fit_core(frame, **settings, text="noise_text").metrics
    signal = fit_core(frame, **settings, text="signal_text").metrics
    assert noise["holdout"]["rmse"] < 1.02 * expected
    assert signal["holdout"]["rmse"] < 0.9 * expected
    for metrics in (noise, signal):
        assert metrics["holdout_without_text"]["rmse"] == pytest.approx(expected, rel=0.02)


def test_the_joint_model_is_removed_where_trees_alone_validate_better():
    frame = make_table("binary", 1000).assign(y=lambda table: table[NUMERIC].sum(axis=1) > 0)
    metrics = fit_core(frame, **ROLES, booster=FAST_BOOSTER).metrics
    assert not metrics["choices"]["start_from_joint"]["used"]
    assert not metrics["choices"]["joint"]["used"]
    assert "joint_score" not in metrics["head_columns"]
