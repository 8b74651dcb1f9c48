"""The row count and label mean of a row's entity, among the training rows of its cross-fitted model.

Folds that follow `group` or `time` separate an entity's rows. With these columns the head can use an entity's labels
directly, and need not rely on a text score that has memorized them.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.entities import EntityDefinition
from leaffold.core.data.key_counts import allreduce_frequent_keys, find_keys
from leaffold.core.data.row_keys import EMPTY_KEY
from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import ENTITY_KEY, DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

GROUP = "entity_statistics"
_MAX_ENTITIES = 200_000
_MAX_VALUES_PER_MODEL = 400_000
# With more classes, there is only the count.
_MAX_CLASSES = 12


@serializable("entity_statistics")
@dataclass
class EntityStatistics:
    """`statistics` is [models, entities + 1, count + means], in the order of `keys`. The last is any other entity."""

    entities: EntityDefinition
    keys: np.ndarray
    statistics: np.ndarray

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        return self.get_statistics(self.entities.compute_entity_keys(table), models)

    def get_statistics(self, entity_keys: np.ndarray, model_indices: np.ndarray) -> np.ndarray:
        statistics = self.statistics[model_indices, find_keys(self.keys, entity_keys)]
        return np.where(model_indices[:, None] < 0, np.nan, statistics)


def fit_entity_statistics(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    entities = shard.folds.entities
    if not (config.group or config.time) or not entities or not entities.entities_repeat or entities.too_few_entities:
        return None
    count_feature = FeatureSpec(
        name="entity_count",
        sources=entities.texts or list(entities.feature_roles),
        group=GROUP,
        from_text=bool(entities.texts),
    )
    features = [count_feature]
    summands = np.ones((len(shard), 1))
    if shard.target.output_count <= _MAX_CLASSES:
        family = "entity_mean"
        features += [replace(count_feature, name=name, family=family) for name in shard.target.get_score_names(family)]
        summands = np.hstack([summands, shard.target.to_expected_scores(shard.y)])

    entity_keys = shard.get_keys(ENTITY_KEY)
    max_entities = min(_MAX_ENTITIES, _MAX_VALUES_PER_MODEL // len(features))
    keys, _ = allreduce_frequent_keys(entity_keys[entity_keys != EMPTY_KEY], max_entities, shard.communicator)
    code_count = len(keys) + 1
    totals = shard.allreduce_totals_by_model(find_keys(keys, entity_keys) % code_count, code_count, summands)
    totals[:, -1] = 0
    counts = totals[..., :1]
    means = totals[..., 1:] / np.where(counts > 0, counts, np.nan)
    generator = EntityStatistics(entities, keys, np.concatenate([counts, means], axis=2).astype(np.float32))
    return GeneratedFeatures(generator, features, generator.get_statistics(entity_keys, shard.model_indices))
