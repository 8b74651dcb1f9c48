"""Checks of the featurizer: folds, feature maps, generators and the transformer."""

from collections.abc import Iterable, Sequence

import numpy as np

from leaffold.core.data.entities import EntityDefinition
from leaffold.core.data.folds import Folds
from leaffold.core.features.base import FeatureSpec
from leaffold.core.features.encodings import TargetEncodings
from leaffold.core.features.entity_statistics import EntityStatistics
from leaffold.core.features.featurizer import Featurizer
from leaffold.core.features.linear.blocks import FeatureMap
from leaffold.core.features.linear.scores import LinearScores
from leaffold.core.features.vectors import VectorComponents, VectorScores
from leaffold.core.linear.crossfit import LinearModel
from leaffold.core.linear.tabular import OneHotMap
from leaffold.core.linear.vectors import VectorScaler
from leaffold.core.model_validation.base import (
    FLOAT_DTYPES,
    MAX_INT32,
    MAX_INT64,
    check_array,
    check_indices,
    check_integer,
    check_keys,
    check_length,
    check_linear_shape,
    check_offsets,
    iterate_parts,
    register_check,
    require,
)
from leaffold.core.text import char_table
from leaffold.core.text.tfidf import Tfidf, Tokenizer
from leaffold.core.transformers.tokenizer import TransformerTokenizer
from leaffold.core.transformers.transformer import Transformer, get_vector_column

_MAX_HASH_BITS = 24
_MAX_NGRAM_LENGTH = 16


def _get_widths(feature_maps: Iterable[FeatureMap]) -> list[int]:
    return [_get_width(feature_map) for feature_map in feature_maps]


def _get_width(feature_map: FeatureMap) -> int:
    if isinstance(feature_map, Tfidf):
        return len(feature_map.buckets)
    if isinstance(feature_map, OneHotMap):
        return len(feature_map.knots)
    return len(feature_map.mean)


@register_check(Tokenizer)
def _check_tokenizer(tokenizer: Tokenizer) -> None:
    check_array("alphabet", tokenizer.char_table, [np.uint32], char_table.TABLE_SIZE)
    check_integer("bits", tokenizer.hash_bits, 1, _MAX_HASH_BITS)
    check_integer("most_characters", tokenizer.max_characters, 0, MAX_INT64)
    check_integer("shortest", tokenizer.ngram_min, 1, _MAX_NGRAM_LENGTH)
    check_integer("longest", tokenizer.ngram_max, tokenizer.ngram_min, _MAX_NGRAM_LENGTH)


@register_check(Tfidf)
def _check_tfidf(tfidf: Tfidf) -> None:
    check_array("buckets", tfidf.buckets, [np.uint32], None)
    check_indices("buckets", tfidf.buckets, 2**tfidf.tokenizer.hash_bits)
    check_array("idf", tfidf.idf, FLOAT_DTYPES, len(tfidf.buckets))


@register_check(OneHotMap)
def _check_one_hot(one_hot: OneHotMap) -> None:
    check_array("knots", one_hot.knots, FLOAT_DTYPES, None)
    check_offsets("edges", one_hot.edges, len(one_hot.encoder.columns), len(one_hot.knots), minimum_step=1)


@register_check(VectorScaler)
def _check_vector_map(vector_map: VectorScaler) -> None:
    check_array("centre", vector_map.mean, FLOAT_DTYPES, None)


@register_check(LinearModel)
def _check_linear(model: LinearModel) -> None:
    check_array("intercepts", model.intercepts, FLOAT_DTYPES, None, None)
    model_count, output_count = model.intercepts.shape
    for weights in model.weights:
        check_array("weights", weights, FLOAT_DTYPES, model_count, None, output_count)


@register_check(Folds)
def _check_folds(folds: Folds) -> None:
    check_integer("seed", folds.seed, 0, MAX_INT64)
    require(folds.fold_count >= 1, "cuts leaves no fold")


