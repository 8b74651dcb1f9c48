"""Entities: the rows that share a text or, in a table without text, all their features.

An entity's rows stay in one fold, so that no score or holdout metric benefits from another row of the same entity.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from leaffold.core.data import hashing
from leaffold.core.data.key_counts import KeyStatistics, allreduce_frequent_keys, allreduce_key_statistics, find_keys
from leaffold.core.data.row_keys import EMPTY_KEY, hash_categories, hash_rows, hash_strings
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.serialization import serializable

# A table has repeats if at least this fraction of its rows shares a key with another row.
_MIN_REPEATED_FRACTION = 0.05
# Too few for a holdout: under 30 entities, or under 100 that each represent 10 or more separate events.
_MIN_ENTITIES = 30
_MIN_ENTITIES_OF_EVENTS = 100
_MIN_EVENTS_PER_ENTITY = 10
# Rows are separate events if their keys have at least this many distinct labels on average.
_MIN_LABELS_PER_KEY = 1.25
# An entity with this fraction and number of the rows, such as the text "N/A", would be most of its fold.
_DOMINANT_FRACTION = 0.05
_MIN_DOMINANT_ROWS = 100
_MIN_DISTINCT_ID_FRACTION = 0.9


@dataclass
class RowKeys:
    """Uint64 keys per row. `entity` is `EMPTY_KEY` in a row whose texts are all empty."""

    entity: np.ndarray
    features: np.ndarray


@serializable("entity_definition")
@dataclass
class EntityDefinition:
    """How a table's rows map to entities, and how those were distributed in the training table.

    A row's entity is the first of `texts` that is not empty; they are in descending order of distinct values.
    `id_column` is set if an id distinguishes the training rows. The rows of the `dominant_entities`, and all rows if
    there are `too_few_entities`, are assigned to folds individually.
    """

    feature_roles: dict[str, str]
    texts: list[str]
    id_column: str | None
    entities_repeat: bool
    features_repeat: bool
    too_few_entities: bool
    too_few_feature_vectors: bool
    dominant_entities: np.ndarray

    def compute_keys(self, table: pa.Table) -> RowKeys:
        text_keys = {name: hash_strings(table[name]) for name in self.texts}
        return _combine_keys(table, self.feature_roles, text_keys)

    def compute_entity_keys(self, table: pa.Table) -> np.ndarray:
        """Return `compute_keys(table).entity`, without hashing columns that it does not depend on."""
        if not self.texts:
            return hash_rows(table, self.feature_roles)
        keys = hash_strings(table[self.texts[0]])
        for name in self.texts[1:]:
            if (keys == EMPTY_KEY).any():
                keys = np.where(keys == EMPTY_KEY, hash_strings(table[name]), keys)
        return keys

    def compute_id_keys(self, table: pa.Table, entity_keys: np.ndarray) -> np.ndarray | None:
        """Return None if there is no id. Another table may reuse an id, so the key includes the entity."""
        if self.id_column not in table.column_names:
            return None
        return hashing.mix_keys(entity_keys, hash_categories(table[self.id_column]))

    def is_dominant(self, entity_keys: np.ndarray) -> np.ndarray:
        return find_keys(self.dominant_entities, entity_keys) >= 0

    def is_kept_together(self, entity_keys: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose fold follows their entity."""
        if self.too_few_entities:
            return np.zeros(len(entity_keys), bool)
        return (entity_keys != EMPTY_KEY) & ~self.is_dominant(entity_keys)

    def compute_fold_keys(self, table: pa.Table, keys: RowKeys) -> np.ndarray:
        """Return the key that assigns each row's fold: its entity's, or else its id's or its features'."""
        is_kept_together = self.is_kept_together(keys.entity)
        if is_kept_together.all():
            return keys.entity
        id_keys = self.compute_id_keys(table, keys.entity) if self.assigns_folds_by_id else None
        return np.where(is_kept_together, keys.entity, keys.features if id_keys is None else id_keys)

    @property
    def assigns_folds_by_id(self) -> bool:
        """An id survives changes to other columns, but it would separate the duplicates from a join."""
        return self.id_column is not None and (self.too_few_feature_vectors or not self.features_repeat)


