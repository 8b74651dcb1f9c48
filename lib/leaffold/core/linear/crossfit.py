"""A linear model per fold, with its regularisation chosen by validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from leaffold.core.data.shard import DataShard
from leaffold.core.linear.matrices import Matrix
from leaffold.core.linear.penalty import RegularizationConfig
from leaffold.core.linear.search import RegularizationSearch
from leaffold.core.linear.simd import LANES
from leaffold.core.metrics_schema import LinearModelMetrics, RegularizationTrial
from leaffold.core.serialization import serializable


@serializable("linear")
@dataclass
class LinearModel:
    """`weights` holds [models, columns, outputs] per block, and `intercepts` is [models, outputs]."""

    weights: list[np.ndarray]
    intercepts: np.ndarray

    def predict_margins(self, blocks: Sequence[Matrix], model_indices: np.ndarray) -> np.ndarray:
        """Return each row's margins under the model at its index, or NaN where that index is negative."""
        return self.intercepts[model_indices] + self.compute_block_margins(blocks, model_indices, range(len(blocks)))

    def compute_block_margins(
        self, blocks: Sequence[Matrix], model_indices: np.ndarray, block_indices: Sequence[int]
    ) -> np.ndarray:
        """Return the contribution of the blocks at `block_indices` to `predict_margins`."""
        margins = np.zeros((len(model_indices), self.intercepts.shape[1]))
        for index in block_indices:
            blocks[index].add_scores(self.weights[index], model_indices, margins)
        margins[model_indices < 0] = np.nan
        return margins


@dataclass
class CrossFitResult:
    """The fold models, their out-of-fold `margins`, and the chosen regularisation with each candidate's loss."""

    model: LinearModel
    margins: np.ndarray
    metrics: LinearModelMetrics


def cross_fit(blocks: Sequence[Matrix], shard: DataShard, config: RegularizationConfig) -> CrossFitResult:
    """Fit every model of `shard.folds`, eight at a time. The first eight choose the regularisation. Collective."""
    center, scale = _allreduce_label_scale(shard)
    shard = replace(shard, y=(shard.y - center) / scale)
    margins = np.full((len(shard), shard.target.output_count), np.nan)
    weights = []
    for first_model in range(0, len(shard.folds.training_masks), LANES):
        search = RegularizationSearch(blocks, shard, config, first_model, margins)
        if first_model == 0:
            strength = search.find_best()
            trials: list[RegularizationTrial] = [
                {**candidate.to_metrics(), "loss": loss * scale**2} for candidate, loss in search.trials
            ]
        else:
            search.try_candidate(strength)
        weights.append(np.moveaxis(search.weights, 2, 0) * np.float32(scale))
    *block_weights, intercepts = np.split(np.concatenate(weights), search.solver.edges[1:-1], axis=1)
    model = LinearModel([np.ascontiguousarray(part) for part in block_weights], intercepts[:, 0].astype(float) + center)
    metrics: LinearModelMetrics = {**strength.to_metrics(), "validation": trials, "passes": search.solver.passes}
    return CrossFitResult(model, margins * scale + center, metrics)


def _allreduce_label_scale(shard: DataShard) -> tuple[float, float]:
    """Return a center and a scale for the label: float32 would lose one such as 1e9 + x, and ridge is equivariant."""
    if shard.target.task.is_classification:
        return 0.0, 1.0
    center, deviation = shard.allreduce_label_scale()
    return center, deviation or 1.0
