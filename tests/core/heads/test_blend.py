import numpy as np
import pytest
from core_fits import make_shard
from leaf_fits import fit_with_leaves, make_interaction_table

from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.core.heads.registry import validate_head
from leaffold.core.heads.stacking import fit_mixture_weights
from leaffold.core.tasks.target import Target


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_mixture_weights_match_a_grid_search(task):
    frame = make_interaction_table(600).eval("w = day + 1")
    shard, _ = make_shard(frame, label=task, task=task, numeric=["a"], weight="w")
    random = np.random.default_rng(0)
    true_margins = shard.target.to_expected_scores(shard.y).astype(float)
    noise_scale = 30
    if shard.target.task.is_classification:
        true_margins = true_margins * 3 - 1.5
        noise_scale = 2
    noises = [random.normal(0, noise_scale * factor, true_margins.shape) for factor in (1, 1.5)]
    margins = np.stack([true_margins + noise for noise in noises], axis=2)
    mask = ~shard.in_holdout
    grid = np.linspace(0, 1, 201)
    losses = [
        shard.allreduce_mean(shard.target.task.compute_losses(margins @ [weight, 1 - weight], shard.y), mask)
        for weight in grid
    ]
    best_weight = grid[np.argmin(losses)]
    np.testing.assert_allclose(fit_mixture_weights(shard, margins, mask), [best_weight, 1 - best_weight], atol=0.005)
    assert 0.5 < fit_mixture_weights(shard, margins, mask, penalty=1)[0] < best_weight


def test_a_poor_member_gets_little_weight_even_with_no_parameter_to_select():
    settings = {"head.kind": "blend", "head.members": ["xgboost", "linear"], "booster": {"n_estimators": 1}}
    metrics = fit_with_leaves(make_interaction_table(1500), "binary", **settings).metrics
    assert metrics["blend"]["weights"]["linear"] > 0.9
    assert metrics["trees"] == 1


def test_a_constraint_that_the_blend_would_break_is_rejected():
    config = make_config({"label": "y", "head.kind": "blend", "booster.monotone_constraints": {"a": 1}})
    with pytest.raises(LeaffoldError, match="monotone_constraints would not hold"):
        validate_head(config, Target("y", "regression", []))
