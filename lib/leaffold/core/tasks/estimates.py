"""Metric values with each row's influence on them, from which `core.metrics` derives confidence intervals."""

from typing import NamedTuple

import numpy as np

from leaffold.core.runtime.communicator import Communicator


class Estimate(NamedTuple):
    """A metric over all workers, the influence of each of this worker's rows on it, and the metric's range."""

    value: float
    influence: np.ndarray
    bounds: tuple[float, float] = (0, np.inf)


def allreduce_mean(
    row_values: np.ndarray, weight: np.ndarray, communicator: Communicator, upper_bound: float = np.inf
) -> Estimate:
    """Return the weighted mean of `row_values`. Its range starts at zero."""
    total_weight = max(communicator.allreduce_sum([weight.sum()])[0], 1e-300)
    mean = float(communicator.allreduce_sum(np.tensordot(weight, row_values.astype(np.float64), 1)) / total_weight)
    return Estimate(mean, weight / total_weight * (row_values - mean), (0, upper_bound))
