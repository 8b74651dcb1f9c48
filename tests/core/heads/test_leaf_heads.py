"""The properties of every head that learns from leaves."""

from dataclasses import replace

import numpy as np
import pytest
from leaf_fits import compute_loss, every_head, fit_head_inputs, fit_with_leaves, make_interaction_table, predict_scores

import leaffold
from leaffold.core.heads.registry import get_head_learner
from leaffold.core.stages.head import select_head_rows

TABLE = make_interaction_table(1500)
TEST_TABLE = make_interaction_table(1000, seed=1)
# No additive model gets below these. The label's noise alone gives about 0.07, 0.48 and 45.
ADDITIVE_LOSSES = {"binary": 0.55, "multiclass": 0.85, "regression": 95}


def fit_head(shard, features, config):
    return get_head_learner(config).fit(shard, features, config)


@every_head
@pytest.mark.parametrize("task", ADDITIVE_LOSSES)
def test_the_head_learns_interactions_and_scores_identically_after_loading(head, task, tmp_path):
    model = fit_with_leaves(TABLE, task, **head)
    assert compute_loss(model, TEST_TABLE) < 0.8 * ADDITIVE_LOSSES[task]
    model.save(tmp_path / "model")
    loaded = leaffold.load(tmp_path / "model")
    expected = predict_scores(model, TEST_TABLE)
    np.testing.assert_array_equal(predict_scores(loaded, TEST_TABLE), expected)
    np.testing.assert_allclose(predict_scores(loaded, TEST_TABLE[7:8]), expected[7:8], rtol=1e-4, atol=1e-6)
    assert loaded.predict(TEST_TABLE[:0]).empty
    extreme_values = TEST_TABLE[:3].assign(a=[np.nan, np.inf, 1e300], kind=[None, "new", "x"])
    assert np.isfinite(predict_scores(loaded, extreme_values)).all()


@pytest.mark.parametrize("task", ADDITIVE_LOSSES)
def test_the_linear_head_needs_leaves_to_learn_interactions(task):
    model = fit_with_leaves(TABLE, task, **{"head.kind": "linear", "leaves.blocks": []})
    assert compute_loss(model, TEST_TABLE) > ADDITIVE_LOSSES[task]


@every_head
@pytest.mark.parametrize(
    "settings",
    [{"leaves.mode": "in_sample", "group": "shop"}, {"leaves.mode": "hybrid", "time": "day", "folds.count": 9}],
    ids=["in_sample", "hybrid"],
)
def test_the_head_validates_only_on_rows_that_the_ensembles_did_not_see(head, settings):
    shard, featurizer, config, features = fit_head_inputs(TABLE, "binary", **head, **settings)
    shard = select_head_rows(shard, featurizer)
    is_validated = ~np.isnan(fit_head(shard, features, config).margins[:, 0]) & ~shard.in_holdout
    is_seen = features.leaves.get_seen_mask(shard)
    assert is_validated.any() and is_seen.any() and not (is_validated & is_seen).any()
    assert not np.isin(shard.group_hash[is_validated], shard.group_hash[is_seen]).any()


@every_head
def test_the_holdout_labels_reach_only_the_refitted_model(head):
    shard, _, config, features = fit_head_inputs(TABLE, "binary", **head)
    flipped = replace(shard, y=np.where(shard.in_holdout, 1 - shard.y, shard.y))
    fit = fit_head(shard, features, config)
    flipped_fit = fit_head(flipped, features, config)
    np.testing.assert_array_equal(fit.margins, flipped_fit.margins)
    differences = fit.head.predict_margins(shard.table) - flipped_fit.head.predict_margins(shard.table)
    assert np.abs(differences).mean() > 0.05
    unrefitted = fit_head(replace(flipped, folds=replace(shard.folds, refit=False)), features, config)
    holdout = shard.table.filter(shard.in_holdout)
    np.testing.assert_allclose(unrefitted.head.predict_margins(holdout), fit.margins[shard.in_holdout], atol=1e-4)


@every_head
def test_weights_resolve_conflicting_labels(head):
    is_flipped = np.arange(len(TABLE)) % 2 == 0
    table = TABLE.assign(binary=TABLE.binary ^ is_flipped, row_weight=np.where(is_flipped, 0.01, 1))
    assert (
        compute_loss(fit_with_leaves(table, "binary", weight="row_weight", **head), TEST_TABLE)
        < ADDITIVE_LOSSES["binary"]
    )


@every_head
@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (12, {}),
        (300, {"leaves.blocks": [], "folds.holdout": 0}),
        (300, {"folds.scheme": "split", "leaves.split": 0.999}),
    ],
    ids=["too few to validate", "no blocks", "no row outside the leaf training set"],
)
def test_degenerate_training_data_still_gives_probabilities(head, row_count, settings):
    scores = predict_scores(fit_with_leaves(TABLE[:row_count], "multiclass", **head, **settings), TEST_TABLE)
    np.testing.assert_allclose(scores.sum(axis=1), 1)
    assert scores.min() > 0
