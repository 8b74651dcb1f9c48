"""The interface of a head, which is the model that learns from the feature table, and its validation splits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing, values
from leaffold.core.data.encoder import Encoder
from leaffold.core.data.shard import SAMPLE_KEY, SEEN_BY_LEAVES, DataShard
from leaffold.core.features.base import FeatureSpec
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.metrics_schema import HeadMetrics
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

# Folds are added to a validation until it has at least this many rows.
VALIDATION_ROWS = 12_000
_QUANTILE_SAMPLE_ROWS = 20_000
_FALLBACK_SPLIT_SEED = 1 << 34


class Head(Protocol):
    """A fitted head. Implementations are `serializable` dataclasses, since they are saved in the model."""

    def predict_margins(self, table: pa.Table) -> np.ndarray:
        """Return [rows, outputs] margins. `table` has the input columns and the generated ones."""


@dataclass
class HeadFeatures:
    """The inputs that a head may learn from.

    Attributes:
        encoder: Converts a table to the float32 matrix of the tabular columns and the generated ones.
        features: The specs of the generated columns.
        leaves: The leaf blocks, if there are any.
    """

    encoder: Encoder
    features: list[FeatureSpec]
    leaves: LeafSet | None

    @property
    def groups(self) -> dict[str, list[str]]:
        """The names of the optional columns, by group."""
        groups: dict[str, list[str]] = {}
        for spec in self.features:
            if spec.group:
                groups.setdefault(spec.group, []).append(spec.name)
        return groups

    def drop_columns(self, columns: list[str]) -> "HeadFeatures":
        """Return a copy without `columns`, and without the leaf blocks that read any of them."""
        dropped = set(columns)
        leaves = self.leaves
        if leaves:
            leaves = replace(leaves, blocks=[block for block in leaves.blocks if dropped.isdisjoint(block.columns)])
        encoder = self.encoder.select_columns([name for name in self.encoder.columns if name not in dropped])
        return HeadFeatures(encoder, [spec for spec in self.features if spec.name not in dropped], leaves)


@dataclass
class HeadFitResult:
    """The result of `HeadLearner.fit`.

    Attributes:
        head: The model to save. It has learnt from the holdout too if `shard.folds.refit` is set.
        margins: [rows, outputs] for this worker's shard, each from a model that did not learn from the row. They are
            required for the holdout, optional for validation folds, and NaN elsewhere.
        metrics: The head's part of metrics.json.
        member_fits: For a blend, the result of each member, by kind.
    """

    head: Head
    margins: np.ndarray
    metrics: HeadMetrics = field(default_factory=HeadMetrics)
    member_fits: dict[str, "HeadFitResult"] = field(default_factory=dict)


class HeadLearner(ABC):
    """A stateless training algorithm for one `head.kind`. Only `fit` is required."""

    @abstractmethod
    def fit(
        self, shard: DataShard, features: HeadFeatures, config: "Config", reference_fit: HeadFitResult | None = None
    ) -> HeadFitResult:
        """Train on every worker at once, with the same `head` and `metrics` on each. This is a collective call.

        Args:
            shard: This worker's rows, which include the holdout. It may be empty.
            features: The columns and leaves to learn from.
            config: The whole config.
            reference_fit: Set when fitting a baseline with fewer features, to this learner's result on all of them.
                Its hyperparameters may be reused, and only the baseline's holdout margins are read.
        """

    def validate(self, config: "Config", target: Target) -> None:  # noqa: B027
        """Raise a LeaffoldError if `fit` would fail for this config. This runs on the driver, before any training."""

    def uses_leaves(self, config: "Config") -> bool:
        """Return whether `fit` reads `features.leaves`, which sets the default leaf mode and adds a baseline."""
        return False

    def get_worker_packages(self, config: "Config") -> list[str]:
        """Return the optional packages that `fit` imports on the workers."""
        return []


class ValidationSplit(NamedTuple):
    """Two masks over the rows of a shard."""

    train_mask: np.ndarray
    valid_mask: np.ndarray


def mark_seen_rows(shard: DataShard, leaves: LeafSet | None) -> DataShard:
    """Add a column that marks the leaf training set, which `build_validation_splits` then keeps out of validation."""
    if not leaves or SEEN_BY_LEAVES in shard.table.column_names:
        return shard
    return replace(shard, table=shard.table.append_column(SEEN_BY_LEAVES, pa.array(leaves.get_seen_mask(shard))))


def get_seen_mask(shard: DataShard) -> np.ndarray:
    """Return the rows that `mark_seen_rows` marked; none if it was not called."""
    if SEEN_BY_LEAVES not in shard.table.column_names:
        return np.zeros(len(shard), bool)
    return shard.table[SEEN_BY_LEAVES].to_numpy()


def build_validation_splits(
    shard: DataShard, mask: np.ndarray, min_validation_rows: int = VALIDATION_ROWS
) -> list[ValidationSplit]:
    """Return a split of the rows in `mask` per fold, up to `min_validation_rows`. This is a collective call.

    No split includes the holdout. With a time column, the training rows precede the validation rows.
    """
    folds = shard.folds
    if not folds.has_validation:
        return []
    can_train = mask & ~shard.in_holdout
    can_validate = can_train & ~get_seen_mask(shard)
    splits = []
    validation_row_count = 0
    for fold in folds.head_folds:
        if validation_row_count >= min_validation_rows:
            break
        in_training_folds = shard.split_index < fold if folds.time else shard.split_index != fold
        split = ValidationSplit(can_train & in_training_folds, can_validate & (shard.split_index == fold))
        if _allreduce_is_usable(shard, split):
            splits.append(split)
            validation_row_count += shard.allreduce_count(split.valid_mask)
    return splits or _build_fallback_splits(shard, can_train, can_validate)


def _build_fallback_splits(shard: DataShard, can_train: np.ndarray, can_validate: np.ndarray) -> list[ValidationSplit]:
    """Validate on a quarter of the rows, for a head that has only one fold to learn from.

    With a time column that is the latest quarter, unless all rows have the same time.
    """
    orderings = [_get_times(shard)] if shard.folds.time else []
    orderings.append(hashing.to_uniform(shard.group_hash, _FALLBACK_SPLIT_SEED))
    for sort_keys in orderings:
        boundary = _allgather_upper_quartile(shard, sort_keys, can_validate & (shard.weight > 0))
        split = ValidationSplit(can_train & (sort_keys < boundary), can_validate & (sort_keys >= boundary))
        if _allreduce_is_usable(shard, split):
            return [split]
    return []


def _allreduce_is_usable(shard: DataShard, split: ValidationSplit) -> bool:
    """Return whether both sides of `split` have a row of positive weight on some worker."""
    return all(shard.allreduce_count(mask & (shard.weight > 0)) for mask in split)


def _get_times(shard: DataShard) -> np.ndarray:
    """Return each row's time. The head stage receives it as the SAMPLE_KEY column."""
    name = SAMPLE_KEY if SAMPLE_KEY in shard.table.column_names else str(shard.folds.time)
    return values.to_float64(shard.table[name], name)


def _allgather_upper_quartile(shard: DataShard, sort_keys: np.ndarray, mask: np.ndarray) -> float:
    """Return the upper quartile of `sort_keys[mask]` over all workers, above the minimum unless they are all equal."""
    local_sample = sort_keys[shard.allreduce_sample_mask(mask, _QUANTILE_SAMPLE_ROWS)]
    sample = np.sort(np.concatenate(shard.communicator.allgather(local_sample)))
    if not len(sample):
        return np.inf
    second_value = np.unique(sample)[:2][-1]
    return float(max(sample[len(sample) * 3 // 4], second_value))
