"""The linear head: one-hot leaves beside the original features and the scores, on the text models' solver."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.shard import SEEN_BY_LEAVES, DataShard
from leaffold.core.heads.base import (
    HeadFeatures,
    HeadFitResult,
    HeadLearner,
    ValidationSplit,
    build_validation_splits,
    get_seen_mask,
    mark_seen_rows,
)
from leaffold.core.heads.preprocessor import HeadInputs, HeadPreprocessor, encode_leaves_one_hot, fit_preprocessor
from leaffold.core.linear.crossfit import LinearModel
from leaffold.core.linear.matrices import DenseMatrix, Matrix
from leaffold.core.linear.simd import LANES
from leaffold.core.linear.solver import Solver
from leaffold.core.metrics_schema import HeadMetrics, LinearHeadMetrics, RegularizationTrial
from leaffold.core.serialization import serializable

if TYPE_CHECKING:
    from leaffold.config import Config

# A row's leaves form a vector of unit norm, so these values of C suit any number of trees.
C_CANDIDATES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
_C_WITHOUT_VALIDATION = 0.1
# The factors on C of the dense features, the one-hot features and the leaves.
_C_FACTORS = (0.3, 0.1, 1.0)
_TOLERANCE = 3e-3
# The solver fits one model per SIMD lane: first those of the validation splits, and then these two.
_HOLDOUT_LANE = LANES - 2
_FINAL_LANE = LANES - 1
_NO_LANE = -1


@serializable("linear_head", stored_names={"preprocessor": "design"})
@dataclass
class LinearHead:
    """`model` predicts a correction to the preprocessor's base margin."""

    preprocessor: HeadPreprocessor
    model: LinearModel

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        inputs = self.preprocessor.transform(table)
        model_indices = np.zeros(table.num_rows, np.intp)
        correction = self.model.predict_margins(_build_blocks(self.preprocessor, inputs), model_indices)
        return self.preprocessor.to_margins(inputs.base_margin + correction)


class LinearLearner(HeadLearner):
    def fit(
        self, shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
    ) -> HeadFitResult:
        shard = mark_seen_rows(shard, features.leaves)
        head, margins, metrics = cross_fit_linear_head(shard, features, config)
        margins[get_seen_mask(shard)] = np.nan
        return HeadFitResult(head, margins, HeadMetrics(linear=metrics))

    def uses_leaves(self, config: "Config") -> bool:
        return True


def cross_fit_linear_head(
    shard: DataShard, features: HeadFeatures, config: "Config"
) -> tuple[LinearHead, np.ndarray, LinearHeadMetrics]:
    """Return the head, its out-of-fold margins and its metrics. C increases until the validation loss stops falling."""
    task = shard.target.task
    is_seen = get_seen_mask(shard)
    preprocessor = fit_preprocessor(shard, features, use_base_margin=True)
    inputs = preprocessor.transform(shard.table, is_seen)
    splits = _build_lane_splits(shard)
    solver = _create_solver(shard, preprocessor, inputs, splits)
    c_factors = np.repeat(_C_FACTORS, np.diff(solver.edges[:-1]))
    # The final lane may learn from the holdout, whose labels must not affect the iteration count.
    convergence_mask = np.arange(LANES) != _FINAL_LANE

    lane_by_row = np.where(shard.in_holdout, _HOLDOUT_LANE, _NO_LANE)
    for lane, split in enumerate(splits):
        lane_by_row[split.valid_mask] = lane
    is_validated = (lane_by_row != _NO_LANE) & ~shard.in_holdout & ~is_seen & (shard.weight > 0)
    row_count = shard.allreduce_count(is_validated)

    default_candidates = C_CANDIDATES if row_count else [_C_WITHOUT_VALIDATION]
    trials: list[RegularizationTrial] = []
    for c in sorted(config.head.C) or default_candidates:
        penalties = np.repeat(1 / (c * c_factors[:, None]), LANES, axis=1)
        solver.solve(penalties, _TOLERANCE, convergence_mask)
        margins = solver.margins[np.arange(len(shard)), :, lane_by_row].astype(np.float64)
        if not task.is_classification:
            margins = preprocessor.to_margins(margins)
        loss = float(shard.allreduce_mean(task.compute_losses(margins, shard.y), is_validated))
        trials.append(RegularizationTrial(C=c, loss=loss))
        if len(trials) > 1 and shard.communicator.allreduce_any(loss >= trials[-2]["loss"]):
            break
        best_c = c
        best_margins = margins
        best_model = _extract_final_model(solver)

    best_margins[lane_by_row == _NO_LANE] = np.nan
    metrics = LinearHeadMetrics(C=best_c, validation=trials if row_count else [], validation_rows=row_count)
    return LinearHead(preprocessor, best_model), best_margins, metrics


def _build_lane_splits(shard: DataShard) -> list[ValidationSplit]:
    """Return a split per fold, with all of its rows. If there are more folds than lanes, adjacent folds are merged."""
    head_folds = sorted(shard.folds.head_folds)
    merged_index = np.arange(shard.folds.fold_count + 1)
    for group in np.array_split(head_folds, min(_HOLDOUT_LANE, len(head_folds))):
        merged_index[group] = group[0]
    unmarked_table = shard.table.select([name for name in shard.table.column_names if name != SEEN_BY_LEAVES])
    merged_shard = replace(shard, table=unmarked_table, split_index=merged_index[shard.split_index])
    return build_validation_splits(merged_shard, np.ones(len(shard), bool), min_validation_rows=sys.maxsize)


def _create_solver(
    shard: DataShard, preprocessor: HeadPreprocessor, inputs: HeadInputs, splits: list[ValidationSplit]
) -> Solver:
    training_masks = np.repeat(~shard.in_holdout[:, None], LANES, axis=1)
    for lane, split in enumerate(splits):
        training_masks[:, lane] = split.train_mask
    if shard.folds.refit:
        training_masks[:, _FINAL_LANE] = True
    if shard.target.task.is_classification:
        y = shard.y
        initial_margins = preprocessor.prior + inputs.base_margin
    else:
        y = (shard.y - preprocessor.prior) / preprocessor.scale
        initial_margins = inputs.base_margin
    blocks = _build_blocks(preprocessor, inputs)
    solver = Solver(blocks, y, training_masks * shard.weight[:, None], shard.target, shard.communicator)
    # The solver only adds to its margins, so the weights become a correction to `initial_margins`.
    solver.weights[:] = 0
    solver.margins[:] = initial_margins[..., None]
    return solver


def _extract_final_model(solver: Solver) -> LinearModel:
    weights = solver.weights[None, ..., _FINAL_LANE].copy()
    *block_weights, intercepts = np.split(weights, solver.edges[1:-1], axis=1)
    return LinearModel([np.ascontiguousarray(block) for block in block_weights], intercepts[:, 0].astype(np.float64))


def _build_blocks(preprocessor: HeadPreprocessor, inputs: HeadInputs) -> list[Matrix]:
    offsets = preprocessor.leaves.leaf_offsets
    tree_count = len(offsets) - 1
    leaves = encode_leaves_one_hot(inputs.leaf_ids, offsets[:-1], int(offsets[-1]), max(1, tree_count) ** -0.5)
    return [DenseMatrix(inputs.dense), inputs.one_hot, leaves]
