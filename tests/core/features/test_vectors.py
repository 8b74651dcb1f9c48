import numpy as np
import pandas as pd
import pytest
from core_fits import make_shard
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import leaffold
from leaffold.core.data.frames import to_arrow
from leaffold.core.data.schema import Schema
from leaffold.core.features import vectors
from leaffold.errors import LeaffoldError

SCHEMA = Schema({"v": "vector"}, {}, [])


def make_vector_frame(row_count, width, signal=3.0, seed=0):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(row_count, width)) * np.linspace(2, 1, width)
    y = (random.logistic(size=row_count) < signal * matrix.sum(axis=1) / np.sqrt(width)).astype(int)
    return pd.DataFrame({"id": np.arange(row_count), "v": list(100 * matrix + 500), "y": y})


def fit_vectors(frame, **settings):
    """Return the shard, its generated features, and its vectors as a matrix."""
    shard, config = make_shard(frame, label="y", numeric="id", **settings)
    return shard, vectors.fit_vector_features(shard, SCHEMA, config), np.stack(shard.table["v"].to_pylist())


def test_scores_are_those_of_a_logistic_regression_on_the_other_folds():
    shard, result, matrix = fit_vectors(make_vector_frame(600, 8, signal=1))
    centered = matrix - matrix[~shard.in_holdout].mean(axis=0)
    centered /= np.sqrt(np.square(centered[~shard.in_holdout]).sum(axis=1).mean())
    train = ~shard.in_holdout & (shard.split_index != 2)
    oracle = LogisticRegression(C=result.metrics["vector_models"]["v"]["C"]).fit(centered[train], shard.y[train])
    expected = oracle.predict_proba(centered[shard.split_index == 2])[:, 1]
    np.testing.assert_allclose(result.values[shard.split_index == 2, 0], expected, atol=0.02)


def test_noise_has_no_signal_out_of_fold():
    shard, result, _ = fit_vectors(make_vector_frame(600, 300, signal=0))
    in_sample = result.generator.transform(
        shard.table, np.full(len(shard), shard.folds.refit_model_index), shard.target
    )
    assert roc_auc_score(shard.y, result.values[:, 0]) < 0.57 < 0.75 < roc_auc_score(shard.y, in_sample[:, 0])


def test_svd_gives_the_principal_components_of_the_training_rows():
    shard, result, matrix = fit_vectors(make_vector_frame(400, 10), language_model={"mode": "svd", "components": 3})
    expected = PCA(3).fit(matrix[~shard.in_holdout]).transform(matrix)
    assert [feature.name for feature in result.features] == ["v_0", "v_1", "v_2"]
    np.testing.assert_allclose(np.abs(np.corrcoef(result.values.T, expected.T)[:3, 3:].diagonal()), 1, atol=1e-5)


def test_a_vector_of_another_length_is_rejected():
    shard, result, _ = fit_vectors(make_vector_frame(100, 4))
    with pytest.raises(LeaffoldError, match="'v' holds vectors of 4 numbers, but one has 5"):
        result.generator.transform(to_arrow(make_vector_frame(2, 5)), np.zeros(2, int), shard.target)


def test_a_vector_column_is_fitted_and_scored_on_spark(spark):
    frame = make_vector_frame(500, 12)
    new_frame = make_vector_frame(200, 12, seed=1)
    frame.loc[0, "v"] = None
    model = leaffold.fit(frame, "y", id="id", leaves={"blocks": []})
    new_frame["v"] = [None, [], [None, *[1.0] * 11], *(vector.tolist() for vector in new_frame.v[3:])]
    in_pandas = np.stack(model.predict(new_frame).probability)
    assert model.metrics["roles"]["v"] == "vector"
    assert roc_auc_score(new_frame.y, in_pandas[:, 1]) > 0.9
    # One partition holds only the missing vector.
    partitions = [
        spark.createDataFrame(partition.values.tolist(), "id long, v array<double>, y long")
        for partition in (new_frame[:1], new_frame[1:])
    ]
    on_spark = model.predict(partitions[0].union(partitions[1])).toPandas().sort_values("id")
    np.testing.assert_allclose(np.stack(on_spark.probability), in_pandas, atol=1e-6)
