"""Labels here are noise, so any signal is a leak. Each test has a control in which the leak is let in."""

import numpy as np
import pandas as pd
import pytest
from core_fits import fit_core, fit_features
from sklearn.metrics import roc_auc_score

ROLES = {"label": "y", "text": "text", "numeric": "x", "categorical": "shop"}
CROSS_FITTED = ["text_score", "joint_score", "joint_text", "joint_tabular", "shop_mean"]


def make_sentences(rng, row_count, word_count=8):
    return [" ".join(f"w{word}" for word in rng.integers(20_000, size=word_count)) for _ in range(row_count)]


def make_noise_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "text": make_sentences(rng, row_count),
        "x": rng.normal(size=row_count),
        "shop": rng.integers(900, size=row_count),
    }
    return pd.DataFrame({**columns, "y": rng.integers(2, size=row_count)})


def make_clustered_table(cluster_count=700, size=5):
    """Rows of a cluster share their label, shop and most words, but no two are duplicates."""
    rng = np.random.default_rng(1)
    frame = make_noise_table(cluster_count).rename_axis("cluster").reset_index().loc[lambda f: f.index.repeat(size)]
    return frame.assign(text=frame.text + " " + make_sentences(rng, len(frame), 2), x=rng.normal(size=len(frame)))


def compute_auc(y, scores):
    is_scored = ~np.isnan(scores)
    return roc_auc_score(y[is_scored], scores[is_scored])


def compute_out_of_fold_aucs(frame, **settings):
    shard, *_ = fit_features(frame, **ROLES | settings)
    return np.array([compute_auc(shard.y, shard.table[name].to_numpy()) for name in CROSS_FITTED])


@pytest.mark.parametrize("scheme", ["kfold", "split"])
def test_repeated_rows_show_no_signal_but_in_sample_scores_do(scheme):
    frame = pd.concat([make_noise_table(1500)] * 3)
    shard, featurizer, *_ = fit_features(frame, **ROLES, folds={"scheme": scheme})
    raw = shard.table.select(frame.columns)
    routed = featurizer.add_features(raw, featurizer.folds.get_model_indices(raw))
    in_sample = featurizer.add_features(raw, np.full(len(shard), featurizer.folds.refit_model_index))
    for name in CROSS_FITTED:
        # On noise, out-of-fold AUCs spread further below 0.5 than above it, where a leak would put them.
        assert 0.4 < compute_auc(shard.y, shard.table[name].to_numpy()) < 0.56
        np.testing.assert_allclose(routed[name].to_numpy(), shard.table[name].to_numpy(), atol=1e-6)
    assert compute_auc(shard.y, in_sample["text_score"].to_numpy()) > 0.7
    assert abs(fit_core(frame, **ROLES, folds={"scheme": scheme}).metrics["holdout"]["auc"] - 0.5) < 0.12


@pytest.mark.parametrize("role", ["group", "time"])
def test_clusters_show_no_signal_unless_the_folds_ignore_them(role):
    frame = make_clustered_table()
    assert np.abs(compute_out_of_fold_aucs(frame, **{role: "cluster"}) - 0.5).max() < 0.08
    assert abs(fit_core(frame, **ROLES, **{role: "cluster"}).metrics["holdout"]["auc"] - 0.5) < 0.17
    assert compute_out_of_fold_aucs(frame)[0] > 0.95
    assert fit_core(frame, **ROLES).metrics["holdout"]["auc"] > 0.95


def test_many_copies_of_rows_without_text_show_no_signal():
    frame = pd.concat([make_noise_table(600)] * 10)
    settings = {"label": "y", "numeric": ["x", "shop"], "booster": {"n_estimators": 200, "learning_rate": 0.3}}
    assert abs(fit_core(frame, **settings).metrics["holdout"]["auc"] - 0.5) < 0.2
    unrelated = frame.assign(row=np.arange(len(frame)))
    assert fit_core(unrelated, **settings, group="row").metrics["holdout"]["auc"] > 0.85


def flip_labels(frame, shard, mask):
    """Return `frame` with other labels in the rows of `mask`."""
    return frame.assign(y=frame.y.where(~frame.id.isin(shard.table["id"].to_numpy()[mask]), 1 - frame.y))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_holdout_labels_reach_no_cross_fitted_column(task):
    frame = make_clustered_table(300).assign(id=np.arange(1500))
    if task == "regression":
        frame["y"] = frame.y + frame.cluster % 3
    settings = ROLES | {"id": "id", "task": task}
    shard, featurizer, *_ = fit_features(frame, **settings)
    changed = flip_labels(frame, shard, shard.in_holdout)
    changed_shard, *_ = fit_features(changed, **settings)
    for column in featurizer.features:
        np.testing.assert_allclose(
            changed_shard.table[column.name], shard.table[column.name], atol=1e-5, err_msg=column.name
        )


def test_a_block_is_not_scored_by_later_labels():
    frame = make_noise_table(2000).assign(id=np.arange(2000), text=lambda f: f.text + f.y.map({0: " bad", 1: " good"}))
    settings = ROLES | {"id": "id", "time": "id", "text_model.C": 1}
    shard, *_ = fit_features(frame, **settings)
    changed_shard, *_ = fit_features(flip_labels(frame, shard, shard.split_index >= 2), **settings)
    change = np.abs(changed_shard.table["text_score"].to_numpy() - shard.table["text_score"].to_numpy())
    assert np.isnan(change[shard.split_index == 0]).all()
    assert change[(shard.split_index == 1) | (shard.split_index == 2)].max() < 5e-3
    assert change[shard.split_index == 4].mean() > 0.1
