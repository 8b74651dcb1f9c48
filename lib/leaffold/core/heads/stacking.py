"""The mixture weights that combine several predictions with the lowest loss."""

from collections.abc import Callable

import numpy as np

from leaffold.core.data.shard import DataShard


def fit_mixture_weights(shard: DataShard, margins: np.ndarray, mask: np.ndarray, penalty: float = 0.0) -> np.ndarray:
    """Return non-negative weights that sum to one, for [rows, outputs, sources] margins. This is a collective call.

    They minimize the loss on the rows in `mask`, relative to that of equal weights, plus `penalty` times their squared
    distance from equal weights.
    """
    communicator = shard.communicator
    source_count = margins.shape[2]
    equal_weights = np.full(source_count, 1 / source_count)
    allreduce_loss_and_gradient = _create_loss_function(shard, margins, mask)
    equal_loss = allreduce_loss_and_gradient(equal_weights)[0]
    if source_count == 1 or not communicator.allreduce_any(equal_loss > 0):
        return equal_weights

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        totals = allreduce_loss_and_gradient(communicator.broadcast(weights)) / equal_loss
        deviation = weights - equal_weights
        return totals[0] + penalty * deviation @ deviation, totals[1:] + 2 * penalty * deviation

    # Rank 0 runs the optimizer. The other workers evaluate the weights that it broadcasts, until it broadcasts None.
    best_weights = equal_weights
    if communicator.rank == 0:
        best_weights = _minimize_on_simplex(compute_objective, equal_weights)
        communicator.broadcast(None)
    else:
        while (candidate := communicator.broadcast(None)) is not None:
            allreduce_loss_and_gradient(candidate)
    best_weights = communicator.broadcast(best_weights)
    return best_weights / best_weights.sum()


def _create_loss_function(
    shard: DataShard, margins: np.ndarray, mask: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a collective function from mixture weights to one array: the total loss, and then its gradient."""
    task = shard.target.task
    y = shard.y[mask]
    row_weights = shard.weight[mask]
    # `to_expected_scores` would round a numeric label to float32.
    expected_scores = shard.target.to_expected_scores(y) if task.is_classification else y[:, None]
    # The weights sum to one, so only the deviations from the mean matter, and those keep their precision.
    deviations = margins[mask].astype(np.float64)
    mean_margins = deviations.mean(axis=2)
    deviations -= mean_margins[..., None]

    def allreduce_loss_and_gradient(weights: np.ndarray) -> np.ndarray:
        mixed_margins = mean_margins + deviations @ weights
        errors = (task.to_scores(mixed_margins) - expected_scores) * row_weights[:, None] / task.loss_scale
        loss = task.compute_losses(mixed_margins, y) @ row_weights
        return shard.communicator.allreduce_sum(np.r_[loss, np.tensordot(errors, deviations, 2)])

    return allreduce_loss_and_gradient


def _minimize_on_simplex(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], initial_weights: np.ndarray
) -> np.ndarray:
    from scipy.optimize import minimize

    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1, "jac": np.ones_like}
    bounds = [(0, 1)] * len(initial_weights)
    result = minimize(
        objective, initial_weights, jac=True, method="SLSQP", bounds=bounds, constraints=sums_to_one, tol=1e-9
    )
    return result.x.clip(0)
