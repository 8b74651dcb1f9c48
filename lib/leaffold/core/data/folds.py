"""Assignment of rows to splits, and of splits to the cross-fitted models that may score them.

The splits are the folds 0..fold_count-1 and then the holdout. Each row has a position, which is its time or else a
hash of its group or entity. `Folds.boundaries` divides the range of positions into the splits.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing, values
from leaffold.core.data.entities import EntityDefinition
from leaffold.core.data.row_keys import hash_categories
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from leaffold.config.folds import FoldsConfig

# The model index of a row that no model may score.
UNSCORED = -1
# The holdout's value in the feature table's fold column.
HOLDOUT_FOLD = -1
MIN_ROWS_TO_VALIDATE = 30
# What follows "N rows" in a description of the holdout, by `Folds.holdout_scope`.
HOLDOUT_SCOPES = {
    "new_entities": "of entities that training did not see",
    "seen_entities": "of entities that training saw too, as there are too few to set some aside",
    "new_groups": "of groups that training did not see",
    "latest_rows": "from after the training rows",
}
# With fewer distinct keys than this, evenly spaced boundaries in the hash range would give unbalanced or empty folds.
_MIN_KEYS_FOR_EVEN_SPLITS = 200
_TIME_SAMPLE_SIZE = 100_000


class _ModelPlan(NamedTuple):
    training_masks: np.ndarray
    model_by_split: np.ndarray
    refit_model_index: int


@serializable("folds", stored_names={"boundaries": "cuts", "has_validation": "validates"})
@dataclass
class Folds:
    """The rule that maps any row to its split.

    Attributes:
        scheme: "kfold", "split" or "time".
        key_roles: The role of each hashed column: the group, or else the features.
        time: The time column, if there is one.
        boundaries: The ascending positions at which each split after the first starts.
        refit: Whether the model for new rows also trains on the holdout.
        has_validation: Whether the table has enough rows and distinct positions for validation.
        entities: None in models that were saved without it.
        latest_time: The maximum time in the training table.
    """

    scheme: str
    key_roles: dict[str, str]
    time: str | None
    seed: int
    boundaries: list[float]
    has_holdout: bool
    refit: bool
    has_validation: bool
    entities: EntityDefinition | None = None
    group: str | None = None
    latest_time: float = np.inf

    @property
    def fold_count(self) -> int:
        """The number of folds, which is also the holdout's split index."""
        split_count = len(self.boundaries) + 1
        return split_count - 1 if self.has_holdout else split_count

    @property
    def columns(self) -> list[str]:
        """The columns that determine a row's position."""
        return [self.time] if self.time else list(self.key_roles)

    def get_split_indices(self, positions: np.ndarray) -> np.ndarray:
        # A row with a missing time could be any training row, so it goes to split 0, which no model scores.
        return np.searchsorted(self.boundaries, np.nan_to_num(positions, nan=-np.inf), side="right")

    def to_split_indices(self, folds: np.ndarray) -> np.ndarray:
        """Convert the feature table's fold column."""
        return np.where(folds == HOLDOUT_FOLD, self.fold_count, folds)

    @property
    def holdout_scope(self) -> str:
        """The key in `HOLDOUT_SCOPES` of the rows that the holdout metrics cover."""
        if self.time:
            return "latest_rows"
        if self.group:
            return "new_groups"
        return "seen_entities" if self.entities and self.entities.too_few_entities else "new_entities"

    def get_model_indices(self, table: pa.Table) -> np.ndarray:
        """Return, for each row, the index of a model that cannot have trained on it."""
        if self.time:
            times = values.to_float64(table[self.time], self.time)
            model_indices = self.model_by_split[self.get_split_indices(times)]
            return np.where(times > self.latest_time, self.refit_model_index, model_indices)
        if not self.entities:
            return self.get_model_indices_by_key(hashing.hash_rows_exactly(table, self.key_roles))
        if self.group:
            return self.get_model_indices_by_key(hash_categories(table[self.group]))
        keys = self.entities.compute_keys(table)
        fold_keys = self.entities.compute_fold_keys(table, keys)
        return self.model_by_split[self.assign_splits(fold_keys, keys.entity)]

    def get_model_indices_by_key(self, fold_keys: np.ndarray) -> np.ndarray:
        """Return, for the key of each group or entity, the model that did not train on it."""
        return self.model_by_split[self.get_split_indices(hashing.to_uniform(fold_keys, self.seed))]

    def assign_splits(self, fold_keys: np.ndarray, entity_keys: np.ndarray) -> np.ndarray:
        """Return the split indices of rows without a group or time. A dominant entity is never in the holdout."""
        assert self.entities
        positions = hashing.to_uniform(fold_keys, self.seed)
        if self.has_holdout:
            # A dominant entity occurs in every fold, so it would not be new to the model.
            positions = np.where(self.entities.is_dominant(entity_keys), positions * self.boundaries[-1], positions)
        return self.get_split_indices(positions)

    @property
    def training_masks(self) -> np.ndarray:
        """[models, splits]: whether the model trains on the split."""
        return self._model_plan.training_masks

    @property
    def model_by_split(self) -> np.ndarray:
        """The index of the model that scores each split, or `UNSCORED`."""
        return self._model_plan.model_by_split

    @property
    def refit_model_index(self) -> int:
        """The index of the model that scores new rows."""
        return self._model_plan.refit_model_index

    @property
    def head_folds(self) -> list[int]:
        """The folds whose scores the head may train on, with the preferred validation folds first."""
        if self.scheme == "kfold" or self.fold_count == 1:
            return list(range(self.fold_count))
        return list(range(self.fold_count - 1, 0, -1))

    @cached_property
    def _model_plan(self) -> _ModelPlan:
        masks = [tuple(mask) for mask in self._build_training_masks()]
        distinct_masks = list(dict.fromkeys(mask for mask in masks if any(mask)))
        model_indices = np.array([distinct_masks.index(mask) if any(mask) else UNSCORED for mask in masks])
        return _ModelPlan(np.array(distinct_masks), model_indices[:-1], int(model_indices[-1]))

    def _build_training_masks(self) -> list[np.ndarray]:
        """Return the training splits of the model for each split, and then of the model for new rows."""
        splits = np.arange(self.fold_count + 1)
        is_fold = splits < self.fold_count
        if self.scheme == "split":
            return [is_fold & (splits > 0)] + [splits == 0] * (self.fold_count + 1)
        if self.scheme == "time":
            masks = [splits < split for split in splits]
        else:
            masks = [is_fold & (splits != split) for split in splits]
        refit_mask = np.ones_like(is_fold) if self.has_holdout and self.refit else is_fold
        return [*masks, refit_mask]


