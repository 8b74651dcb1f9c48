from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from core_fits import make_shard
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from leaffold.core.linear import solver
from leaffold.core.linear.crossfit import cross_fit
from leaffold.core.linear.matrices import CsrMatrix, DenseMatrix
from leaffold.core.linear.penalty import RegularizationConfig
from leaffold.core.runtime.communicator import Communicator


def make_problem(task, row_count=600, noise=0.5, **settings):
    random = np.random.default_rng(0)
    x = sparse.random(row_count, 80, density=0.1, format="csr", dtype=np.float32, random_state=0)
    signal = x @ random.normal(size=(80, 3)) + noise * random.normal(size=(row_count, 3))
    y = {"binary": signal[:, 0] > 0, "multiclass": signal.argmax(axis=1), "regression": 1e9 + signal[:, 0]}[task]
    frame = pd.DataFrame({"index": np.arange(row_count), "y": y, "w": random.uniform(0, 2, row_count)})
    shard, _ = make_shard(frame, label="y", task=task, numeric="index", weight="w", **settings)
    return x[shard.table["index"].to_numpy()], shard


def to_csr(x):
    return CsrMatrix(x.indptr.astype(np.int64), x.indices.astype(np.uint32), x.data, x.shape[1])


@pytest.mark.parametrize("fold_count", [5, 10])
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_every_model_matches_scikit_learn_on_the_same_matrix(task, fold_count):
    x, shard = make_problem(task, folds={"count": fold_count})
    blocks = [to_csr(x[:, :50]), DenseMatrix(x[:, 50:].toarray())]
    result = cross_fit(blocks, shard, RegularizationConfig([2.0], tolerance=1e-7))
    x = x.toarray().astype(float)
    to_scores = shard.target.task.to_scores
    assert len(shard.folds.training_masks) == fold_count + 2
    for model_index, training_splits in enumerate(shard.folds.training_masks):
        is_training = training_splits[shard.split_index]
        oracle = Ridge(alpha=0.5) if task == "regression" else LogisticRegression(C=2, tol=1e-9, max_iter=1000)
        oracle.fit(x[is_training], shard.y[is_training], shard.weight[is_training])
        expected = oracle.predict(x)[:, None] if task == "regression" else oracle.predict_proba(x)
        expected = expected[:, -shard.target.output_count :]
        scores = to_scores(result.model.predict_margins(blocks, np.full(len(x), model_index)))
        np.testing.assert_allclose(scores, expected, atol=1e-3, rtol=0)
        is_scored = shard.model_indices == model_index
        np.testing.assert_allclose(to_scores(result.margins[is_scored]), expected[is_scored], atol=1e-3, rtol=0)


def test_the_default_tolerance_stays_close_to_the_optimum():
    x, shard = make_problem("binary")
    default = cross_fit([to_csr(x)], shard, RegularizationConfig([1.0]))
    exact = cross_fit([to_csr(x)], shard, RegularizationConfig([1.0], tolerance=1e-7))
    to_scores = shard.target.task.to_scores
    assert np.abs(to_scores(default.margins) - to_scores(exact.margins)).max() < 0.02


def test_noisier_labels_get_stronger_regularisation():
    problems = [make_problem("binary", noise=noise) for noise in (0.05, 1.5, 100)]
    c_values = [cross_fit([to_csr(x)], shard, RegularizationConfig()).metrics["C"] for x, shard in problems]
    assert c_values[0] > c_values[1] > c_values[2]


def test_the_saved_weights_are_those_of_the_best_candidate():
    x, shard = make_problem("multiclass")
    blocks = [to_csr(x[:, :40]), to_csr(x[:, 40:])]
    result = cross_fit(blocks, shard, RegularizationConfig(nb_weighting=[True, False], penalty_groups={"second": [1]}))
    margins = result.model.predict_margins(blocks, shard.model_indices)
    loss = shard.allreduce_mean(shard.target.task.compute_losses(margins, shard.y), ~shard.in_holdout)
    assert loss == pytest.approx(min(trial["loss"] for trial in result.metrics["validation"]), rel=1e-5)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_thread_count_does_not_change_a_weight(task, monkeypatch):
    monkeypatch.setattr(solver, "_PRODUCTS_PER_THREAD", 100)
    x, shard = make_problem(task)
    blocks = [to_csr(x[:, :50]), to_csr(x[:, 50:])]
    serial, parallel = (
        cross_fit(blocks, replace(shard, communicator=Communicator(threads=count)), RegularizationConfig())
        for count in (1, 3)
    )
    np.testing.assert_array_equal(np.hstack(serial.model.weights), np.hstack(parallel.model.weights))
