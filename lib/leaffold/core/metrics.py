"""A task's metrics over all workers, with 95% confidence intervals.

Each interval comes from the rows' influence on the metric, summed within clusters of whole groups or entities, so that
their rows do not count as independent evidence.
"""

import numpy as np

from leaffold.core.data import hashing
from leaffold.core.data.shard import DataShard
from leaffold.core.metrics_schema import HoldoutMetrics
from leaffold.core.tasks.estimates import Estimate

_CLUSTER_COUNT = 1024
_CLUSTER_SEED = 1 << 32


def allreduce_metrics(shard: DataShard, margins: np.ndarray) -> HoldoutMetrics:
    """Return the metrics of [rows, outputs] `margins` on the rows of all workers."""
    task = shard.target.task
    estimates = task.allreduce_metrics(margins.astype(np.float64), shard.y, shard.weight, shard.communicator)
    return {
        **{name: estimate.value for name, estimate in estimates.items()},  # type: ignore[typeddict-item]
        "rows": shard.allreduce_count(np.ones(len(shard), bool)),
        "intervals": {name: _allreduce_interval(shard, estimate) for name, estimate in estimates.items()},
    }


def _allreduce_interval(shard: DataShard, estimate: Estimate) -> list[float] | None:
    from scipy.special import stdtrit

    clusters = (hashing.to_uniform(shard.group_hash, _CLUSTER_SEED) * _CLUSTER_COUNT).astype(np.intp)
    sums = [np.bincount(clusters, row_values, _CLUSTER_COUNT) for row_values in (estimate.influence, shard.weight)]
    influences, weights = shard.communicator.allreduce_sum(np.array(sums, np.float64))
    cluster_count = np.count_nonzero(weights)
    if cluster_count < 2:
        return None
    standard_error = np.sqrt(influences @ influences * cluster_count / (cluster_count - 1))
    half_width = stdtrit(cluster_count - 1, 0.975) * standard_error
    return np.clip([estimate.value - half_width, estimate.value + half_width], *estimate.bounds).tolist()