def plan_folds(
    config: "FoldsConfig",
    entities: EntityDefinition,
    group: str | None,
    time: str | None,
    positions: np.ndarray,
    keys: np.ndarray,
    communicator: Communicator,
) -> Folds:
    """Choose the boundaries. They depend only on the rows, not on their partitioning. This is a collective call."""
    row_count = int(communicator.allreduce_sum([len(keys)])[0])
    if time:
        local_sample = positions[hashing.to_uniform(keys, 0) < _TIME_SAMPLE_SIZE / row_count]
        sample = np.sort(np.concatenate(communicator.allgather(local_sample)))
    else:
        local_sample = np.unique(positions)[:_MIN_KEYS_FOR_EVEN_SPLITS]
        sample = np.unique(np.concatenate(communicator.allgather(local_sample)))
    distinct_count = len(np.unique(sample))
    if time and distinct_count < 3 <= row_count:
        raise LeaffoldError(f"The time column {time!r} needs at least three different values to order the rows.")
    has_validation = row_count >= MIN_ROWS_TO_VALIDATE and distinct_count >= 3
    holdout = config.holdout if has_validation else 0
    boundaries = _compute_quantile_levels(config, holdout)
    if time or len(sample) < _MIN_KEYS_FOR_EVEN_SPLITS:
        boundaries = _compute_boundaries(sample, boundaries, has_holdout=holdout > 0)
    latest_time = max(communicator.allgather(float(positions.max(initial=-np.inf)))) if time else np.inf
    return Folds(
        scheme="time" if time else config.scheme,
        key_roles={group: "categorical"} if group else entities.feature_roles,
        time=time,
        seed=config.seed,
        boundaries=boundaries.tolist(),
        has_holdout=holdout > 0,
        refit=config.refit,
        has_validation=has_validation,
        entities=entities,
        group=group,
        latest_time=latest_time,
    )


def _compute_quantile_levels(config: "FoldsConfig", holdout: float) -> np.ndarray:
    """Return the fraction of rows that precedes each boundary."""
    if config.scheme == "split":
        ends = np.linspace(config.text_share, 1, config.count + 1)
    else:
        ends = np.linspace(0, 1, config.count + 1)[1:]
    return ends * (1 - holdout) if holdout else ends[:-1]


def _compute_boundaries(sample: np.ndarray, levels: np.ndarray, *, has_holdout: bool) -> np.ndarray:
    """Return the quantiles of the sorted positions in `sample`, adjusted so that no split is empty."""
    distinct = np.unique(sample)
    boundaries = sample[(levels * len(sample)).astype(int)]
    if has_holdout:  # At least two folds must precede the holdout.
        boundaries[-1] = max(boundaries[-1], distinct[2])
        boundaries[0] = min(boundaries[0], distinct[distinct < boundaries[-1]][-1])
    return np.unique(boundaries.clip(distinct[1])) if len(distinct) > 1 else boundaries[:0]