@register_check(Featurizer)
def _check_featurizer(featurizer: Featurizer) -> None:
    """A generator's shapes depend on the folds and the target, which it does not hold."""
    model_count = len(featurizer.folds.training_masks)
    output_count = featurizer.target.output_count
    for generator in featurizer.generators:
        match generator:
            case LinearScores():
                _check_linear_scores(generator, model_count, output_count)
            case VectorScores():
                check_length("vector_scores.models", generator.models, len(generator.maps))
                for model, width in zip(generator.models, _get_widths(generator.maps), strict=True):
                    check_linear_shape(model, [width], model_count, output_count)
            case TargetEncodings():
                _check_encodings(generator, model_count, featurizer.features)
            case EntityStatistics():
                check_keys("entity_statistics.keys", generator.keys)
                column_count = sum(column.group == "entity_statistics" for column in featurizer.features)
                check_array(
                    "entity_statistics.statistics",
                    generator.statistics,
                    FLOAT_DTYPES,
                    model_count,
                    len(generator.keys) + 1,
                    column_count,
                )
            case VectorComponents():
                _check_components(generator, featurizer.features)
    if featurizer.embedder:
        columns = set(map(get_vector_column, featurizer.embedder.texts))
        for part in iterate_parts(featurizer.generators):
            if isinstance(part, VectorScaler) and part.column in columns:
                check_length("vector_map.centre", part.mean, featurizer.embedder.transformer.width)


def _check_linear_scores(scores: LinearScores, model_count: int, output_count: int) -> None:
    widths = _get_widths(scores.maps)
    check_length("linear_scores.inputs", scores.inputs, len(scores.models))
    for model, inputs in zip(scores.models, scores.inputs, strict=True):
        check_indices("linear_scores.inputs", inputs, len(widths))
        check_linear_shape(model, [widths[index] for index in inputs], model_count, output_count)
    if scores.has_joint_parts:  # The joint model then indexes its weights by map.
        require(scores.inputs[-1] == list(range(len(widths))), "the joint model does not read every map in order")
    if label_bins := scores.label_bins:
        check_indices("label_bands.inputs", label_bins.inputs, len(widths))
        check_array("label_bands.means", label_bins.means, FLOAT_DTYPES, *label_bins.model.intercepts.shape)
        check_linear_shape(
            label_bins.model, [widths[index] for index in label_bins.inputs], model_count, label_bins.means.shape[1]
        )


def _check_encodings(encodings: TargetEncodings, model_count: int, features: Sequence[FeatureSpec]) -> None:
    encoder = encodings.encoder
    check_length("encodings.tables", encodings.tables, len(encoder.columns))
    for name, table in zip(encoder.columns, encodings.tables, strict=True):
        check_array("encodings.tables", table, FLOAT_DTYPES, None, len(encoder.categories[name]) + 1, None)
        require(len(table) >= model_count, f"encodings.tables has fewer than {model_count} fold models")
    columns = [column for column in features if column.group == "encodings"]
    check_length("derived (the encoded columns)", columns, sum(table.shape[2] for table in encodings.tables))


def _check_components(components: VectorComponents, features: Sequence[FeatureSpec]) -> None:
    check_length("vector_components.axes", components.axes, len(components.maps))
    column_count = 0
    for axes, width in zip(components.axes, _get_widths(components.maps), strict=True):
        if axes is not None:
            check_array("vector_components.axes", axes, FLOAT_DTYPES, width, None)
        column_count += width if axes is None else axes.shape[1]
    # Version 0.1.0 saved no kinds or sources, and its components are the only columns without labels or a group.
    columns = [
        spec for spec in features if spec.kind == "component" or not (spec.sources or spec.cross_fitted or spec.group)
    ]
    check_length("derived (the component columns)", columns, column_count)


@register_check(TransformerTokenizer)
def _check_language_tokens(tokens: TransformerTokenizer) -> None:
    check_integer("most", tokens.max_length, 1, MAX_INT32)


@register_check(Transformer)
def _check_transformer(transformer: Transformer) -> None:
    check_integer("width", transformer.width, 1, MAX_INT32)
    check_integer("pooling.skipped", transformer.pooling.prompt_length, 0, MAX_INT32)
    width = None
    for projection in transformer.pooling.projections:
        check_array("projection.matrix", projection.matrix, (*FLOAT_DTYPES, np.float16), None, width)
        width = len(projection.matrix)
        check_array("projection.bias", projection.bias, (*FLOAT_DTYPES, np.float16), width)
    require(width in (None, transformer.width), f"width is {transformer.width}, and the last projection has {width}")


@register_check(EntityDefinition)
def _check_entity_definition(entities: EntityDefinition) -> None:
    check_keys("dominant_entities", entities.dominant_entities)
