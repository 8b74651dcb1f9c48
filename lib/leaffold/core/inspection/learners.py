"""Five kinds of tree ensemble from XGBoost and scikit-learn, evaluated on the same rows and folds."""

import time
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.shard import DataShard
from leaffold.core.heads.base import build_validation_splits
from leaffold.core.heads.xgboost.trainer import pad_empty_columns
from leaffold.core.metrics import allreduce_metrics
from leaffold.core.trees.xgboost_trees import get_feature_types
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def compare_learners(shard: DataShard, encoder: Encoder) -> list[dict[str, Any]]:
    """Return each learner's out-of-fold `HoldoutMetrics` plus `learner`, `folds` and `seconds`, best first."""
    splits = build_validation_splits(shard, shard.weight > 0)
    if not splits:
        raise LeaffoldError("The table is too small to validate, so the learners cannot be compared.")
    target = shard.target
    validation_indices = np.flatnonzero(np.any([is_validation for _, is_validation in splits], axis=0))
    results: list[dict[str, Any]] = []
    for name, learner, x in _create_learners(shard, encoder):
        start_time = time.perf_counter()
        scores = np.zeros((len(shard), target.output_count))
        for is_training, is_validation in splits:
            scores[is_validation] = _fit_and_score(learner, x, shard, is_training, is_validation)
        margins = target.task.to_margins(scores)
        metrics = allreduce_metrics(shard.take(validation_indices), margins[validation_indices])
        results.append({"learner": name, **metrics, "folds": len(splits), "seconds": time.perf_counter() - start_time})
    return sorted(results, key=lambda result: result[target.task.loss_metric])


def _create_learners(shard: DataShard, encoder: Encoder) -> Iterator[tuple[str, "BaseEstimator", np.ndarray]]:
    """Yield each learner's name, its estimator and its feature matrix."""
    import xgboost
    from sklearn import ensemble, tree

    suffix = "Classifier" if shard.target.task.is_classification else "Regressor"

    def create_estimator(module: ModuleType, prefix: str, **params: object) -> "BaseEstimator":
        return getattr(module, prefix + suffix)(random_state=0, **params)

    x = pad_empty_columns(encoder.to_matrix(shard.table))
    xgboost_params = {
        "feature_types": get_feature_types(encoder.is_categorical),
        "enable_categorical": True,
        "max_cat_to_onehot": 256,
        "n_jobs": shard.communicator.threads,
    }
    boosting = create_estimator(xgboost, "XGB", n_estimators=150, max_depth=4, learning_rate=0.05, **xgboost_params)
    yield "gradient boosting", boosting, x
    stumps = create_estimator(xgboost, "XGB", n_estimators=400, max_depth=1, learning_rate=0.1, **xgboost_params)
    yield "stumps", stumps, x

    # AdaBoost rejects missing values, so for scikit-learn they are imputed below the column's minimum.
    imputed_x = np.where(np.isnan(x), np.fmin.reduce(x, axis=0, initial=0) * 2 - 1, x)
    shallow_tree = create_estimator(tree, "DecisionTree", max_depth=2)
    yield "AdaBoost", create_estimator(ensemble, "AdaBoost", n_estimators=50, estimator=shallow_tree), imputed_x
    bagging_params = {"n_estimators": 100, "max_samples": 0.5, "n_jobs": shard.communicator.threads}
    forest = create_estimator(ensemble, "RandomForest", min_samples_leaf=5, max_features="sqrt", **bagging_params)
    yield "random forest", forest, imputed_x
    deep_tree = create_estimator(tree, "DecisionTree", min_samples_leaf=5)
    yield "bagging", create_estimator(ensemble, "Bagging", estimator=deep_tree, **bagging_params), imputed_x


def _fit_and_score(
    learner: "BaseEstimator", x: np.ndarray, shard: DataShard, is_training: np.ndarray, is_validation: np.ndarray
) -> np.ndarray:
    """Return the [validation rows, outputs] scores of `learner`, fitted on the training rows."""
    from joblib import parallel_config

    target = shard.target
    y = shard.y[is_training]
    weight = shard.weight[is_training]
    with parallel_config("threading"):
        if not target.task.is_classification:
            return learner.fit(x[is_training], y, sample_weight=weight).predict(x[is_validation])[:, None]
        present_classes, y = np.unique(y.astype(int), return_inverse=True)
        probabilities = np.zeros((is_validation.sum(), len(target.classes)))
        if len(present_classes) == 1:
            probabilities[:, present_classes] = 1
        else:
            learner.fit(x[is_training], y, sample_weight=weight)
            probabilities[:, present_classes] = learner.predict_proba(x[is_validation])
    # Laplace smoothing, so that a class without any of a forest's votes has a bounded loss.
    probabilities = (probabilities * len(y) + 1) / (len(y) + len(target.classes))
    return probabilities if target.has_output_per_class else probabilities[:, 1:]
