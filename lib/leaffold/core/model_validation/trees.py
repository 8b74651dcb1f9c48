"""Checks of forests and leaf blocks."""

from typing import Protocol

import numpy as np

from leaffold.core.data.encoder import Encoder
from leaffold.core.leaves.leaf_set import LeafSet
from leaffold.core.leaves.seen_rows import SeenRows
from leaffold.core.model_validation.base import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_INT32,
    check_array,
    check_indices,
    check_keys,
    check_offsets,
    register_check,
    require,
)
from leaffold.core.trees.block import LeafBlock
from leaffold.core.trees.catboost_predictor import CatBoostLeafPredictor
from leaffold.core.trees.forest import Forest


@register_check(Forest)
def _check_forest(forest: Forest) -> None:
    check_array("children", forest.children, [np.int32], None, 2)
    node_count = len(forest.children)
    check_array("feature", forest.feature, [np.int32], node_count)
    check_array("threshold", forest.threshold, FLOAT_DTYPES, node_count)
    check_array("missing_is_high", forest.missing_goes_right, [np.bool_], node_count)
    check_array("zero_is_missing", forest.zero_is_missing, [np.bool_], node_count)
    check_array("is_categorical", forest.is_categorical, [np.bool_], node_count)
    check_array("values", forest.values, FLOAT_DTYPES, node_count, None)
    check_array("base_score", forest.base_score, FLOAT_DTYPES, None)
    check_array("members", forest.split_categories, [np.int32], None)
    check_array("tree_outputs", forest.tree_outputs, [np.int32], None)
    check_offsets("tree_starts", forest.tree_offsets, len(forest.tree_outputs), node_count, minimum_step=1)
    check_offsets("member_starts", forest.category_offsets, node_count, len(forest.split_categories), minimum_step=0)
    check_indices("tree_outputs", forest.tree_outputs, len(forest.base_score) - forest.values.shape[1] + 1)
    check_indices("feature", forest.feature, MAX_INT32)
    check_indices("members", forest.split_categories, MAX_INT32)
    check_indices("children", forest.children, node_count)

    nodes = np.arange(node_count)[:, None]
    tree_ends = np.repeat(forest.tree_offsets[1:], np.diff(forest.tree_offsets))[:, None]
    is_descendant = (forest.children > nodes) & (forest.children < tree_ends)
    is_valid = np.where(forest.is_leaf[:, None], forest.children == nodes, is_descendant)
    require(is_valid.all(), "children has a node that does not follow its parent in the same tree")
    parent_counts = np.bincount(forest.children[~forest.is_leaf].ravel(), minlength=node_count)
    parent_counts[forest.tree_offsets[:-1]] += 1
    require((parent_counts == 1).all(), "children has a node with no parent, or with two")
    has_categories = np.diff(forest.category_offsets) > 0
    is_categorical_split = forest.is_categorical & ~forest.is_leaf
    require(is_categorical_split[has_categories].all(), "members belong to a node that is not a categorical split")


def check_split_features(forest: Forest, encoder: Encoder) -> None:
    check_indices("forest.feature", forest.feature[~forest.is_leaf], len(encoder.columns))


@register_check(LeafBlock)
def _check_leaf_block(block: LeafBlock) -> None:
    check_split_features(block.forest, block.inputs.encoder)
    leaf_counts = block.forest.leaf_counts
    labels = block.labels
    check_array("labels.rows", labels.row_counts, INDEX_DTYPES, int(leaf_counts.sum()))
    check_array("labels.means", labels.means, FLOAT_DTYPES, len(labels.row_counts))
    check_array("labels.codes", labels.codes, INDEX_DTYPES, len(labels.row_counts))
    if labels.classes:
        check_indices("labels.codes", labels.codes, len(labels.classes))
    predictor = block.inputs.leaf_predictor
    if isinstance(predictor, CatBoostLeafPredictor):
        check_array("scorer.leaf_ids", predictor.leaf_ids, [np.int16], None)
        check_array("scorer.tree_starts", predictor.tree_starts, [np.int64], len(leaf_counts))
        offsets = np.append(predictor.tree_starts, len(predictor.leaf_ids))
        check_offsets("scorer.tree_starts", offsets, len(leaf_counts), len(predictor.leaf_ids), minimum_step=1)
        require((np.diff(offsets) == leaf_counts).all(), "scorer.leaf_ids and the forest differ in their leaf counts")
        is_valid = (predictor.leaf_ids >= 0) & (predictor.leaf_ids < np.repeat(leaf_counts, leaf_counts))
        require(is_valid.all(), "scorer.leaf_ids has an id that its tree lacks")


@register_check(LeafSet)
def _check_leaf_set(leaves: LeafSet) -> None:
    require(len(leaves.tree_counts) == len(leaves.blocks), "two blocks have the same name")


class _LeafEncoding(Protocol):
    """The fields of `ml.leaves.LeafEncoding`, which `core` may not import."""

    leaves: LeafSet
    seen: np.ndarray | None


@register_check("leaf_encoding")
def _check_leaf_encoding(encoding: _LeafEncoding) -> None:
    if encoding.seen is None:
        require(encoding.leaves.seen_rows, "neither seen nor leaves.seen_rows is set")
    else:
        check_array("seen", encoding.seen, [np.uint64], None)


@register_check(SeenRows)
def _check_seen_rows(seen_rows: SeenRows) -> None:
    check_keys("id_keys", seen_rows.id_keys)
    check_keys("feature_keys", seen_rows.feature_keys)
    check_keys("entity_keys", seen_rows.entity_keys)
