"""Regression under squared error."""

from typing import Any

import numpy as np

from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.base import Task
from leaffold.core.tasks.estimates import Estimate, allreduce_mean


class RegressionTask(Task):
    """One output, which is the prediction itself."""

    is_classification = False
    loss_metric = "rmse"
    xgboost_objective = "reg:squarederror"
    xgboost_metric = "rmse"
    default_c = 0.1
    loss_scale = 0.5

    def to_scores(self, margins: np.ndarray) -> np.ndarray:
        return margins

    def to_margins(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def predict(self, margins: np.ndarray) -> np.ndarray:
        return margins[:, 0]

    def compute_losses(self, margins: np.ndarray, y: np.ndarray) -> np.ndarray:
        margin = margins[:, 0]
        return (margin - y.reshape(-1, *[1] * (margin.ndim - 1)).astype(margin.dtype)) ** 2

    def compute_torch_losses(self, margins: Any, y: Any) -> Any:
        return (margins[:, 0] - y) ** 2

    def compute_curvatures(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights

    def allreduce_metrics(
        self, margins: np.ndarray, y: np.ndarray, weight: np.ndarray, communicator: Communicator
    ) -> dict[str, Estimate]:
        mse = allreduce_mean(self.compute_losses(margins, y), weight, communicator)
        rmse = mse.value**0.5
        metrics = {
            "rmse": Estimate(rmse, mse.influence / (2 * rmse or 1)),
            "mae": allreduce_mean(np.abs(margins[:, 0] - y), weight, communicator),
        }
        label_mean = allreduce_mean(y, weight, communicator).value
        variance = allreduce_mean((y - label_mean) ** 2, weight, communicator)
        if variance.value:
            influence = (mse.value * variance.influence / variance.value - mse.influence) / variance.value
            metrics["r2"] = Estimate(1 - mse.value / variance.value, influence, (-np.inf, 1))
        return metrics
