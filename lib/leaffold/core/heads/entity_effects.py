"""What the labels of an entity seen in training add to the prediction for its later rows.

The head learns from scores that never saw the row's entity, so it is calibrated for new entities. A row of a seen
entity is scored in the same way, and then gets an offset: the entity's observed labels against the predicted ones,
shrunk by `prior_rows` pseudo-observations that match the prediction. This is a random intercept, or for classes a
Dirichlet update.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leaffold.core.data.folds import Folds
from leaffold.core.data.key_counts import allreduce_frequent_keys, find_keys
from leaffold.core.data.shard import ENTITY_KEY, DataShard
from leaffold.core.heads.base import Head
from leaffold.core.metrics import allreduce_metrics
from leaffold.core.metrics_schema import HoldoutMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

# Entities past these limits, the rarest, are scored as new ones.
_MAX_ENTITIES = 500_000
_MAX_OFFSETS = 2_000_000
_PRIOR_ROW_CANDIDATES = np.geomspace(1e-2, 1e4, 25)
_MIN_VALIDATION_ROWS = 30
_MAX_VALIDATION_CELLS = 200_000
_BATCH_ROWS = 50_000
_MIN_PROBABILITY = 1e-6


@serializable("entity_effects")
@dataclass
class EntityEffects:
    """`offsets` is [entities, outputs], and is added to the margins. `keys` are the entities' keys, ascending."""

    keys: np.ndarray
    offsets: np.ndarray
    prior_rows: float


def needs_entity_effects(folds: Folds, config: "Config") -> bool:
    """Return whether entities repeat and stay in one fold, and the booster settings allow an offset.

    An offset would break the guarantees that stumps, constraints and a custom objective give about the prediction.
    """
    if folds.holdout_scope != "new_entities" or not folds.entities or not folds.entities.entities_repeat:
        return False
    custom_keys = {"objective", "scale_pos_weight", "monotone_constraints", "interaction_constraints"}
    return not any(custom_keys & set(params) or params.get("max_depth") == 1 for params in config.booster.expand_grid())


def fit_entity_effects(shard: DataShard, head: Head, out_of_fold_margins: np.ndarray) -> EntityEffects | None:
    """Return None if too few rows share an entity. This is a collective call.

    `out_of_fold_margins` is NaN in the rows that the head did not validate on.
    """
    is_eligible = _get_eligible_mask(shard)
    batches = (shard.table.slice(start, _BATCH_ROWS) for start in range(0, len(shard), _BATCH_ROWS))
    margins = np.concatenate([np.empty((0, shard.target.output_count)), *map(head.predict_margins, batches)])
    is_validated = is_eligible & ~shard.in_holdout & ~np.isnan(out_of_fold_margins[:, 0])
    if shard.allreduce_count(is_validated):
        prior_rows = _select_prior_rows(shard, is_validated, out_of_fold_margins)
    else:
        prior_rows = _select_prior_rows(shard, is_eligible & ~shard.in_holdout, margins)
    if prior_rows is None:
        return None
    indices = np.flatnonzero(is_eligible if shard.folds.refit else is_eligible & ~shard.in_holdout)
    keys, totals = _allreduce_entity_totals(shard, indices, _compute_row_totals(shard, indices, margins))
    return EntityEffects(keys, _compute_offsets(totals, prior_rows, shard.target).astype(np.float32), prior_rows)


def evaluate_seen_entities(shard: DataShard, margins: np.ndarray, prior_rows: float) -> HoldoutMetrics:
    """Return the metrics of the holdout rows, each scored as if the other rows of its entity had been seen.

    The result is empty if no holdout entity has a second row. This is a collective call.
    """
    indices, totals = _allreduce_other_row_totals(shard, _get_eligible_mask(shard) & shard.in_holdout, margins)
    if not shard.communicator.allreduce_any(len(indices) > 0):
        return {}
    adjusted_margins = margins[indices] + _compute_offsets(totals, prior_rows, shard.target)
    return allreduce_metrics(shard.take(indices), adjusted_margins)


def _get_eligible_mask(shard: DataShard) -> np.ndarray:
    assert shard.folds.entities
    return shard.folds.entities.is_kept_together(shard.get_keys(ENTITY_KEY)) & (shard.weight > 0)


