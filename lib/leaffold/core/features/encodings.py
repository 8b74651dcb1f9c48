"""Cross-fitted label means and frequencies, for categories with too many values for trees to split well."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target

if TYPE_CHECKING:
    from leaffold.config import Config

GROUP = "encodings"
HIGH_CARDINALITY = 32
# A category's mean is smoothed towards the overall mean, with the weight of this many rows.
_SMOOTHING_ROWS = 10
# With more classes, only the most common get a mean. The joint model reads the categories for all classes.
_MAX_CLASSES = 12


@serializable("encodings")
@dataclass
class TargetEncodings:
    """A lookup table per column: [models, categories + 1, means + frequency]. The last code is missing or unseen."""

    encoder: Encoder
    tables: list[np.ndarray]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        column_codes = _encode_categories(self.encoder, table).T
        encodings = np.hstack([lookup[models, codes] for lookup, codes in zip(self.tables, column_codes, strict=True)])
        encodings[models < 0] = np.nan
        return encodings


def fit_target_encodings(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    columns = [name for name, categories in schema.categories.items() if len(categories) > HIGH_CARDINALITY]
    if GROUP not in config.head.extras or not columns:
        return None
    encoder = schema.tabular.select_columns(columns)
    labels = shard.target.to_expected_scores(shard.y)
    label_means = shard.allreduce_mean(labels, ~shard.in_holdout)
    outputs = np.sort(np.argsort(-label_means, kind="stable")[:_MAX_CLASSES])
    labels_and_ones = np.column_stack([labels[:, outputs], np.ones(len(shard))])
    tables = []
    features = []
    for column, codes in zip(columns, _encode_categories(encoder, shard.table).T, strict=True):
        tables.append(_fit_lookup_table(shard, codes, len(encoder.categories[column]) + 1, labels_and_ones))
        family = f"{column}_mean"
        names = shard.target.get_score_names(family)
        features += [
            FeatureSpec(name=names[output], sources=[column], family=family, group=GROUP) for output in outputs
        ]
        features.append(FeatureSpec(name=f"{column}_frequency", sources=[column], group=GROUP))
    generator = TargetEncodings(encoder, tables)
    return GeneratedFeatures(generator, features, generator.transform(shard.table, shard.model_indices, shard.target))


def _encode_categories(encoder: Encoder, table: pa.Table) -> np.ndarray:
    """Return [rows, columns] codes, with -1 for a missing or unseen value."""
    matrix = encoder.to_matrix(table)
    return np.where(np.isnan(matrix), -1, matrix).astype(np.intp)


def _fit_lookup_table(shard: DataShard, codes: np.ndarray, code_count: int, labels_and_ones: np.ndarray) -> np.ndarray:
    totals = shard.allreduce_totals_by_model(codes % code_count, code_count, labels_and_ones)
    overall_totals = totals.sum(axis=1, keepdims=True)
    overall_weight = overall_totals[..., -1:].clip(1e-30)
    # An unseen value must be encoded like a category without training rows, whatever the labels of missing values.
    totals[:, -1] = 0
    weights = totals[..., -1:]
    prior_sums = _SMOOTHING_ROWS * overall_totals[..., :-1] / overall_weight
    means = (totals[..., :-1] + prior_sums) / (weights + _SMOOTHING_ROWS)
    return np.concatenate([means, weights / overall_weight], axis=2).astype(np.float32)
