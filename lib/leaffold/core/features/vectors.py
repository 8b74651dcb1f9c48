"""Features from vector columns, a transformer's or the table's: linear scores, or the components themselves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from leaffold.core.data.schema import Schema
from leaffold.core.data.shard import DataShard
from leaffold.core.features.base import FeatureSpec, GeneratedFeatures, describe_scores
from leaffold.core.linear.crossfit import LinearModel, cross_fit
from leaffold.core.linear.penalty import RegularizationConfig
from leaffold.core.linear.vectors import VectorScaler, fit_vector_scaler
from leaffold.core.metrics_schema import FeatureMetrics
from leaffold.core.serialization import serializable
from leaffold.core.tasks.target import Target
from leaffold.core.transformers.transformer import get_input_column, get_vector_column

if TYPE_CHECKING:
    from leaffold.config import Config

# The values of `language_model.mode` in which the trees read the vectors' components, and no linear model does.
_COMPONENT_MODES = ("embeddings", "svd")


@serializable("vector_scores")
@dataclass
class VectorScores:
    """A cross-fitted linear model for each vector column."""

    maps: list[VectorScaler]
    models: list[LinearModel]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        scores = []
        for scaler, model in zip(self.maps, self.models, strict=True):
            margins = model.predict_margins([scaler.to_matrix(table)], models)
            scores.append(target.task.to_scores(margins))
        return np.hstack(scores)


@serializable("vector_components")
@dataclass
class VectorComponents:
    """Each scaled vector, projected onto its column's [width, components] `axes` unless those are None."""

    maps: list[VectorScaler]
    axes: list[np.ndarray | None]

    def transform(self, table: pa.Table, models: np.ndarray, target: Target) -> np.ndarray:
        components = []
        for scaler, axes in zip(self.maps, self.axes, strict=True):
            matrix = scaler.to_matrix(table).data
            components.append(matrix if axes is None else matrix @ axes)
        return np.hstack(components)


@dataclass
class _VectorInput:
    """A vector column's fitted scaler, and the prefix of its features' names."""

    scaler: VectorScaler
    prefix: str
    from_text: bool

    @property
    def sources(self) -> list[str]:
        return [get_input_column(self.scaler.column)]


def fit_joint_scalers(shard: DataShard, schema: Schema, config: "Config") -> list[VectorScaler]:
    """Return a scaler for each vector column that the joint model reads: none, if the trees read them instead."""
    if not config.text_model.joint or config.language_model.mode in _COMPONENT_MODES:
        return []
    return [vector.scaler for vector in _fit_inputs(shard, schema, config)]


def fit_vector_features(shard: DataShard, schema: Schema, config: "Config") -> GeneratedFeatures | None:
    """Generate each vector column's components or its score, depending on `language_model.mode`."""
    inputs = _fit_inputs(shard, schema, config)
    if not inputs:
        return None
    if config.language_model.mode in _COMPONENT_MODES:
        return _fit_components(shard, inputs, config)
    return _fit_scores(shard, inputs, config)


def _fit_inputs(shard: DataShard, schema: Schema, config: "Config") -> list[_VectorInput]:
    """Return the embedded texts and then the table's vector columns, except those that hold no vector."""
    language_model = config.language_model
    texts = [] if language_model.mode == "finetune" else language_model.select_text_columns(schema.roles)
    inputs = [
        _VectorInput(fit_vector_scaler(shard, get_vector_column(name)), f"{name}_lm", from_text=True) for name in texts
    ]
    inputs += [
        _VectorInput(fit_vector_scaler(shard, name), name, from_text=False) for name in schema.get_columns("vector")
    ]
    return [vector for vector in inputs if len(vector.scaler.mean)]


def _fit_scores(shard: DataShard, inputs: list[_VectorInput], config: "Config") -> GeneratedFeatures:
    scalers = [vector.scaler for vector in inputs]
    results = shard.communicator.map_in_threads(
        lambda scaler: cross_fit([scaler.to_matrix(shard.table)], shard, RegularizationConfig()), scalers
    )
    features = []
    for vector in inputs:
        features += describe_scores(
            vector.prefix, vector.sources, shard.target, from_text=vector.from_text, in_joint=config.text_model.joint
        )
    generator = VectorScores(scalers, [result.model for result in results])
    scores = np.hstack([shard.target.task.to_scores(result.margins) for result in results])
    model_metrics = {vector.prefix: result.metrics for vector, result in zip(inputs, results, strict=True)}
    return GeneratedFeatures(generator, features, scores, FeatureMetrics(vector_models=model_metrics))


def _fit_components(shard: DataShard, inputs: list[_VectorInput], config: "Config") -> GeneratedFeatures:
    language_model = config.language_model
    all_axes = []
    features = []
    for vector in inputs:
        axes = _fit_svd(shard, vector.scaler, language_model.components) if language_model.mode == "svd" else None
        all_axes.append(axes)
        component_count = len(vector.scaler.mean) if axes is None else axes.shape[1]
        features += [
            FeatureSpec(
                name=f"{vector.prefix}_{index}",
                sources=vector.sources,
                kind="component",
                from_text=vector.from_text,
                cross_fitted=False,
            )
            for index in range(component_count)
        ]
    generator = VectorComponents([vector.scaler for vector in inputs], all_axes)
    return GeneratedFeatures(generator, features, generator.transform(shard.table, shard.model_indices, shard.target))


def _fit_svd(shard: DataShard, scaler: VectorScaler, component_count: int) -> np.ndarray:
    """Return the leading right singular vectors of the rows outside the holdout, as [width, components]."""
    matrix = scaler.to_matrix(shard.table).data[~shard.in_holdout].astype(np.float64)
    gram = shard.communicator.allreduce_sum(matrix.T @ matrix)
    axes = np.linalg.eigh(gram).eigenvectors[:, ::-1][:, :component_count]
    # An axis's sign is arbitrary, so its largest element is made positive.
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    # Different hardware could round differently, and all workers must hold the same axes.
    return shard.communicator.broadcast(np.ascontiguousarray(axes * signs))
