"""Recognizing, in any table, the rows that the leaf ensembles were fitted on."""

import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data.entities import EntityDefinition
from leaffold.core.data.key_counts import find_keys
from leaffold.core.data.row_keys import EMPTY_KEY
from leaffold.core.data.shard import ENTITY_KEY, FEATURES_KEY
from leaffold.core.serialization import serializable


@serializable("seen_rows")
@dataclass
class SeenRows:
    """Sorted keys of at most `leaves.sample` rows. A kind of key that would also match new rows is left empty."""

    entities: EntityDefinition
    id_keys: np.ndarray
    feature_keys: np.ndarray
    entity_keys: np.ndarray

    def contains(self, table: pa.Table) -> np.ndarray:
        """Return a mask. The id or the text finds a row after its other columns have changed."""
        keys = self.entities.compute_keys(table)
        has_same_features = find_keys(self.feature_keys, keys.features) >= 0
        id_keys = self.entities.compute_id_keys(table, keys.entity)
        if id_keys is None:
            return has_same_features | (find_keys(self.entity_keys, keys.entity) >= 0)
        has_same_id = find_keys(self.id_keys, id_keys) >= 0
        if self.entities.features_repeat:
            return has_same_id
        # Rows that got their folds by id can share features with a row on the other side.
        return has_same_id | (has_same_features & self.entities.is_kept_together(keys.entity))


def build_seen_rows(sample: pa.Table, entities: EntityDefinition) -> SeenRows:
    """`sample` holds rows of the first stage's table, with its key columns."""
    entity_keys = sample[ENTITY_KEY].to_numpy().view(np.uint64)
    id_keys = entities.compute_id_keys(sample, entity_keys)
    has_unique_texts = bool(entities.texts) and not entities.entities_repeat
    no_keys = np.empty(0, np.uint64)
    return SeenRows(
        # A shared object would be serialized once, but twice after a checkpoint, and the model's files would differ.
        copy.deepcopy(entities),
        id_keys=no_keys if id_keys is None else np.unique(id_keys),
        feature_keys=np.unique(sample[FEATURES_KEY].to_numpy().view(np.uint64)),
        entity_keys=np.unique(entity_keys[entity_keys != EMPTY_KEY]) if has_unique_texts else no_keys,
    )
