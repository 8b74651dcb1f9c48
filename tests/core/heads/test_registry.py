"""A head is one `HeadLearner` and one registry entry."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from leaf_fits import fit_with_leaves, make_interaction_table, predict_scores

import leaffold
from leaffold import LeaffoldError
from leaffold.config import make_config
from leaffold.core import serialization
from leaffold.core.heads.base import HeadFitResult, HeadLearner
from leaffold.core.heads.registry import (
    HEADS,
    get_worker_packages,
    head_uses_leaves,
    validate_head,
    validate_head_kinds,
)
from leaffold.core.tasks.target import Target

TABLE = make_interaction_table(300)


@dataclass
class MeanHead:
    margins: np.ndarray

    def predict_margins(self, table):
        return np.tile(self.margins, (table.num_rows, 1))


class MeanLearner(HeadLearner):
    def fit(self, shard, features, config, reference_fit=None):
        mean_scores = shard.allreduce_mean(shard.target.to_expected_scores(shard.y), ~shard.in_holdout)
        head = MeanHead(shard.target.task.to_margins(mean_scores))
        return HeadFitResult(head, np.where(shard.in_holdout[:, None], head.predict_margins(shard.table), np.nan))


@pytest.fixture
def mean_head(monkeypatch):
    """Register the head for one test, since other tests enumerate the serializable classes."""
    for name, registry in vars(serialization).items():
        if name.isupper() and isinstance(registry, dict):
            monkeypatch.setattr(serialization, name, registry.copy())
    serialization.serializable("mean_head")(MeanHead)
    monkeypatch.setitem(HEADS, "mean", MeanLearner())


@pytest.mark.usefixtures("mean_head")
def test_a_registered_head_is_fitted_evaluated_and_saved(tmp_path):
    model = fit_with_leaves(TABLE, "binary", **{"head.kind": "mean"})
    assert model.metrics["head"] == "mean"
    assert model.metrics["holdout"]["auc"] == 0.5
    assert "holdout_without_leaves" not in model.metrics
    model.save(tmp_path / "model")
    scores = predict_scores(leaffold.load(tmp_path / "model"), TABLE)
    np.testing.assert_allclose(scores[:, 1], TABLE.binary.mean(), atol=0.05)


@pytest.mark.usefixtures("mean_head")
def test_a_registered_head_can_be_blended():
    model = fit_with_leaves(TABLE, "binary", **{"head.kind": "blend", "head.members": ["mean", "linear"]})
    assert list(model.metrics["blend"]["weights"]) == ["mean", "linear"]


@pytest.mark.usefixtures("mean_head")
def test_a_constraint_is_rejected_for_a_head_that_would_ignore_it():
    config = make_config({"label": "y", "head.kind": "mean", "booster.monotone_constraints": {"a": 1}})
    with pytest.raises(LeaffoldError, match=r"would not hold for head\.kind mean"):
        validate_head(config, Target("y", "regression", []))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"kind": "xgbost"}, r"^head\.kind .* not 'xgbost'\. Did you mean 'xgboost'\?"),
        ({"kind": "blend", "members": ["linaer"]}, r"^head\.members .* not 'linaer'\. Did you mean 'linear'\?"),
        ({"kind": "blend", "members": ["linear", "blend"]}, r"^head\.members .* not 'blend'"),
    ],
)
def test_an_unknown_kind_is_rejected(head, message):
    with pytest.raises(LeaffoldError, match=message):
        validate_head_kinds(make_config({"label": "y", "head": head}))


@pytest.mark.parametrize(
    ("head", "uses_leaves", "packages"),
    [
        ({}, False, []),
        ({"leaves": "score"}, True, []),
        ({"kind": "linear"}, True, []),
        ({"kind": "leafnet"}, True, ["torch"]),
        ({"kind": "blend", "members": ["xgboost"]}, False, []),
        ({"kind": "blend", "members": ["leafnet", "boosted_leafnet"]}, True, ["torch"]),
    ],
)
def test_a_head_declares_its_requirements(head, uses_leaves, packages):
    config = make_config({"label": "y", "head": head})
    assert head_uses_leaves(config) == uses_leaves
    assert get_worker_packages(config) == packages


def test_importing_the_fitted_model_registers_every_head_for_deserialization():
    program = "import sys, leaffold.core.fitted_model; print('leaffold.core.heads.registry' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"
