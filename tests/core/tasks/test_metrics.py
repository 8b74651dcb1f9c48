import numpy as np
import pandas as pd
import pytest
from core_fits import make_shard
from sklearn import metrics

from leaffold.core.metrics import allreduce_metrics


def make_scored_shard(task, size, seed, copies=1):
    rng = np.random.default_rng(seed)
    margins = rng.normal(size=(size, 3))
    noisy = margins + rng.gumbel(size=(size, 3))
    y = {"binary": noisy[:, 0] > 1, "multiclass": noisy.argmax(axis=1), "regression": noisy[:, 0]}[task]
    frame = pd.DataFrame({"index": np.arange(size), "y": y, "w": rng.uniform(0.2, 2, size)})
    shard, _ = make_shard(pd.concat([frame] * copies), label="y", task=task, numeric="index", weight="w")
    return shard, margins[shard.table["index"].to_numpy(), : shard.target.output_count]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_weighted_metrics_match_scikit_learn(task):
    shard, margins = make_scored_shard(task, 3000, 0)
    scores = shard.target.task.to_scores(margins).squeeze()
    oracles = {
        "auc": metrics.roc_auc_score,
        "log_loss": metrics.log_loss,
        "accuracy": lambda y, p, **w: metrics.accuracy_score(y, p > 0.5 if p.ndim == 1 else p.argmax(axis=1), **w),
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    actual = allreduce_metrics(shard, margins)
    assert len(actual["intervals"]) == (2 if task == "multiclass" else 3)
    for name in actual["intervals"]:
        assert actual[name] == pytest.approx(oracles[name](shard.y, scores, sample_weight=shard.weight), abs=1e-5)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_an_interval_is_as_wide_as_the_spread_between_samples(task):
    samples = [allreduce_metrics(*make_scored_shard(task, 500, seed)) for seed in range(80)]
    for name in samples[0]["intervals"]:
        half_width = np.mean([np.diff(sample["intervals"][name]) / 2 for sample in samples])
        assert half_width == pytest.approx(1.96 * np.std([sample[name] for sample in samples]), rel=0.25)


def test_duplicates_do_not_narrow_an_interval():
    once, thrice = (
        allreduce_metrics(*make_scored_shard("binary", 500, 0, copies))["intervals"]["auc"] for copies in (1, 3)
    )
    assert thrice == pytest.approx(once)
