"""All fitted feature generators of a model, with the schema and the folds that they depend on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.encoder import Encoder
from leaffold.core.data.folds import Folds
from leaffold.core.data.names import make_unique_names
from leaffold.core.data.schema import Schema, fit_schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureGenerator, FeatureSpec, get_score_family
from leaffold.core.features.registry import FEATURE_GENERATORS
from leaffold.core.metrics_schema import FeatureMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.transformer import Embedder
from leaffold.errors import LeaffoldError

if TYPE_CHECKING:
    from leaffold.config import Config

# Trees split natively on a column's most common categories only. Encodings and the joint model cover the rest.
_MAX_TREE_CATEGORIES = 255


@serializable("featurizer", stored_names={"generators": "scorers", "features": "derived"})
@dataclass
class Featurizer:
    """Appends the generated features to a table. `features` describes the columns of all `generators`, in order."""

    schema: Schema
    target: Target
    folds: Folds
    generators: list[FeatureGenerator]
    features: list[FeatureSpec]
    native_categories: bool
    embedder: Embedder | None = None

    @property
    def encoder(self) -> Encoder:
        """The columns that trees may split on."""
        columns = self.schema.tabular.columns + [feature.name for feature in self.features]
        if not self.native_categories:
            return Encoder(columns, self.schema.categories, ordinal=True)
        categories = {name: values[:_MAX_TREE_CATEGORIES] for name, values in self.schema.categories.items()}
        return Encoder(columns, categories)

    def get_routing_inputs(self, columns: Iterable[str]) -> list[str]:
        """Return the columns that out-of-fold scoring reads: the features, any group or time, and the id if present."""
        names = [*self.schema.roles, *self.folds.columns]
        id_column = self.folds.entities.id_column if self.folds.entities else None
        present = list(columns)
        if id_column is not None and self.schema.match_columns(present, [id_column])[0] in present:
            names.append(id_column)
        return list(dict.fromkeys(names))

    def add_out_of_fold_features(self, table: pa.Table) -> pa.Table:
        """Return `table` with the features, each row's from a model that cannot have been trained on it."""
        return self.add_features(table, self.folds.get_model_indices(table))

    def get_score_columns(self, model_name: str) -> list[str]:
        """Return the columns of the model of one text, one vector column or the joint one, in the order of outputs."""
        family = get_score_family(model_name)
        if any(feature.sources for feature in self.features):
            return [feature.name for feature in self.features if feature.kind == "score" and feature.family == family]
        # Version 0.1.0 saved only the names, with underscores appended where the table had a column of that name.
        return [
            min(
                (feature.name for feature in self.features if re.fullmatch(re.escape(name) + "_*", feature.name)),
                default=name,
            )
            for name in self.target.get_score_names(family)
        ]

    def add_features(self, table: pa.Table, model_indices: np.ndarray) -> pa.Table:
        """Return `table` with the features, each row's from its cross-fitted model in `model_indices`."""
        if self.embedder:
            table = self.embedder.add_vectors(table)
        matrices = [generator.transform(table, model_indices, self.target) for generator in self.generators]
        return self.append_feature_matrix(table, _stack_columns(matrices, table.num_rows))

    def append_feature_matrix(self, table: pa.Table, matrix: np.ndarray) -> pa.Table:
        """Return `table` with the [rows, features] `matrix` as further columns. NaN becomes null."""
        columns = [pa.array(column, from_pandas=True) for column in np.ascontiguousarray(matrix.T)]
        names = [feature.name for feature in self.features]
        return pa.table(table.columns + columns, table.column_names + names)


def fit_featurizer(
    shard: DataShard, roles: dict[str, str], config: "Config"
) -> tuple[Featurizer, np.ndarray, FeatureMetrics]:
    """Fit every registered generator. This is a collective call.

    Returns:
        The featurizer, the out-of-fold [rows, features] of `shard`, and the generators' part of metrics.json.
    """
    _validate_label_scale(shard)
    schema = fit_schema(shard.table, roles, shard.communicator, config.time)
    results = [result for fit_generator in FEATURE_GENERATORS if (result := fit_generator(shard, schema, config))]
    features = [feature for result in results for feature in result.features]
    names = make_unique_names((feature.name for feature in features), roles)
    featurizer = Featurizer(
        schema=schema,
        target=shard.target,
        folds=shard.folds,
        generators=[result.generator for result in results],
        features=[replace(feature, name=name) for feature, name in zip(features, names, strict=True)],
        native_categories=config.head.categories == "native",
    )
    metrics = FeatureMetrics()
    for result in results:
        metrics |= result.metrics
    return featurizer, _stack_columns([result.values for result in results], len(shard)), metrics


def _stack_columns(matrices: list[np.ndarray], row_count: int) -> np.ndarray:
    """`np.hstack` to float32, which also accepts an empty list."""
    return np.concatenate([np.empty((row_count, 0)), *matrices], axis=1, dtype=np.float32)


def _validate_label_scale(shard: DataShard) -> None:
    """Reject a numeric label whose variation is lost in float32, which scores and trees use: about seven digits."""
    if shard.target.task.is_classification:
        return
    mean, std = shard.allreduce_label_scale()
    if abs(mean) > 1e5 * std > 1e-9 * abs(mean):
        raise LeaffoldError(
            f"The label {shard.target.column!r} varies by only {std:.3g} around {mean:.9g}, which is too "
            "fine for trees. Subtract a constant from it."
        )
