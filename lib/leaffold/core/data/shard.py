"""One worker's partition of the labelled rows, which is the training input of every stage."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing
from leaffold.core.data.folds import Folds
from leaffold.core.runtime import spill
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.tasks.target import Target

# Internal columns, which pass between the stages and are not in the feature table.
ROW_KEY = "_leaffold_key"
GROUP_HASH = "_leaffold_unit"
SAMPLE_KEY = "_leaffold_draw"
WEIGHT = "_leaffold_weight"
ENTITY_KEY = "_leaffold_entity_key"
FEATURES_KEY = "_leaffold_features_key"
INTERNAL_COLUMNS = (ROW_KEY, GROUP_HASH, SAMPLE_KEY, WEIGHT, ENTITY_KEY, FEATURES_KEY)
# Columns of the feature table.
FOLD = "fold"
SPLIT = "split"
SEEN_BY_LEAVES = "seen_by_leaves"


@dataclass
class DataShard:
    """A worker's rows. Every `allreduce_` method is a collective call: all workers must make it, in the same order.

    Attributes:
        y: The label, as `Target.encode` returns it.
        split_index: Each row's fold, or `folds.fold_count` in the holdout.
        row_key: A uint64 hash of each row's values.
        group_hash: A uint64 hash that is shared by rows that are not independent: a group or an entity.
    """

    table: pa.Table
    y: np.ndarray
    weight: np.ndarray
    split_index: np.ndarray
    row_key: np.ndarray
    group_hash: np.ndarray
    folds: Folds
    target: Target
    communicator: Communicator

    @classmethod
    def from_feature_table(
        cls, table: pa.Table, folds: Folds, target: Target, communicator: Communicator
    ) -> "DataShard":
        """Return the shard, sorted by key, of a first-stage table that still has its internal columns."""
        shard = cls(
            table=table,
            y=target.encode(table[target.column]),
            weight=table[WEIGHT].to_numpy(),
            split_index=folds.to_split_indices(table[FOLD].to_numpy()),
            row_key=table[ROW_KEY].to_numpy().view(np.uint64),
            group_hash=table[GROUP_HASH].to_numpy().view(np.uint64),
            folds=folds,
            target=target,
            communicator=communicator,
        )
        return shard.sort_by_key()

    def __len__(self) -> int:
        return len(self.y)

    def __bool__(self) -> bool:
        """A worker without rows must take the same branches as the others."""
        return True

    @property
    def in_holdout(self) -> np.ndarray:
        return self.split_index == self.folds.fold_count

    @property
    def model_indices(self) -> np.ndarray:
        """For each row, the cross-fitted model that scores it."""
        return self.folds.model_by_split[self.split_index]

    def get_keys(self, column: str) -> np.ndarray:
        """Return an internal column as uint64. Spark has only signed integers."""
        return self.table[column].to_numpy().view(np.uint64)

    def take(self, indices: np.ndarray) -> "DataShard":
        """Return the rows at `indices`."""
        arrays = {
            name: getattr(self, name)[indices] for name in ("y", "weight", "split_index", "row_key", "group_hash")
        }
        return replace(self, table=spill.take_rows(self.table, indices), **arrays)

    def sort_by_key(self) -> "DataShard":
        """Sums and subsampling depend on row order, so it must not depend on the input's."""
        return self.take(np.lexsort((self.weight, self.y, self.split_index, self.row_key)))

    def allreduce_count(self, mask: np.ndarray) -> int:
        """Return the number of rows in `mask`, over all workers."""
        return int(self.communicator.allreduce_sum([int(mask.sum())])[0])

    def allreduce_sample_mask(self, mask: np.ndarray, sample_size: int) -> np.ndarray:
        """Subsample `mask` to about `sample_size` rows over all workers. The shard must be sorted by key."""
        duplicate_index = np.arange(len(self)) - np.searchsorted(self.row_key, self.row_key)
        variates = hashing.to_uniform(hashing.mix_keys(self.row_key, duplicate_index), 0)
        return mask & (variates * self.allreduce_count(mask) < sample_size)

    def allreduce_mean(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the weighted mean of [rows, ...] `values` on the rows in `mask`, over all workers."""
        weight = self.weight[mask]
        total_weight = self.communicator.allreduce_sum([weight.sum()])[0]
        weighted_sum = self.communicator.allreduce_sum(np.tensordot(weight, values[mask].astype(np.float64), 1))
        return weighted_sum / max(total_weight, 1e-300)

    def allreduce_label_scale(self) -> tuple[float, float]:
        """Return the mean and standard deviation of a numeric label, outside the holdout."""
        mean = float(self.allreduce_mean(self.y, ~self.in_holdout))
        variance = self.allreduce_mean((self.y - mean) ** 2, ~self.in_holdout)
        return mean, float(np.sqrt(variance))

    def allreduce_totals_by_model(self, codes: np.ndarray, code_count: int, values: np.ndarray) -> np.ndarray:
        """Sum the weighted [rows, columns] `values` by code, over the training rows of each cross-fitted model.

        Returns:
            An array of shape [models, code_count, columns].
        """
        split_count = self.folds.fold_count + 1
        bins = self.split_index * code_count + codes
        local_sums = [np.bincount(bins, column * self.weight, split_count * code_count) for column in values.T]
        sums = self.communicator.allreduce_sum(np.stack(local_sums, axis=1, dtype=np.float64))
        return np.tensordot(self.folds.training_masks, sums.reshape(split_count, code_count, -1), 1)
