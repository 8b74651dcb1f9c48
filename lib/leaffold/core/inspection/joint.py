"""The joint linear model's margin, decomposed by the input columns that it reads."""

import numpy as np
import pyarrow as pa

from leaffold.core.features.featurizer import Featurizer
from leaffold.core.inspection.words import find_linear_scores
from leaffold.core.linear.matrices import CsrMatrix
from leaffold.core.linear.tabular import OneHotMap
from leaffold.core.linear.vectors import VectorScaler
from leaffold.core.transformers.transformer import get_input_column, get_vector_column


def get_joint_sources(featurizer: Featurizer) -> list[str]:
    """Return the model names, for `Featurizer.get_score_columns`, of the joint model's texts and vectors."""
    scores = find_linear_scores(featurizer)
    if scores is None or scores.joint_model is None:
        return []
    columns = [feature_map.column for feature_map in scores.maps if not isinstance(feature_map, OneHotMap)]
    return list(dict.fromkeys(_get_model_name(featurizer, column) for column in columns))


def get_joint_intercepts(featurizer: Featurizer) -> np.ndarray:
    """Return the [models, outputs] intercepts of the joint model, which must exist."""
    scores = find_linear_scores(featurizer)
    assert scores and scores.joint_model
    return scores.joint_model.intercepts


def compute_joint_contributions(
    featurizer: Featurizer, table: pa.Table, models: np.ndarray, outputs: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each input column's [rows] term in the joint model's margin. Empty if there is no joint model.

    `models` has each row's cross-fitted model, and `outputs` the output to decompose. A text's term is the sum of
    those of its words, its character n-grams and its language model's vector.
    """
    scores = find_linear_scores(featurizer)
    if scores is None or scores.joint_model is None:
        return {}
    contributions: dict[str, np.ndarray] = {}
    for feature_map, weights in zip(scores.maps, scores.joint_model.weights, strict=True):
        if isinstance(feature_map, OneHotMap):
            column_terms = _sum_by_column_range(
                feature_map.to_matrix(table), weights, models, outputs, feature_map.edges
            )
            contributions |= dict(zip(feature_map.encoder.columns, column_terms, strict=True))
            continue
        if isinstance(feature_map, VectorScaler):
            vectors = feature_map.to_matrix(table).data
            terms = (vectors * weights[models, :, outputs]).sum(axis=1, dtype=np.float64)
        else:
            margins = np.zeros((table.num_rows, featurizer.target.output_count))
            feature_map.to_matrix(table).add_scores(weights, models, margins)
            terms = margins[np.arange(len(outputs)), outputs]
        column = get_input_column(feature_map.column)
        contributions[column] = contributions.get(column, 0) + terms
    return contributions


def _get_model_name(featurizer: Featurizer, column: str) -> str:
    """Return `<text>_lm` for a language model's vectors of a text, and otherwise `column`."""
    for text in featurizer.schema.get_columns("text"):
        if column == get_vector_column(text):
            return f"{text}_lm"
    return column


def _sum_by_column_range(
    matrix: CsrMatrix, weights: np.ndarray, models: np.ndarray, outputs: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Return [ranges, rows]: each row's margin from each range of matrix columns between consecutive `edges`."""
    row_count = len(outputs)
    range_count = len(edges) - 1
    rows = np.repeat(np.arange(row_count), np.diff(matrix.indptr))
    columns = matrix.indices[: len(rows)]
    terms = matrix.data[: len(rows)] * weights[models[rows], columns, outputs[rows]]
    cells = (edges.searchsorted(columns, side="right") - 1) * row_count + rows
    return np.bincount(cells, terms, range_count * row_count).reshape(range_count, row_count)