def fit_entity_definition(
    table: pa.Table, feature_roles: dict[str, str], id_columns: list[str], y: np.ndarray, communicator: Communicator
) -> tuple[EntityDefinition, RowKeys]:
    """Return the definition, and the keys of this worker's rows. This is a collective call."""
    text_keys = {name: hash_strings(table[name]) for name in sorted(feature_roles) if feature_roles[name] == "text"}
    if len(text_keys) > 1:
        distinct_counts = {name: _allreduce_distinct_count(keys, communicator) for name, keys in text_keys.items()}
        text_keys = {name: text_keys[name] for name in sorted(text_keys, key=lambda name: -distinct_counts[name])}
    keys = _combine_keys(table, feature_roles, text_keys)
    feature_statistics = allreduce_key_statistics(keys.features, communicator)
    # A row without any text counts as the entity of its features.
    entity_keys = np.where(keys.entity == EMPTY_KEY, keys.features, keys.entity)
    entity_statistics = allreduce_key_statistics(entity_keys, communicator)
    too_few_entities = _allreduce_has_few_keys(entity_keys, entity_statistics, y, communicator)
    id_column = _allreduce_id_column(table, id_columns, communicator)
    too_few_feature_vectors = too_few_entities and _allreduce_has_few_keys(
        keys.features, feature_statistics, y, communicator
    )
    definition = EntityDefinition(
        feature_roles=feature_roles,
        texts=list(text_keys),
        id_column=id_column,
        entities_repeat=entity_statistics.repeated_fraction >= _MIN_REPEATED_FRACTION,
        features_repeat=feature_statistics.repeated_fraction >= _MIN_REPEATED_FRACTION,
        too_few_entities=too_few_entities,
        too_few_feature_vectors=too_few_feature_vectors,
        dominant_entities=np.empty(0, np.uint64),
    )
    if definition.entities_repeat and not too_few_entities:
        definition.dominant_entities = _allreduce_dominant_entities(
            keys.entity, entity_statistics.row_count, communicator
        )
    return definition, keys


def _combine_keys(table: pa.Table, feature_roles: dict[str, str], text_keys: dict[str, np.ndarray]) -> RowKeys:
    feature_keys = hash_rows(table, feature_roles, text_keys)
    if not text_keys:
        return RowKeys(feature_keys, feature_keys)
    entity_keys = np.full(table.num_rows, EMPTY_KEY)
    for keys in text_keys.values():
        entity_keys = np.where(entity_keys == EMPTY_KEY, keys, entity_keys)
    return RowKeys(entity_keys, feature_keys)


def _allreduce_distinct_count(keys: np.ndarray, communicator: Communicator) -> float:
    """Return the number of distinct keys other than `EMPTY_KEY`."""
    return allreduce_key_statistics(keys[keys != EMPTY_KEY], communicator).distinct_count


def _allreduce_has_few_keys(
    keys: np.ndarray, statistics: KeyStatistics, y: np.ndarray, communicator: Communicator
) -> bool:
    """Copies of one row, as from a join, share their label. Separate events often do not."""
    distinct_count = statistics.distinct_count
    if distinct_count >= _MIN_ENTITIES_OF_EVENTS or statistics.row_count < _MIN_EVENTS_PER_ENTITY * distinct_count:
        return False
    if distinct_count < _MIN_ENTITIES:
        return True
    labelled_keys = hashing.mix_keys(keys, y.view(np.uint64))
    return allreduce_key_statistics(labelled_keys, communicator).distinct_count >= _MIN_LABELS_PER_KEY * distinct_count


def _allreduce_id_column(table: pa.Table, id_columns: list[str], communicator: Communicator) -> str | None:
    """Return the first id column if nearly all its values are distinct."""
    if not id_columns or pa.types.is_nested(table[id_columns[0]].type):
        return None
    statistics = allreduce_key_statistics(hash_categories(table[id_columns[0]]), communicator)
    return id_columns[0] if statistics.distinct_count >= _MIN_DISTINCT_ID_FRACTION * statistics.row_count else None


def _allreduce_dominant_entities(entity_keys: np.ndarray, row_count: int, communicator: Communicator) -> np.ndarray:
    # A key that is dominant overall is dominant on some worker, and each worker sends its 20 most frequent or more.
    max_count = round(communicator.size / _DOMINANT_FRACTION)
    keys, counts = allreduce_frequent_keys(entity_keys[entity_keys != EMPTY_KEY], max_count, communicator)
    return keys[counts >= max(_MIN_DOMINANT_ROWS, _DOMINANT_FRACTION * row_count)]
