"""The interface of a prediction task: its link function, its loss and its metrics."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.estimates import Estimate


class Task(ABC):
    """A stateless description of a task. Margins and scores are [rows, outputs, ...], and labels `y` are [rows].

    Attributes:
        is_classification: Whether `y` holds class codes, and not numbers.
        loss_metric: The key of `allreduce_metrics` that ranks models.
        xgboost_objective: The default objective of the XGBoost head.
        xgboost_metric: The default metric for its early stopping.
        default_c: Where the linear models' search for C starts.
        loss_scale: The factor on `compute_losses` whose gradient is `scores - expected scores`.
    """

    is_classification: bool
    loss_metric: str
    xgboost_objective: str
    xgboost_metric: str
    default_c: float = 0.3
    loss_scale: float = 1.0

    def count_outputs(self, class_count: int) -> int:
        """Return the number of margins per row."""
        return 1

    def to_expected_scores(self, y: np.ndarray, output_count: int) -> np.ndarray:
        """Return the float32 scores of a perfect model."""
        return y[:, None].astype(np.float32)

    def to_probabilities(self, margins: np.ndarray) -> np.ndarray:
        """Return [rows, classes] probabilities. Only a classification task has them."""
        return self.to_scores(margins)

    @abstractmethod
    def to_scores(self, margins: np.ndarray) -> np.ndarray:
        """Apply the inverse link function."""

    @abstractmethod
    def to_margins(self, scores: np.ndarray) -> np.ndarray:
        """Apply the link function."""

    @abstractmethod
    def predict(self, margins: np.ndarray) -> np.ndarray:
        """Return each row's prediction, in the encoding of `y`."""

    @abstractmethod
    def compute_losses(self, margins: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the [rows, ...] losses."""

    @abstractmethod
    def compute_torch_losses(self, margins: Any, y: Any) -> Any:
        """Return `compute_losses` for PyTorch tensors."""

    @abstractmethod
    def compute_curvatures(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `weights` times the Hessian's diagonal, in a shape that broadcasts to that of `scores`."""

    @abstractmethod
    def allreduce_metrics(
        self, margins: np.ndarray, y: np.ndarray, weight: np.ndarray, communicator: Communicator
    ) -> dict[str, Estimate]:
        """Return the holdout metrics by name, over the rows of all workers."""
