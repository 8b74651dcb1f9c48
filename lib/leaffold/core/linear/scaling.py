"""Which segments of a linear model's columns are over- or under-regularised, from their out-of-fold contributions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.linear.matrices import CsrMatrix, Matrix
from leaffold.core.runtime.jit import kernel

# The estimated relative decrease of the loss that justifies another solve, for a lower and for a higher multiplier.
_MIN_GAIN_TO_DECREASE = 0.003
_MIN_GAIN_TO_INCREASE = 0.01
_STEP_FACTOR = 4.0
# A segment whose optimal scale is below this is mostly noise, and takes two steps at once.
_NOISE_SCALE = 0.25


@dataclass(frozen=True)
class Segments:
    """A partition of one sparse block: column j belongs to the segment `names[indices[j]]`."""

    names: list[str]
    indices: np.ndarray


def allreduce_segment_factors(
    blocks: list[Matrix],
    block_weights: list[np.ndarray],
    segments: Mapping[int, Segments],
    shard: DataShard,
    lanes: np.ndarray,
    margins: np.ndarray,
) -> dict[str, float]:
    """Return a factor on C for each segment whose contribution to `margins` should be rescaled.

    At the optimal penalty, the optimal scale of an out-of-fold contribution is about 1. It is lower where the segment
    overfits, and higher where it underfits. `lanes` holds each row's model, or -1 to exclude the row.
    """
    task = shard.target.task
    communicator = shard.communicator
    is_included = lanes >= 0
    scores = task.to_scores(margins)
    residuals = shard.target.to_expected_scores(shard.y) - scores
    # The kernel completes the softmax Hessian from the scores.
    curvatures = scores if shard.target.has_output_per_class else task.compute_curvatures(scores, np.ones_like(scores))
    local_loss = task.compute_losses(margins[is_included], shard.y[is_included]) @ shard.weight[is_included]
    loss = float(communicator.allreduce_sum([local_loss])[0]) * task.loss_scale
    factors = {}
    for index, partition in segments.items():
        block = blocks[index]
        assert isinstance(block, CsrMatrix)
        derivatives = np.zeros((len(partition.names), 2))
        csr_arrays = block.indptr, block.indices, block.data
        row_arrays = lanes, shard.weight, residuals, curvatures
        _add_derivatives(*csr_arrays, partition.indices, block_weights[index], *row_arrays, derivatives)
        for name, (slope, curvature) in zip(partition.names, communicator.allreduce_sum(derivatives), strict=True):
            if factor := _choose_factor(slope, curvature, loss):
                factors[name] = factor
    # Workers could round differently, and all must solve the same problem.
    return communicator.broadcast(factors)


def _choose_factor(slope: float, curvature: float, loss: float) -> float | None:
    """Return the factor on C, from a Newton step on the scale of one contribution; None to keep it."""
    if curvature <= 0:
        return None
    # A change of C by `_STEP_FACTOR` cannot move the scale further than this.
    step = float(np.clip(slope / curvature, -1, _STEP_FACTOR - 1))
    decrease = step * slope - step**2 * curvature / 2
    if step > 0:
        return _STEP_FACTOR if decrease > _MIN_GAIN_TO_INCREASE * loss else None
    if decrease <= _MIN_GAIN_TO_DECREASE * loss:
        return None
    return _STEP_FACTOR**-2 if 1 + step < _NOISE_SCALE else 1 / _STEP_FACTOR


@kernel
def _add_derivatives(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    segment_indices: np.ndarray,
    weights: np.ndarray,
    lanes: np.ndarray,
    row_weights: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    derivatives: np.ndarray,
) -> None:
    """Add the loss's negative first and its second derivative by each segment's scale to [segments, 2] sums."""
    output_count = weights.shape[1]
    contributions = np.zeros((len(derivatives), output_count))
    for row in range(len(lanes)):
        if lanes[row] < 0:
            continue
        contributions[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            column = indices[entry]
            for output in range(output_count):
                contributions[segment_indices[column], output] += data[entry] * weights[column, output, lanes[row]]
        for segment in range(len(derivatives)):
            mean = 0.0
            for output in range(output_count):
                contribution = contributions[segment, output]
                mean += curvatures[row, output] * contribution
                derivatives[segment, 0] += row_weights[row] * residuals[row, output] * contribution
                derivatives[segment, 1] += row_weights[row] * curvatures[row, output] * contribution**2
            if output_count > 1:
                # The softmax Hessian is diag(p) - p p^T.
                derivatives[segment, 1] -= row_weights[row] * mean**2
