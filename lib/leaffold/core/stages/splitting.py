"""From a worker's raw rows to a `DataShard`: labels, weights, entities, the holdout and the folds."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing, values
from leaffold.core.data.entities import fit_entity_definition
from leaffold.core.data.folds import plan_folds
from leaffold.core.data.normalizer import normalize_training_table
from leaffold.core.data.row_keys import hash_categories
from leaffold.core.data.schema import get_feature_roles
from leaffold.core.data.shard import ENTITY_KEY, FEATURES_KEY, DataShard
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.target import Target
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from leaffold.config import Config


def create_shard(
    table: pa.Table, roles: dict[str, str], target: Target, config: "Config", communicator: Communicator
) -> DataShard:
    """Set the holdout aside and assign the folds. Rows with equal features must be on the same worker."""
    table = normalize_training_table(table, roles)
    y = target.encode(table[target.column])
    weight = _read_weights(table, config.weight, communicator)
    _validate_labels(y, target, communicator)

    id_columns = [name for name, role in roles.items() if role == "id"]
    entities, keys = fit_entity_definition(table, get_feature_roles(roles), id_columns, y, communicator)
    row_key = keys.features
    if config.group:
        group_hash = _hash_groups(table, config.group, communicator)
    else:
        group_hash = entities.compute_fold_keys(table, keys)
        if entities.too_few_feature_vectors:
            row_key = group_hash if entities.assigns_folds_by_id else _number_duplicates(row_key, y, weight)
            group_hash = row_key

    if config.time:
        positions = _read_times(table, config.time, communicator)
    else:
        positions = hashing.to_uniform(group_hash, config.folds.seed)
    if config.group or config.time:
        folds = plan_folds(config.folds, entities, config.group, config.time, positions, row_key, communicator)
        split_index = folds.get_split_indices(positions)
    else:
        positions = positions[~entities.is_dominant(keys.entity)]
        folds = plan_folds(config.folds, entities, None, None, positions, row_key, communicator)
        split_index = folds.assign_splits(group_hash, keys.entity)

    table = table.append_column(ENTITY_KEY, pa.array(keys.entity.view(np.int64)))
    table = table.append_column(FEATURES_KEY, pa.array(keys.features.view(np.int64)))
    return DataShard(table, y, weight, split_index, row_key, group_hash, folds, target, communicator).sort_by_key()


def _validate_labels(y: np.ndarray, target: Target, communicator: Communicator) -> None:
    if communicator.allreduce_any(~np.isfinite(y).all()):
        raise LeaffoldError(f"The label {target.column!r} holds values that are not finite numbers.")
    if target.task.is_classification and communicator.allreduce_any((y < 0).any()):
        raise LeaffoldError("The table gave other labels when it was read again. Save it first, and fit on that.")


def _number_duplicates(keys: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return distinct keys for rows with equal `keys`, which do not depend on the order of the rows."""
    order = np.lexsort((weight, y, keys))
    copy_indices = np.empty(len(keys), np.int64)
    copy_indices[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return hashing.mix_keys(keys, copy_indices)


def _hash_groups(table: pa.Table, column: str, communicator: Communicator) -> np.ndarray:
    names, indices = values.factorize(table[column])
    is_missing = np.array([name is None for name in names], bool)[indices]
    if missing_count := communicator.allreduce_sum([is_missing.sum()])[0]:
        raise LeaffoldError(
            f"The group column {column!r} is missing in {missing_count:,} rows, "
            "which may be one group or many. Fill it."
        )
    return hash_categories(table[column])


def _read_weights(table: pa.Table, column: str | None, communicator: Communicator) -> np.ndarray:
    """Return the weights with a mean of one, so that their unit does not change the regularization."""
    if column is None:
        return np.ones(table.num_rows)
    weights = values.to_float64(table[column], column)
    is_valid = np.isfinite(weights) & (weights >= 0)
    local_sums = [(~is_valid).sum(), weights[is_valid].sum(), (weights > 0).sum()]
    invalid_count, total, positive_count = communicator.allreduce_sum(local_sums)
    if invalid_count:
        raise LeaffoldError(
            f"The weight column {column!r} has {invalid_count:,.0f} missing, negative or infinite values."
        )
    if not positive_count:
        raise LeaffoldError(f"The weight column {column!r} is zero in every row.")
    # Rounding keeps the last bits of a sum, which depend on row order, out of the model.
    return weights / float(np.float32(total / positive_count))


def _read_times(table: pa.Table, column: str, communicator: Communicator) -> np.ndarray:
    times = values.to_float64(table[column], column)
    if missing_count := communicator.allreduce_sum([(~np.isfinite(times)).sum()])[0]:
        raise LeaffoldError(
            f"The time column {column!r} is missing in {missing_count:,} rows. Fill it, or leave them out."
        )
    return times
