"""Binary and multiclass classification."""

from typing import Any

import numpy as np

from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.base import Task
from leaffold.core.tasks.estimates import Estimate, allreduce_mean

_MIN_PROBABILITY = 1e-7
_AUC_BIN_COUNT = 2**18


class _ClassificationTask(Task):
    is_classification = True
    loss_metric = "log_loss"

    def compute_curvatures(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights * scores * (1 - scores)

    def allreduce_metrics(
        self, margins: np.ndarray, y: np.ndarray, weight: np.ndarray, communicator: Communicator
    ) -> dict[str, Estimate]:
        return {
            "log_loss": allreduce_mean(self.compute_losses(margins, y), weight, communicator),
            "accuracy": allreduce_mean(self.predict(margins) == y, weight, communicator, upper_bound=1),
        }


class BinaryTask(_ClassificationTask):
    """One output: the log odds of the second class."""

    xgboost_objective = "binary:logistic"
    xgboost_metric = "logloss"

    def to_scores(self, margins: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-margins.clip(-80, 80)))

    def to_margins(self, scores: np.ndarray) -> np.ndarray:
        scores = _clip_probabilities(scores)
        return np.log(scores / (1 - scores))

    def to_probabilities(self, margins: np.ndarray) -> np.ndarray:
        scores = self.to_scores(margins)
        return np.hstack([1 - scores, scores])

    def predict(self, margins: np.ndarray) -> np.ndarray:
        return (margins[:, 0] > 0).astype(np.intp)

    def compute_losses(self, margins: np.ndarray, y: np.ndarray) -> np.ndarray:
        margin = margins[:, 0]
        y = y.reshape(-1, *[1] * (margin.ndim - 1)).astype(margin.dtype)
        return np.maximum(margin, 0) + np.log1p(np.exp(-np.abs(margin))) - y * margin

    def compute_torch_losses(self, margins: Any, y: Any) -> Any:
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(margins[:, 0], y, reduction="none")

    def allreduce_metrics(
        self, margins: np.ndarray, y: np.ndarray, weight: np.ndarray, communicator: Communicator
    ) -> dict[str, Estimate]:
        auc = _allreduce_auc(margins[:, 0], y == 1, weight, communicator)
        metrics = {"auc": auc} if auc else {}
        return metrics | super().allreduce_metrics(margins, y, weight, communicator)


class MulticlassTask(_ClassificationTask):
    """An output per class, under a softmax."""

    xgboost_objective = "multi:softprob"
    xgboost_metric = "mlogloss"

    def count_outputs(self, class_count: int) -> int:
        return class_count

    def to_expected_scores(self, y: np.ndarray, output_count: int) -> np.ndarray:
        return (y[:, None] == np.arange(output_count)).astype(np.float32)

    def to_scores(self, margins: np.ndarray) -> np.ndarray:
        odds = np.exp(margins - margins.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def to_margins(self, scores: np.ndarray) -> np.ndarray:
        return np.log(_clip_probabilities(scores))

    def predict(self, margins: np.ndarray) -> np.ndarray:
        return margins.argmax(axis=1)

    def compute_losses(self, margins: np.ndarray, y: np.ndarray) -> np.ndarray:
        max_margins = margins.max(axis=1)
        log_sums = np.log(np.exp(margins - max_margins[:, None]).sum(axis=1))
        return log_sums + max_margins - margins[np.arange(len(y)), y.astype(np.intp)]

    def compute_torch_losses(self, margins: Any, y: Any) -> Any:
        from torch.nn import functional

        return functional.cross_entropy(margins, y.long(), reduction="none")


def _clip_probabilities(scores: np.ndarray) -> np.ndarray:
    return scores.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def _allreduce_auc(
    margin: np.ndarray, is_positive: np.ndarray, weight: np.ndarray, communicator: Communicator
) -> Estimate | None:
    """Return the AUC from fine histograms, so that no rows are gathered. None if a class has no rows."""
    bins = ((margin.clip(-20, 20) + 20) / 40 * (_AUC_BIN_COUNT - 1)).astype(np.intp)
    classes = is_positive.astype(np.intp)
    local_counts = np.bincount(bins + classes * _AUC_BIN_COUNT, weight, 2 * _AUC_BIN_COUNT).astype(np.float64)
    counts = communicator.allreduce_sum(local_counts).reshape(2, _AUC_BIN_COUNT)
    class_totals = counts.sum(axis=1)
    if not class_totals.all():
        return None
    fraction_below = (counts.cumsum(axis=1) - counts / 2) / class_totals[:, None]
    auc = float(counts[1] @ fraction_below[0] / class_totals[1])
    concordance = np.where(is_positive, fraction_below[0, bins], 1 - fraction_below[1, bins])
    return Estimate(auc, weight / class_totals[classes] * (concordance - auc), (0, 1))