def _select_prior_rows(shard: DataShard, mask: np.ndarray, margins: np.ndarray) -> float | None:
    """Return the candidate with the lowest leave-one-out loss."""
    indices, totals = _allreduce_other_row_totals(shard, mask, margins)
    has_others = np.zeros(len(shard), bool)
    has_others[indices] = True
    if shard.allreduce_count(has_others) < _MIN_VALIDATION_ROWS:
        return None
    is_sampled = shard.allreduce_sample_mask(has_others, _MAX_VALIDATION_CELLS // shard.target.output_count)[indices]
    indices = indices[is_sampled]
    totals = totals[is_sampled]
    losses = []
    for candidate in _PRIOR_ROW_CANDIDATES:
        adjusted_margins = margins[indices] + _compute_offsets(totals, candidate, shard.target)
        losses.append(shard.target.task.compute_losses(adjusted_margins, shard.y[indices]) @ shard.weight[indices])
    best_index = np.argmin(shard.communicator.allreduce_sum(losses))
    return shard.communicator.broadcast(float(_PRIOR_ROW_CANDIDATES[best_index]))


def _allreduce_other_row_totals(
    shard: DataShard, mask: np.ndarray, margins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the masked rows whose entity has other masked rows, and the totals of those others.

    A row's exact duplicates would overstate what an entity says about a different row, so they are left out too,
    unless entities have hardly any other rows.
    """
    indices = np.flatnonzero(mask)
    row_totals = _compute_row_totals(shard, indices, margins)
    keys, entity_totals = _allreduce_entity_totals(shard, indices, row_totals)
    entity_indices = find_keys(keys, shard.get_keys(ENTITY_KEY)[indices])
    has_key = entity_indices >= 0
    indices = indices[has_key]
    row_totals = row_totals[has_key]
    entity_totals = entity_totals[entity_indices[has_key]]
    # Exact duplicates have one `row_key`, and so are on one worker.
    distinct_keys, duplicate_indices = np.unique(shard.row_key[indices], return_inverse=True)
    duplicate_totals = _sum_by_index(row_totals, duplicate_indices, len(distinct_keys))[duplicate_indices]
    other_totals = entity_totals - duplicate_totals
    if shard.communicator.allreduce_sum([_has_rows(other_totals).sum()])[0] < _MIN_VALIDATION_ROWS:
        other_totals = entity_totals - row_totals
    has_others = _has_rows(other_totals)
    return indices[has_others], other_totals[has_others]


def _has_rows(totals: np.ndarray) -> np.ndarray:
    return totals[:, -1] > 1e-6


def _compute_row_totals(shard: DataShard, indices: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return weighted [rows, totals]: the residual for regression, or else the observed and the predicted count of
    each class. The last column is the weight.
    """
    y = shard.y[indices]
    task = shard.target.task
    row_margins = margins[indices].astype(np.float64)
    if task.is_classification:
        columns = [y[:, None] == np.arange(len(shard.target.classes)), task.to_probabilities(row_margins)]
    else:
        columns = [y[:, None] - task.to_scores(row_margins)]
    return np.column_stack([*columns, np.ones(len(y))]) * shard.weight[indices, None]


def _allreduce_entity_totals(
    shard: DataShard, indices: np.ndarray, row_totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of the most frequent entities among the rows at `indices`, and the sum of `row_totals` by key."""
    entity_keys = shard.get_keys(ENTITY_KEY)[indices]
    max_count = min(_MAX_ENTITIES, _MAX_OFFSETS // shard.target.output_count)
    keys, _ = allreduce_frequent_keys(entity_keys, max_count, shard.communicator)
    entity_indices = find_keys(keys, entity_keys)
    has_key = entity_indices >= 0
    local_totals = _sum_by_index(row_totals[has_key], entity_indices[has_key], len(keys))
    return keys, shard.communicator.allreduce_sum(local_totals)


def _sum_by_index(matrix: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    return np.column_stack([np.bincount(indices, column, size) for column in matrix.T]).astype(np.float64)


def _compute_offsets(totals: np.ndarray, prior_rows: float, target: Target) -> np.ndarray:
    weights = totals[:, -1:]
    if not target.task.is_classification:
        return totals[:, :1] / (weights + prior_rows)
    observed, predicted = np.hsplit(totals[:, :-1].clip(0), 2)
    prior = prior_rows * (predicted / weights).clip(_MIN_PROBABILITY)
    offsets = np.log((observed + prior) / (predicted + prior))
    return offsets if target.has_output_per_class else offsets[:, 1:] - offsets[:, :1]
