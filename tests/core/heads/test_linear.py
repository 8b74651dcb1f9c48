import numpy as np
import pytest
from leaf_fits import fit_head_inputs, make_interaction_table
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import OneHotEncoder

from leaffold.core.data.encoder import Encoder
from leaffold.core.heads import linear
from leaffold.core.heads.base import HeadFeatures


@pytest.mark.parametrize("mode", ["hybrid", "held_out"])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_head_on_leaves_alone_matches_scikit_learn(task, mode, monkeypatch):
    monkeypatch.setattr(linear, "_TOLERANCE", 1e-7)
    settings = {"head.kind": "linear", "head.C": 2, "leaves.mode": mode}
    shard, _, config, features = fit_head_inputs(make_interaction_table(800), task, **settings)
    head = linear.LinearLearner().fit(shard, HeadFeatures(Encoder([], {}), [], features.leaves), config).head
    leaf_ids = features.leaves.predict_leaf_matrix(shard.table)
    x = OneHotEncoder(sparse_output=False).fit_transform(leaf_ids) / np.sqrt(leaf_ids.shape[1])
    training_x = x.copy()
    if mode == "held_out":
        training_x[features.leaves.get_seen_mask(shard)] = 0
    if task == "binary":
        expected = LogisticRegression(C=2, tol=1e-8).fit(training_x, shard.y).decision_function(x)
    else:
        expected = Ridge(alpha=1 / 2).fit(training_x, shard.y).predict(x)
    np.testing.assert_allclose(head.predict_margins(shard.table)[:, 0], expected, atol=0.01 * expected.std())
